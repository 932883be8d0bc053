"""A healthy model that outgrows fp16 gets more range, and keeps its rate."""

from __future__ import annotations

from ... import events
from ...events import CAUSES, Cause, FailureKind
from .actions import Diagnosis, Explain
from .observations import Gradient
from .state import Precision, State
from .thresholds import LIMITS


def after_overflow(seen: Gradient, state: State) -> State:
    """A batch was redone in fp32. When that recurs, the audit is asked why."""
    reports = [report for report in seen.reports if report.finite_in_fp32]
    recent = [n for n in state.precision.overflows if 0 <= seen.step - n < LIMITS.overflow_window]
    blocks = {report.block for report in reports if report.block is not None}
    precision = state.precision._replace(
        overflows=(*recent, seen.step)[-LIMITS.overflows_that_recur :],
        bf16_would_do=all(report.finite_in_bf16 for report in reports),
        guilty=tuple(sorted(blocks)),
    )
    if len(recent) + 1 >= LIMITS.overflows_that_recur:
        state = state.with_progress(health=state.progress.health._replace(alarm=True))
    return state._replace(precision=precision)


def after_good_audit(state: State, growing: bool) -> tuple[State, list[Explain]]:
    """More range would only hide a runaway, so it is given while the gradient norm is flat."""
    old = state.precision
    if len(old.overflows) < LIMITS.overflows_that_recur:
        return state, []
    if growing or not (old.bf16_would_do or old.guilty):
        return state._replace(precision=old._replace(overflows=())), []
    added = () if old.bf16_would_do else old.guilty
    new = Precision(old.bf16 or old.bf16_would_do, tuple(sorted({*old.fp32_blocks, *added})))
    told = events.PrecisionChanged(state.progress.step, added)
    diagnosis = Diagnosis(told.kind, FailureKind.RANGE, CAUSES[Cause.PRECISION])
    return state._replace(precision=new), [Explain(told, diagnosis)]
