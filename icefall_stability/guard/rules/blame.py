"""What becomes of one batch: are its cuts at fault, or the model, or neither?"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from ...events import Cause
from ...lr.collapse import COLLAPSED_BELOW
from ..config import GuardConfig
from .evidence import Failure, Gradient, Rejection

FEW_CUTS = 3
"""So few cuts can be the whole of a small batch and still be the ones at fault."""
FAILURE_WINDOW = 20
"""Steps over which scattered failures are counted."""
IDLE_STEPS = 50
"""So many steps in a row without a usable cut stop the run."""
BAD_SHARE_DECAY = 0.99
"""Decay per step of the moving counts of bad cuts (about 100 steps)."""
BAD_SHARE_MARGIN = 2.0
"""An excess of bad cuts under so many square roots of the cuts seen may be chance."""
MIN_BAD_STEPS = 2.5
"""The moving count of steps with bad cuts must exceed this: two bad batches stop no run."""


@dataclass
class FailureCounts:
    """Recent trouble. A rollback clears it."""

    failures: tuple[bool, ...] = ()
    """For each recent step that could tell: whether the model failed."""
    spikes_in_a_row: int = 0
    errors_in_a_row: int = 0
    idle_in_a_row: int = 0
    bad_cuts: float = 0.0
    seen_cuts: float = 0.0
    bad_steps: float = 0.0
    outage: int = 0
    """Steps skipped so far for a failing device."""


class Context(NamedTuple):
    """How a batch compares with the run so far."""

    is_spike: bool = False
    loss_is_wild: bool = False
    """The loss of the cuts that work is far above any that the run has had."""
    has_trained: bool = True
    """Some step of this run has worked."""
    can_go_back: bool = True
    """The weights have been updated since the start or the last rollback."""
    may_idle: bool = False
    """Whole stretches of harmful data are kept out, under a cap of their own."""


class Verdict(NamedTuple):
    """With none of the first three, the gradient is accepted."""

    failure: Failure | None = None
    rejected: Rejection | None = None
    bug: str | None = None
    """The loss function itself is broken, and its error is passed on."""
    blames_cuts: bool = False
    """The failing cuts are to be quarantined."""
    scale_by: float = 1.0
    """An accepted gradient is multiplied by this."""


class _Blame(NamedTuple):
    """Where a step's failing cuts point."""

    cuts: bool = False
    model: bool = False


def judge_batch(
    found: Gradient, counts: FailureCounts, context: Context, config: GuardConfig
) -> Verdict:
    """Add the step to ``counts``, and apply the first rule that fits.

    >>> found = Gradient(cuts=8, frames=800, loss=2400.0, loss_per_frame=3.0, norm=math.inf)
    >>> judge_batch(found, FailureCounts(), Context(), GuardConfig()).rejected.value
    'overflow'
    """
    blame = _Blame()
    if found.reports:
        if any(report.weights_non_finite for report in found.reports):
            return Verdict(failure=Failure(Cause.WEIGHTS, found.module))
        blame = _blame(found, context)
    _count(found, counts, blame, context)
    overflow = not math.isfinite(found.norm)

    if counts.errors_in_a_row and _is_a_bug(found, counts, context, config.patience):
        rank, report = next((n, r) for n, r in enumerate(found.reports) if r.raised)
        return Verdict(bug=f"The loss raised on every cut of rank {rank}: {report.error}")
    if found.reports and _too_many_bad_cuts(found, counts, blame, config.max_bad_share):
        return Verdict(failure=Failure(Cause.CUTS, stops=True), blames_cuts=blame.cuts)
    if (found.scale_after_overflow if overflow else found.scale) < COLLAPSED_BELOW:
        return Verdict(failure=Failure(Cause.SCALE))
    if blame.model:
        out_of_range = _is_out_of_range(found)
        if counts.outage % FAILURE_WINDOW:  # once in each window the device is tested again
            return Verdict(rejected=Rejection.DEVICE)
        if _keeps_failing(counts.failures, context, config.patience):
            cause = Cause.PRECISION if out_of_range else Cause.NON_FINITE
            return Verdict(failure=Failure(cause, found.module))
        return Verdict(rejected=Rejection.PRECISION if out_of_range else Rejection.NON_FINITE)
    if counts.idle_in_a_row >= IDLE_STEPS:
        return Verdict(failure=Failure(Cause.IDLE, stops=True), blames_cuts=blame.cuts)
    if not found.cuts:
        rejected = Rejection.ERROR if counts.errors_in_a_row else Rejection.EMPTY
        return Verdict(rejected=rejected, blames_cuts=blame.cuts)
    if overflow:
        return Verdict(rejected=Rejection.OVERFLOW, blames_cuts=blame.cuts)
    if context.is_spike and counts.spikes_in_a_row <= config.patience:
        return Verdict(rejected=Rejection.SPIKE)
    return Verdict(blames_cuts=blame.cuts)


