"""Reading text and writing atomically, for the whole package."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_ABANDONED_AFTER = 3600.0
"""Seconds: a partial file that has not grown for so long was left by a killed process."""


def read_text(path: str | Path) -> str:
    """A text file's content, without its byte order mark.

    >>> read_text(__file__).splitlines()[2]
    'from __future__ import annotations'
    """
    data = Path(path).read_bytes()
    return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")


@contextlib.contextmanager
def atomic_write(path: str | Path, *, sync: bool = True) -> Iterator[IO[bytes]]:
    """Open a file that takes the place, and the mode, of ``path`` only once it is complete.

    Several writers may share a folder, and even a path: the last to finish wins.

    Args:
      sync: Wait for the disk, so that the file also outlives a power cut.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with atomic_write(f"{folder}/notes.txt") as file:
    ...         _ = file.write(b"whole")
    ...         os.path.exists(f"{folder}/notes.txt")
    ...     read_text(f"{folder}/notes.txt")
    False
    'whole'
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    for other in path.parent.glob(f".*{glob.escape(path.suffix)}.partial"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > _ABANDONED_AFTER:
                other.unlink()
    partial = path.with_name(f".{uuid.uuid4().hex[:8]}.{path.name}.partial")
    try:
        with open(partial, "xb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        with contextlib.suppress(OSError):
            shutil.copymode(path, partial)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)
