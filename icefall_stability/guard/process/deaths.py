"""Which batch a process was training on when it died."""

from __future__ import annotations

import contextlib
import os
import zlib
from pathlib import Path
from typing import IO

VERSION = 1

_FATAL_AFTER = 2
"""Deaths on one batch. A single one may be any kill from outside."""
_KEPT = 50
"""Deaths that are remembered."""
_HEADER = f"version {VERSION}\n".encode()
_WIDTH = 24
_NO_BATCH = b"-".ljust(_WIDTH)


class DeathRecord:
    """One rank's file: a line for the present batch, and one for each whose step never ended.

    The first is overwritten in the page cache, which outlives the process. Nothing waits for the
    disk, and no failure here is an error.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: IO[bytes] | None = None
        self._deaths: list[bytes] = []

    def open(self) -> None:
        """Read what earlier processes have left, if the folder is on this machine."""
        with contextlib.suppress(OSError):
            data = self._path.read_bytes()
            if data.startswith(_HEADER):
                last, *earlier = data[len(_HEADER) :].splitlines() or [_NO_BATCH]
                self._deaths = [line for line in (*earlier, last) if line != _NO_BATCH][-_KEPT:]
        with contextlib.suppress(OSError):
            self._file = open(self._path, "wb", buffering=0)  # noqa: SIM115
            self._file.write(_HEADER + b"\n".join([_NO_BATCH, *self._deaths, b""]))

    def begin_step(self, step: int, marks: object) -> bool:
        """Note the present batch, unless it has been fatal too often: then return False.

        Args:
          marks: Anything that tells this batch from others, and has a lasting ``repr``.
        """
        line = f"{step} {zlib.crc32(ascii(marks).encode()):08x}"
        entry = line.encode().ljust(_WIDTH)
        if self._deaths.count(entry) >= _FATAL_AFTER:
            return False
        self._write(entry)
        return True

    def end_step(self) -> None:
        self._write(_NO_BATCH)

    def close(self) -> None:
        file, self._file = self._file, None
        with contextlib.suppress(OSError):
            if file is not None:
                file.close()

    __del__ = close

    def _write(self, entry: bytes) -> None:
        try:
            if (file := self._file) is not None:
                os.pwrite(file.fileno(), entry, len(_HEADER))
        except (OSError, ValueError):
            self.close()
