"""A plan and the step at which to join it. An epoch has one segment, or one for each window."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..err import InputError
from .index import Index
from .plan import Plan
from .state import SamplerState, pack_bits, unpack_bits

FILTERED = "rejected by the sampler's filter"

logger = logging.getLogger(__name__)


@dataclass
class EpochSegment:
    """Holds no cuts, so it can outlive its window while its batches wait in a loader's queue."""

    plan: Plan
    start: SamplerState
    """The position at ``first_step``."""
    first_step: int
    durations: np.ndarray
    corpus: dict[str, Any]
    before: np.ndarray
    filtered: np.ndarray
    last: bool
    """The epoch ends with this segment."""

    def __len__(self) -> int:
        return len(self.plan) - self.first_step

    @cached_property
    def digest(self) -> str:
        return self.plan.digest()

    def to_come(self, batches: int) -> np.ndarray:
        """The cuts that are left, for all ranks, after ``batches`` of this segment."""
        return self.plan.cuts_in(self.plan.spans[self.first_step + batches :])

    def state_after(self, batches: int) -> SamplerState:
        step = self.first_step + batches
        done = self.before | ~self.filtered
        done[self.to_come(batches)] = False
        return replace(
            self.start,
            batches=self.start.batches + batches,
            cuts=self.start.cuts + int(self.plan.sizes[self.first_step : step].sum()),
            finished=self.last and step == len(self.plan),
            corpus=self.corpus,
            plan=self.digest,
            step=step,
            before=pack_bits(self.before),
            done=pack_bits(done),
        )

    def skipped(self) -> dict[str, np.ndarray]:
        """Cuts, seconds and batches that no rank gets, by reason."""
        groups = {FILTERED: (np.flatnonzero(self.filtered), 0)}
        for reason, spans in self.plan.skipped.items():
            groups[reason] = self.plan.cuts_in(spans), len(spans)
        return {
            reason: np.array([len(cuts), self.durations[cuts].sum(), batches])
            for reason, (cuts, batches) in groups.items()
            if len(cuts)
        }


def checked(start: SamplerState, index: Index, varies: bool) -> SamplerState:
    """``start`` if it was saved over these cuts, else what can be kept of it, or an error."""
    saved, now = start.corpus, index.describe()
    if saved is None or saved["fingerprint"] == now["fingerprint"]:
        return start
    difference = (
        f"it was saved over {saved['cuts']:,} cuts ({saved['hours']:.2f} h), and the sampler has"
        f" {now['cuts']:,} ({now['hours']:.2f} h)"
        + (", with other IDs or durations" if saved["cuts"] == now["cuts"] else "")
    )
    if not varies:
        raise InputError(
            f"The sampler's state is from another corpus: {difference}. The manifest or its filters"
            " have changed. Restore them, or start the epoch anew: do not load the sampler's state"
            " (in icefall, use --start-epoch instead of --start-batch)."
        )
    logger.warning(
        f"Sampler: the state is from other cuts: {difference}. Either the manifest has changed, or"
        " the source is random in a way that the seed does not fix. The resume is approximate."
    )
    return replace(start, corpus=None)


def join(
    index: Index,
    start: SamplerState,
    filtered: np.ndarray,
    make_plan: Callable[[np.ndarray], Plan],
    last: bool,
) -> EpochSegment:
    """Plan the cuts of ``index``, and find where ``start`` falls in the plan."""

    def segment(before: np.ndarray, step: int) -> EpochSegment:
        durations, numbers = index.durations, np.flatnonzero(~(before | filtered))
        plan = make_plan(durations[numbers])
        plan = replace(plan, order=numbers[plan.order])
        return EpochSegment(plan, start, step, durations, index.describe(), before, filtered, last)

    if start.corpus is not None and start.plan is not None:
        same = segment(unpack_bits(start.before, len(index)), start.step)
        if same.digest == start.plan:
            return same
        if start.step or start.before or start.finished:
            return segment(unpack_bits(start.done, len(index)), 0)

    fresh = segment(np.zeros(len(index), bool), 0)
    if start.finished:
        fresh.first_step = len(fresh.plan)
    elif start.offset is None:
        so_far = fresh.plan.sizes.sum(axis=1).cumsum()
        fresh.first_step = int(np.searchsorted(so_far, start.cuts, side="right"))
    elif start.plan is not None:
        fresh.first_step = min(start.step, len(fresh.plan))
    return fresh
