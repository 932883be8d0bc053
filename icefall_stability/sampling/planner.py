"""Turns a source and a position into the segments that are left of the epoch."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from lhotse.dataset.dataloading import get_rank

from ..err import InputError
from .index import Index, as_entries
from .plan import ORDINARY_SECONDS, Limits, Plan, typical_duration
from .rank_check import RankCheck
from .reader import NO_CUTS, Reader
from .segment import EpochSegment, checked, join
from .source import PrivateRandom, Windows
from .state import SamplerState

logger = logging.getLogger(__name__)

_SOURCE, _FILTER, _PLAN, _SKIP = range(4)  # one stream of random numbers for each use
_MOST_REJECTED = 1_000_000  # cuts in a row, after which an endless source is given up


@dataclass
class EpochPlanner:
    """Everything that decides an epoch's batches, other than the seed and the position."""

    reader: Reader
    make_plan: Callable[..., Plan]
    limits: Limits
    rank_check: RankCheck
    world_size: int
    shuffle: bool
    drop_last: bool
    sortagrad: bool
    skip_share: float
    buffer_size: int
    filters: list[Callable[[Any], bool]] = field(default_factory=list)
    _warned: bool = False

    def index(self, epoch: int, seed: int) -> Index | None:
        return self.reader.index(epoch, self._source_seed(epoch, seed))

    def segments(self, start: SamplerState, seed: int) -> Iterator[tuple[Index, EpochSegment]]:
        index = self.index(start.epoch, seed)
        if start.corpus and start.cuts and (index is None) == (start.offset is None):
            logger.warning(
                "Sampler: the state was saved with another setting of streaming, so the resume is"
                " approximate: the epoch goes on after as many cuts, but not the same ones."
            )
        if index is None:
            yield from self._windows(start, seed)
            return
        if start.offset is not None:
            start = replace(start, offset=None, corpus=None)
        segment = self._segment(index, checked(start, index, self.reader.varies), seed, last=True)
        if segment.filtered.all():
            raise InputError(f"The sampler's filter rejects all {len(index):,} cuts.")
        self._warn_if_empty(start, len(segment))
        yield index, segment

    def _windows(self, start: SamplerState, seed: int) -> Iterator[tuple[Index, EpochSegment]]:
        if start.finished:
            self._warn_if_empty(start, 0)
            return
        if start.offset is None:
            start = SamplerState(start.epoch, start.batches, start.cuts, offset=start.cuts)
        source_seed, offset = self._source_seed(start.epoch, seed), start.offset or 0
        rows, private = (
            self.reader.source.rows(start.epoch, source_seed),
            PrivateRandom(source_seed),
        )
        windows = Windows(rows, private, self.buffer_size, self.limits, self.world_size)
        found, first, last, barren = windows.skip(offset), start, False, 0
        while not last:
            window, last = windows.take(start.corpus["cuts"] if start.corpus else None)
            if not window and not offset:
                raise InputError(NO_CUTS)
            if not window and start.corpus:
                raise InputError(
                    f"The sampler's state is from another corpus: it was saved beyond cut"
                    f" {offset:,}, and the source ends after {found:,}. Restore the manifest, or"
                    " do not load the sampler's state."
                )
            index = Index(as_entries(window))
            start = checked(start, index, self.reader.varies or private.was_used)
            segment = self._segment(index, start, seed, last)
            barren = barren + len(index) if segment.filtered.all() else 0
            hopeless = self.reader.source.endless and barren >= _MOST_REJECTED
            if hopeless or (last and barren == offset + len(index) > 0):
                raise InputError(f"The sampler's filter rejects all of {barren:,} cuts in a row.")
            yield index, segment
            offset += len(index)
            end = segment.state_after(len(segment))
            start = SamplerState(start.epoch, end.batches, end.cuts, offset=offset)
            del window, index
        self._warn_if_empty(first, start.batches - first.batches)

    def _segment(self, index: Index, start: SamplerState, seed: int, last: bool) -> EpochSegment:
        epoch, offset = start.epoch, start.offset or 0

        def plan(durations: np.ndarray) -> Plan:
            if not len(durations):
                return Plan(np.zeros(0, np.int64), np.zeros((0, self.world_size, 2), np.int64))
            whole = self.make_plan(
                durations,
                self.limits,
                np.random.default_rng([_PLAN, seed, epoch if self.shuffle else 0, offset]),
                world_size=self.world_size,
                drop_last=self.drop_last,
                ascending=self.sortagrad and epoch == 0 and offset == 0,
            )
            # Cuts skipped at random count as done, so a plan of the rest skips no more.
            if len(durations) < np.count_nonzero(~filtered):
                return whole
            skips = np.random.default_rng([_SKIP, seed, epoch, offset])
            return whole.thinned(self.skip_share, skips)

        filtered = self._filtered(index, _derive(_FILTER, seed, epoch, offset))
        segment = join(index, start, filtered, plan, last)
        self.rank_check.confirm(
            f"{epoch}/{offset}/{start.batches}/{len(self.filters)}",
            f"{len(index):,} cuts{'' if last else ' in a window'} (fingerprint"
            f" {index.fingerprint}) in {len(segment):,} steps (plan {segment.digest})",
            wait=offset == 0,
        )
        self._warn_of_long_cuts(index, filtered)
        return segment

    def _filtered(self, index: Index, seed: int) -> np.ndarray:
        filtered = np.zeros(len(index), bool)
        if self.filters:
            with PrivateRandom(seed).in_force():
                for first in range(0, len(index), 256):
                    numbers = np.arange(first, min(first + 256, len(index)))
                    filtered[numbers] = [
                        not all(keep(cut) for keep in self.filters for cut in row)
                        for row in index.rows(numbers)
                    ]
        return filtered

    def _source_seed(self, epoch: int, seed: int) -> int:
        """Alike on ranks that divide one pass; distinct where each process has its own."""
        worker = torch.utils.data.get_worker_info()
        rank = get_rank() if self.world_size == 1 else 0
        return _derive(_SOURCE, seed, epoch, rank, worker.id if worker else 0)

    def _warn_if_empty(self, start: SamplerState, batches: int) -> None:
        if batches:
            return
        if start.batches:
            logger.warning(
                f"Sampler: epoch {start.epoch} has no batches left after the loaded state."
                f" set_epoch({start.epoch + 1}) starts the next."
            )
        else:
            logger.warning(
                f"Sampler: epoch {start.epoch} is empty: too few cuts are left to give each of"
                f" {self.world_size} ranks a batch. Add data, use fewer ranks or drop_last=False."
            )

    def _warn_of_long_cuts(self, index: Index, filtered: np.ndarray) -> None:
        if self._warned or filtered.all():
            return
        durations = np.where(filtered, 0.0, index.durations)
        typical, cap = typical_duration(np.sort(durations[~filtered])), self.limits.max_duration
        if cap is not None and durations.max() > cap:
            limit, fate = cap, "max_duration, so each makes a batch alone, over the cap"
        else:
            limit = max(4 * typical, 2 * ORDINARY_SECONDS, 2 * float(np.median(durations)))
            fate = "far over the usual duration, so they are kept from the shorter cuts"
        if durations.max() > limit:
            self._warned = True
            longest = index.rows(np.array([durations.argmax()]))[0][0]
            logger.warning(
                f"Sampler: {np.count_nonzero(durations > limit):,} cut(s) are longer than"
                f" {limit:.4g} s, which is {fate}. The longest is {longest.id!r}, at"
                f" {longest.duration:.1f} s. Filter them out, or cut them into shorter ones."
            )


def _derive(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])
