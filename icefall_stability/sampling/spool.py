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
    >>> spool[1]
    ('b',)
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

    def __getitem__(self, number: int) -> Any:
        start, end = self._offsets[number], self._offsets[number + 1]
        # pread leaves the file position alone, which forked workers share.
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))

    def _unwritable(self, error: OSError) -> InputError:
        return InputError(
            f"Cannot write the sampler's spool in {self._directory} after"
            f" {len(self._offsets) - 1:,} cuts: {error.strerror or error}. It takes about 1 kB of"
            " disk space a cut on each rank. Free some space, pass spool_dir= (or set TMPDIR) to"
            " use another disk, or pass streaming=True, which needs none."
        )
