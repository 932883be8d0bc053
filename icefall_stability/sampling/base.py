"""What both samplers share: lhotse's sampler protocol, counting and resume."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from lhotse import CutSet
from lhotse.dataset.dataloading import resolve_seed
from lhotse.dataset.sampling.base import CutSampler

from ..err import InputError
from .epoch import Iteration
from .plan import Limits, Plan
from .planner import EpochPlanner
from .rank_check import RankCheck
from .reader import Reader
from .segment import EpochSegment, checked
from .source import Source
from .state import SamplerState

T = TypeVar("T")
S = TypeVar("S", bound="PlannedSampler")


def require_positive(name: str, value: Any, whole: bool = False) -> None:
    """Raise unless ``value`` is None or a finite number above zero."""
    if value is None:
        return
    if not (isinstance(value, numbers.Real) and 0 < float(value) < math.inf):
        raise InputError(f"{name} must be a finite number above zero, got {value!r}.")
    if whole and float(value) % 1:
        raise InputError(f"{name} must be a whole number, got {value!r}.")


class PlannedSampler(CutSampler):
    """A lhotse sampler that plans the epoch for all ranks and builds only its own batches."""

    epoch: int

    def __init__(
        self,
        cuts: Sequence[Any],
        make_plan: Callable[..., Plan],
        limits: Limits,
        *,
        shuffle: bool,
        drop_last: bool,
        sortagrad: bool,
        skip_share: float,
        world_size: int | None,
        rank: int | None,
        seed: int | str,
        buffer_size: int,
        streaming: bool | None,
        spool_dir: str | os.PathLike[str] | None,
        spool_bytes: float,
        consistent_ids: bool = True,
    ) -> None:
        require_positive("max_duration", limits.max_duration)
        require_positive("quadratic_duration", limits.quadratic_duration)
        require_positive("world_size", world_size, whole=True)
        require_positive("buffer_size", buffer_size, whole=True)
        require_positive("spool_bytes", spool_bytes)
        if not (isinstance(skip_share, (int, float)) and 0 <= skip_share < 1):
            raise InputError(f"skip_share must be at least 0 and under 1, got {skip_share!r}.")
        if not (isinstance(seed, numbers.Integral) or seed in ("randomized", "trng")):
            raise InputError(f"seed must be an integer, 'randomized' or 'trng', got {seed!r}.")
        try:
            super().__init__(shuffle, drop_last, world_size, rank, seed)
        except AssertionError as error:
            raise InputError(
                f"rank must be at least 0 and under world_size, got rank={rank} and"
                f" world_size={world_size} (None stands for the process group's)."
            ) from error

        source = Source(cuts, consistent_ids, shared=self.world_size > 1)
        self.cuts = source.cuts
        self.max_duration = limits.max_duration
        ranks = RankCheck(self.world_size, self.rank, type(self))
        self._planner = EpochPlanner(
            Reader(source, ranks, streaming, spool_dir, spool_bytes),
            make_plan,
            limits,
            ranks,
            self.world_size,
            shuffle,
            drop_last,
            sortagrad,
            skip_share,
            int(buffer_size),
        )
        self._drawn_seeds: dict[int, int] = {}
        self._resume: SamplerState | None = None
        self._iteration: Iteration | None = None
        self._may_reset = True
        self._asked_to_reset = False
        self._planner.index(0, self._seed())  # a broken manifest fails here, at start-up

    def __getstate__(self) -> Any:
        twin = object.__new__(type(self))
        twin.__dict__ = {**vars(self), "_iteration": None}
        return CutSampler.__getstate__(twin)

    def __iter__(self: S) -> S:
        # A plan made only to answer num_batches is used, unless this is now a forked worker.
        in_worker = torch.utils.data.get_worker_info() is not None
        if self._iteration is not None and (self._iteration.is_begun or in_worker):
            self._iteration = None
        self._current()
        self._may_reset = self._asked_to_reset = False
        return self

    def __next__(self) -> CutSet | tuple[CutSet, ...]:
        self._may_reset = not self._asked_to_reset
        iteration = self._current()
        try:
            rows = iteration.next_rows()
        finally:
            self._update_diagnostics(iteration)
        parts = tuple(CutSet(list(column)) for column in zip(*rows))
        batch = parts[0] if len(parts) == 1 else parts
        for transform in self._transforms:
            batch = transform(batch)
        worker = torch.utils.data.get_worker_info()
        info = {"rank": self.rank, "world_size": self.world_size, "worker_id": worker and worker.id}
        for part in batch if isinstance(batch, tuple) else [batch]:
            for cut in part:
                cut.dataloading_info = info
        return batch

    def track(self, batches: Iterable[T]) -> Iterator[T]:
        """Yield from a loader over this sampler, and count a batch as consumed when it is yielded.

        Needed only where something besides a plain ``DataLoader`` reads ahead of the training
        loop. ``batches`` must give one item for each of this sampler's ``next()``, in order.
        """
        for batch in batches:
            if self._iteration is not None:
                self._iteration.deliveries.note_tracked(self)
            yield batch

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch, counted from 0. A loaded position holds unless this names another."""
        if not isinstance(epoch, numbers.Integral) or epoch < 0:
            raise InputError(f"The epoch must be a whole number from 0, got {epoch!r}.")
        if epoch != self.epoch:
            self._resume = self._iteration = None
        elif self._iteration is not None and self._iteration.exhausted:
            self._iteration = None  # a start-up scan is not progress
        self.epoch = int(epoch)
        self.diagnostics.set_epoch(self.epoch)

    def filter(self: S, predicate: Callable[[Any], bool]) -> S:
        """Keep only the cuts that satisfy ``predicate``. It is asked again in each epoch."""
        self._planner.filters.append(predicate)
        if self._iteration is not None and not self._iteration.is_begun:
            self._iteration = None
        return self

    def allow_iter_to_reset_state(self) -> None:
        """Forget a loaded position, so that the epoch starts from its beginning."""
        # ZipSampler and RoundRobinSampler call this before every batch, which must not cost the
        # position: their calls are those that come between iter() and the first next().
        self._asked_to_reset = True
        if self._may_reset and self._resume is not None:
            self._resume = None
            if self._iteration is not None and not self._iteration.is_begun:
                self._iteration = None

    def state_dict(self) -> dict[str, Any]:
        """The position after the last consumed batch, as plain data, alike on every rank."""
        place = self._iteration.place() if self._iteration else None
        if place is not None:
            return place[0].state_after(place[1]).to_dict()
        if self._resume is not None:
            return self._resume.to_dict()
        reader = self._planner.reader
        index = None if reader.varies else self._planner.index(self.epoch, self._seed())
        return SamplerState(self.epoch, corpus=index.describe() if index else None).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved position, under this sampler's own settings.

        Raises:
          ValueError: The state is from another corpus, or from a newer release.
        """
        position = SamplerState.from_dict(state_dict)
        reader = self._planner.reader
        reader.resumed_in_windows = None if position.offset is None else position.epoch
        if not reader.varies and position.offset is None:
            index = self._planner.index(position.epoch, self._seed())
            position = checked(position, index, varies=False) if index else position
        self.set_epoch(position.epoch)
        self._resume, self._iteration, self._may_reset = position, None, True

    @property
    def num_batches(self) -> int | None:
        """This rank's batches in the whole epoch, consumed ones included; None for a stream."""
        place = self._whole_epoch()
        return None if place is None else place[0].start.batches + len(place[0])

    @property
    def consumed_batches(self) -> int:
        """This rank's batches consumed in this epoch, those before a resume included."""
        if self._iteration is not None:
            return self._iteration.start.batches + self._iteration.deliveries.consumed
        return self._resume.batches if self._resume else 0

    @property
    def num_cuts(self) -> int | None:
        """The cuts of all ranks, before the sampler's own filters; None for a stream."""
        index = self._planner.index(self.epoch, self._seed())
        return None if index is None else len(index)

    @property
    def remaining_cuts(self) -> int | None:
        """The cuts still to be consumed in this epoch, on all ranks; None for a stream."""
        place = self._whole_epoch()
        return None if place is None else len(place[0].to_come(place[1]))

    @property
    def remaining_duration(self) -> float | None:
        """The seconds still to be consumed in this epoch, on all ranks; None for a stream."""
        place = self._whole_epoch()
        return (
            None if place is None else float(place[0].durations[place[0].to_come(place[1])].sum())
        )

    def get_report(self) -> str:
        """What this epoch yields on all ranks, and what it skips, by reason."""
        streaming = self._whole_epoch() is None
        return self._current().report(self.world_size, streaming)

    def _current(self) -> Iteration:
        if self._iteration is None:
            start = self._resume or SamplerState(self.epoch)
            segments = self._planner.segments(start, self._seed())
            self._iteration = Iteration(start, segments, self.rank)
        return self._iteration

    def _whole_epoch(self) -> tuple[EpochSegment, int] | None:
        if self.num_cuts is None:
            return None
        iteration = self._current()
        if iteration.place() is None:
            iteration.open_segment()
        return iteration.place()

    def _seed(self) -> int:
        if not isinstance(self.seed, str):
            return int(self.seed) % 2**63
        process = os.getpid() if self.world_size == 1 else 0
        if process not in self._drawn_seeds:
            drawn: Any = resolve_seed(self.seed)
            if self.world_size > 1:
                drawn = self._planner.rank_check.first("seed", str(drawn))
            if drawn is None:
                raise InputError(
                    f"With seed={self.seed!r} and no process group, the ranks would plan different"
                    " epochs and overlap. Pass an integer seed, or world_size=1, rank=0."
                )
            self._drawn_seeds[process] = int(drawn)
        return self._drawn_seeds[process]

    def _update_diagnostics(self, iteration: Iteration) -> None:
        """As in lhotse: kept on this rank, discarded on any."""
        stats = self.diagnostics.current_epoch_stats
        cuts, _, batches = sum(iteration.skipped.values(), np.zeros(3))
        stats.discarded_cuts, stats.discarded_batches = int(cuts), int(batches)
        stats.kept_batches = iteration.start.batches + iteration.deliveries.handed
        stats.kept_cuts = iteration.start.cuts // self.world_size + iteration.handed_cuts