def _blame(found: Gradient, context: Context) -> _Blame:
    """The cuts are at fault if the model works on others, and the rest of the step is sane."""
    reports = found.reports
    failing = sum(len(r.failing_cuts) for r in reports)
    others = found.cuts + sum(r.raised + r.unsearched for r in reports)
    exploding = any(r.passes_with_smaller_weights for r in reports)
    rest_is_sane = not (context.is_spike or context.loss_is_wild or exploding)
    model_works = all(r.model_works_on_other_cuts for r in reports if r.failing_cuts)
    cuts = model_works and rest_is_sane and (others > 0 or failing <= FEW_CUTS)
    return _Blame(cuts=cuts, model=_is_out_of_range(found) or (failing > 0 and not cuts))


def _count(found: Gradient, counts: FailureCounts, blame: _Blame, context: Context) -> None:
    bad_data = failing = raised = unsearched = 0
    for report in found.reports:
        bad_data += len(report.bad_data) + report.still_bad
        failing += len(report.failing_cuts)
        raised += report.raised
        unsearched += report.unsearched
    bad = bad_data + (0 if blame.model else failing)
    lost = bad_data + failing + raised

    if blame.model or (found.cuts and math.isfinite(found.norm)):
        counts.failures = (*counts.failures[1 - FAILURE_WINDOW :], blame.model)
    counts.spikes_in_a_row = counts.spikes_in_a_row + 1 if context.is_spike else 0
    counts.errors_in_a_row = counts.errors_in_a_row + 1 if raised else 0
    is_idle = not (found.cuts or counts.outage or context.may_idle)
    counts.idle_in_a_row = counts.idle_in_a_row + 1 if is_idle else 0
    counts.bad_cuts = counts.bad_cuts * BAD_SHARE_DECAY + bad
    counts.seen_cuts = counts.seen_cuts * BAD_SHARE_DECAY + found.cuts + lost + unsearched
    counts.bad_steps = counts.bad_steps * BAD_SHARE_DECAY + (bad > 0)
    counts.outage = counts.outage + 1 if counts.outage and blame.model else 0


def _is_out_of_range(found: Gradient) -> bool:
    """Whether some rank has skipped a batch that is finite only in fp32."""
    return any(report.finite_in_fp32 and not report.clean for report in found.reports)


def _is_a_bug(found: Gradient, counts: FailureCounts, context: Context, patience: int) -> bool:
    """Whether the loss raises before any step has worked, or keeps raising."""
    raised_on = sum(len(report.raised_on) for report in found.reports)
    may_be_the_cuts = 0 < raised_on <= FEW_CUTS
    out_of_memory = any(report.out_of_memory for report in found.reports)
    excused = context.has_trained or may_be_the_cuts or out_of_memory
    return not excused or counts.errors_in_a_row >= patience


def _too_many_bad_cuts(found: Gradient, counts: FailureCounts, blame: _Blame, share: float) -> bool:
    """Cuts that fail their probation count too, which caps the total in quarantine."""
    bad_now = any(
        r.bad_data or r.still_bad or (r.failing_cuts and not blame.model) for r in found.reports
    )
    allowed = share * counts.seen_cuts + BAD_SHARE_MARGIN * math.sqrt(counts.seen_cuts)
    return bad_now and counts.bad_steps > MIN_BAD_STEPS and counts.bad_cuts > allowed


def _keeps_failing(failures: tuple[bool, ...], context: Context, patience: int) -> bool:
    if not context.can_go_back:  # a rollback would return to these very weights, so wait longer
        return sum(failures) >= FAILURE_WINDOW
    in_a_row = len(failures) >= patience and all(failures[-patience:])
    return in_a_row or sum(failures) >= min(2 * patience, FAILURE_WINDOW)
