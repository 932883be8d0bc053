"""The reference: a few older batches, on which every audit measures the model.

The latest batches will not do, since they may be the fault. Replicas are identical, so rank 0
alone holds the reference. It is stored, so that a resumed run has it from its first moment.
"""

from __future__ import annotations

import contextlib
import logging
import zlib
from pathlib import Path
from typing import Any

import torch

from ...checkpoint.io import write
from ...err import check_version
from ...files import Unreadable, read_stored
from ..data.batch import CutBatch, Sample, SelectRows
from ..run import Run

VERSION = 1
BATCHES = 8
"""Batches in the reference."""
ROWS = 8
"""The most cuts that are taken from each."""


class Reference:
    """A reservoir sample, in which every stretch of the run is as likely to be. A batch that is
    drawn is a candidate, and joins once a later audit has passed. Its key is its number among the
    run's batches."""

    def __init__(self, run: Run, select_rows: SelectRows | None) -> None:
        self._run = run
        self._select_rows = select_rows
        self._batches: dict[int, Any] = {}

    def offer(self, sample: Sample) -> None:
        """A batch that has been trained on."""
        keys = self._run.state.reference
        if not self._batches:  # after a restart, find out which of them are lost
            self.samples()
        keys.offered += 1
        has_room = len(keys.members) + len(keys.candidates) < BATCHES
        if has_room or _slot(keys.offered) < BATCHES:
            batch = sample.batch.take(sample.at_most(ROWS).rows)
            keys.candidates += (keys.offered,)
            self._batches[keys.offered] = batch
            try:
                write({"version": VERSION, "batch": batch}, self._path(keys.offered), sync=False)
            except Exception as error:  # no room, or it cannot be pickled: a restart draws anew
                logging.debug(f"A batch of the reference is kept in memory alone: {error!r}")

    def samples(self) -> dict[str, Sample]:
        """By key. While there are too few members, the oldest candidates fill their places."""
        keys = self._run.state.reference
        keys.members = tuple(filter(self._load, keys.members))
        keys.candidates = tuple(filter(self._load, keys.candidates))
        chosen = (*keys.members, *keys.candidates)[:BATCHES]
        batches = {key: CutBatch(self._batches[key], self._select_rows) for key in chosen}
        return {str(key): Sample(batch, range(len(batch))) for key, batch in batches.items()}

    def admit_candidates(self) -> None:
        """An audit has passed."""
        keys = self._run.state.reference
        members = list(keys.members)
        for key in keys.candidates:
            if len(members) < BATCHES:
                members.append(key)
            else:
                members[_slot(key) % BATCHES] = key
        keys.members, keys.candidates = tuple(members), ()

    def remove_unused(self) -> None:
        """Call it with each snapshot, since a restart goes on from there or from later."""
        keys = self._run.state.reference
        used = {*keys.members, *keys.candidates}
        self._batches = {key: batch for key, batch in self._batches.items() if key in used}
        with contextlib.suppress(OSError):
            stored = self._path(0).parent.glob("*.batch")
            for path in set(stored).difference(map(self._path, used)):
                path.unlink()

    def _load(self, key: int) -> bool:
        """Returns False if the batch is lost."""
        if key not in self._batches:
            path = self._path(key)
            try:
                stored = read_stored(path, lambda path: torch.load(path, weights_only=False))
            except Unreadable:
                raise
            except Exception:  # a damaged file can raise anything
                return False
            check_version(stored["version"], VERSION, str(path))
            self._batches[key] = stored["batch"]
        return True

    def _path(self, key: int) -> Path:
        return self._run.folder / "reference" / f"{self._run.short_id}-{key}.batch"


def _slot(key: int) -> int:
    """A number under ``key`` that is as good as random, and leaves the generators alone."""
    return zlib.crc32(str(key).encode()) % key
