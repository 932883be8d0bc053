"""The recipe's small files: written whole or not at all, and read with their version checked."""

from __future__ import annotations

import fcntl
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..err import InputError, check_version

VERSION = 1


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, with the same suffix, that becomes ``path`` once it is complete."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name("partial-" + path.name)
    yield partial
    partial.replace(path)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        text = json.dumps({"version": VERSION, **content}, indent=2, ensure_ascii=False)
        partial.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("version")
    except (OSError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({error!r}). Delete it and run again.") from None
    check_version(version, VERSION, str(path))
    return content


@contextmanager
def sole_writer(folder: Path, patience: float = 10.0) -> Iterator[None]:
    """Create ``folder`` and keep other processes of the recipe from writing to it.

    The lock ends with the process, however that dies. ``patience`` is the wait, in seconds,
    for one that is just ending.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = open(folder / ".lock", "w")  # noqa: SIM115
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}.") from None
    with lock:
        deadline = time.monotonic() + patience
        while not _acquire(lock.fileno()):
            if time.monotonic() > deadline:
                raise InputError(
                    f"Another run is still writing to {folder}. Stop it or wait for it,"
                    " or use another --work-dir."
                )
            time.sleep(0.2)
        yield


def _acquire(descriptor: int) -> bool:
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some network file systems have no locks at all, which must not stop a run.
        return not isinstance(error, (BlockingIOError, PermissionError))
    return True
