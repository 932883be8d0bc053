"""icefall's log files and line format, on a console that also shows progress bars."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

FILE_ONLY = {"file_only": True}
"""As ``extra=``, keeps a record off the console."""


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "file_only", False):
            tqdm.write(self.format(record), file=sys.stderr)


@contextmanager
def logging_to(
    stem: Path | None = None, rank: int = 0, world_size: int = 1, console: bool = True
) -> Iterator[None]:
    """Log to ``<stem>-<time>[-<rank>]`` if given, and on rank 0 to the console."""
    handlers: list[logging.Handler] = [
        _Console() if console and rank == 0 else logging.NullHandler()
    ]
    if stem is not None:
        stem.parent.mkdir(parents=True, exist_ok=True)
        name = f"{stem}-{time.strftime('%Y-%m-%d-%H-%M-%S')}" + f"-{rank}" * (world_size > 1)
        handlers.append(logging.FileHandler(name, encoding="utf-8"))
    ranks = f"({rank}/{world_size}) " * (world_size > 1)
    line = f"%(asctime)s %(levelname)s [%(filename)s:%(lineno)d] {ranks}%(message)s"
    root = logging.getLogger()
    level = root.level
    root.setLevel(logging.INFO)
    for handler in handlers:
        handler.setFormatter(logging.Formatter(line))
        root.addHandler(handler)
    try:
        yield
    finally:
        root.setLevel(level)
        for handler in handlers:
            root.removeHandler(handler)
            handler.close()
