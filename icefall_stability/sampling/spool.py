"""Rows kept in a temporary file, to be read back in any order."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from array import array
from typing import Any

from ..err import InputError

_CHUNK = 1 << 20


class CannotSpool(Exception):
    """This source should be planned in windows. The message says why."""


class Spool:
    """A list on disk. The file has no name, so it goes when the process does, however it ends.

    >>> spool = Spool(None, budget=1000)
    >>> spool.append(("a",)); spool.append(("b",)); spool.flush()
    >>> spool.read([1, 0])
    [('b',), ('a',)]
    """

    def __init__(self, directory: str | os.PathLike[str] | None, budget: float) -> None:
        self._directory = tempfile.gettempdir() if directory is None else os.fspath(directory)
        self._budget = budget
        self._offsets = array("q", [0])
        self._pending = bytearray()
        try:
            os.makedirs(self._directory, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=self._directory, buffering=0)  # noqa: SIM115
        except OSError as error:
            raise self._unwritable(error) from error
        weakref.finalize(self, self._file.close)

    def append(self, row: Any) -> None:
        try:
            record = pickle.dumps(row, pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise CannotSpool(f"its cuts cannot be pickled ({error})") from error
        self._pending += record
        self._offsets.append(self._offsets[-1] + len(record))
        if self._offsets[-1] > self._budget:
            raise CannotSpool(f"it needs more than spool_bytes={self._budget:,.0f} on disk")
        if len(self._pending) >= _CHUNK:
            self.flush()

    def flush(self) -> None:
        try:
            while self._pending:
                del self._pending[: self._file.write(self._pending)]
        except OSError as error:
            self._file.close()  # gives the space back
            raise self._unwritable(error) from error

    def read(self, numbers: list[int]) -> list[Any]:
        file, offsets = self._file.fileno(), self._offsets
        spans = [(offsets[at], offsets[at + 1] - offsets[at]) for at in numbers]
        if hasattr(os, "posix_fadvise"):  # a spool that has left the cache is fetched in one go
            for start, size in spans:
                os.posix_fadvise(file, start, size, os.POSIX_FADV_WILLNEED)
        # pread leaves the file position alone, which forked workers share.
        records = [os.pread(file, size, start) for start, size in spans]
        return list(map(pickle.loads, records))

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(
            f"Cannot write the sampler's spool in {self._directory} after"
            f" {len(self._offsets) - 1:,} cuts: {error.strerror or error}. It takes about 1 kB of"
            " disk space a cut on each rank. Free some space, pass spool_dir= (or set TMPDIR) to"
            " use another disk, or pass streaming=True, which needs none."
        )
