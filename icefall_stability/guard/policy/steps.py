"""What becomes of one batch: is it the cuts that are bad, or the model, or neither?"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ... import events
from ...events import Cause, CutFault, Event
from ...grad_scale import COLLAPSED_BELOW
from . import make_up, precision, remedies, spikes, updates
from .actions import (
    CheckWeights,
    Decision,
    Discard,
    Done,
    Failure,
    Hold,
    LocateOverflow,
    Rejection,
    SetStep,
    ShrinkScale,
)
from .observations import Gradient, ListedCutsMet, Unreadable
from .quarantine import BadCut
from .state import FailureCounts, Setup, State
from .thresholds import LIMITS


class Blame(NamedTuple):
    """Where a step's failing cuts point."""

    cuts: bool = False
    """They are to be quarantined."""
    cuts_could_be: bool = False
    """The model works on others, and the rest of the step is sane."""
    spoils_step: bool = False
    model: bool = False


def on_gradient(seen: Gradient, state: State, setup: Setup) -> Decision:
    state = _advance(seen, state)
    limit = spikes.is_spike(seen, state.progress, setup)
    spike, blame, outage = limit is not None, Blame(), state.counts.outage
    told: list[Event] = []
    if seen.reports:
        state = _learn_from_reports(seen, state, told)
        if any(report.weights_non_finite for report in seen.reports):
            state = _tell(seen, state, False, told)
            failure = Failure(Cause.WEIGHTS, _module(seen))
            return remedies.recover(failure, state).after(Discard(), events=told)
        blame = _blame(seen, state, spike)
    state = state._replace(counts=_count(seen, state.counts, blame, spike))
    outcome = _outcome(seen, state, setup, blame, spike)

    if outcome is Cause.CUTS:
        state = _tell(seen, state, blame.cuts_could_be, told)
    elif seen.reports and not state.counts.outage:
        ruled_out = outcome in (Cause.SCALE, Rejection.SPIKE) or isinstance(outcome, Done)
        state = _tell(seen, state, blame.cuts and not (ruled_out or blame.spoils_step), told)
    if outcome in (None, Rejection.SPIKE):
        state = _learn(seen, state, setup, spike, accepted=outcome is None)
    if limit is not None and outcome is Rejection.SPIKE:
        told.append(events.SpikeSkipped(seen.step, seen.norm, limit, seen.shape))
    if outage and not state.counts.outage:  # the device works again: its steps are owed
        owed = make_up.after_loss(state.make_up, outage, (), setup)
        state = state.with_progress(step=seen.step - outage)._replace(make_up=owed)
        return _act(outcome, seen, state, setup).after(SetStep(), events=told)
    decision = _act(outcome, seen, state, setup)
    return decision.after(events=told) if told else decision


def on_unreadable(seen: Unreadable, state: State, setup: Setup) -> Decision:
    told: list[Event] = []
    return Decision(_quarantine(seen.cuts, state, 0, seen.shape, told), (Done(),), told)


def on_listed_cuts_met(seen: ListedCutsMet, state: State, setup: Setup) -> Decision:
    unmet = sorted(state.quarantine.listed() - seen.cut_ids)
    told = [events.UnknownCuts(state.progress.step, unmet)] if unmet else []
    return Decision(state, (Done(),), told)


def too_big(state: State, step: int) -> tuple[tuple[int, int, int], ...]:
    """The sizes that are still split at once."""
    return tuple(size for size in state.too_big if abs(step - size[2]) < LIMITS.split_for)


def _advance(seen: Gradient, state: State) -> State:
    if state.make_up.passes:
        steps = seen.step - state.progress.step
        state = state._replace(make_up=make_up.after_step(state.make_up, steps))
    if seen.snapshot_gone:
        state = state._replace(snapshot_gone=True)
    if seen.dev_rose:
        health = state.progress.health._replace(alarm=True)
        state = state.with_progress(health=health)._replace(dev_rose=False)
    return state.with_progress(step=seen.step)


def _blame(seen: Gradient, state: State, spike: bool) -> Blame:
    reports = seen.reports
    failing = sum(len(r.failing_cuts) for r in reports)
    fine_ranks = sum(r.clean > 0 and not r.failing_cuts for r in reports)
    minority = failing <= seen.cuts + sum(r.raised + r.unsearched for r in reports) or (
        len(reports) > 1 and 2 * fine_ranks >= len(reports)
    )
    wild = seen.cuts > 0 and state.progress.health.is_wild(seen.loss_per_frame)
    rest_is_sane = not (spike or wild or any(r.passes_with_smaller_weights for r in reports))
    could_be = rest_is_sane and all(r.model_works_on_other_cuts for r in reports if r.failing_cuts)
    cuts = could_be and (minority or failing <= LIMITS.few_cuts)
    overflowed = any(r.finite_in_fp32 and not r.clean for r in reports)
    spoils = overflowed or (failing > 0 and not cuts and not (minority and could_be))
    # Many bad cuts beside sane ones are bad data, unless the batches have been clean so far:
    # then the model gets one rollback, after which this count starts again.
    unproven = state.counts.clean_steps < LIMITS.data_proven_after
    bad_data = unproven and seen.cuts > 0 and could_be and not overflowed
    return Blame(cuts, could_be, spoils, model=spoils and not bad_data)


def _count(seen: Gradient, counts: FailureCounts, blame: Blame, spike: bool) -> FailureCounts:
    bad_data = failing = raised = unsearched = 0
    for report in seen.reports:
        bad_data += len(report.bad_data) + report.still_bad
        unsearched += report.unsearched
        failing += len(report.failing_cuts)
        raised += report.raised
    bad, lost = bad_data + (0 if blame.model else failing), bad_data + failing + raised
    failures, fade = counts.failures, LIMITS.bad_share_fade
    if blame.model or (seen.cuts and math.isfinite(seen.norm)):
        failures = (*failures[1 - LIMITS.failure_window :], blame.model)
    return FailureCounts(
        clean_steps=counts.clean_steps + (seen.cuts > 0 and not lost),
        failures=failures,
        spikes_in_a_row=counts.spikes_in_a_row + 1 if spike else 0,
        errors_in_a_row=counts.errors_in_a_row + 1 if raised else 0,
        idle_in_a_row=0 if seen.cuts or counts.outage else counts.idle_in_a_row + 1,
        bad_cuts=counts.bad_cuts * fade + bad,
        seen_cuts=counts.seen_cuts * fade + seen.cuts + lost + unsearched,
        bad_steps=counts.bad_steps * fade + (bad > 0),
        outage=counts.outage + 1 if counts.outage and blame.model else 0,
    )


def _outcome(
    seen: Gradient, state: State, setup: Setup, blame: Blame, spike: bool
) -> Cause | Rejection | Done | None:
    """The first rule that fits. None accepts the gradient."""
    counts, config, overflow = state.counts, setup.config, not math.isfinite(seen.norm)
    if counts.errors_in_a_row and _is_a_bug(seen, state, config.patience):
        rank, report = next((n, r) for n, r in enumerate(seen.reports) if r.raised)
        return Done(raises=f"The loss raised on every cut of rank {rank}: {report.error}")
    if seen.reports and _too_many_bad_cuts(seen, counts, blame, config.max_bad_share):
        return Cause.CUTS
    if (seen.scale_after_overflow if overflow else seen.scale) < COLLAPSED_BELOW:
        return Cause.SCALE
    if blame.spoils_step:
        overflowed = any(r.finite_in_fp32 and not r.clean for r in seen.reports)
        if counts.outage % LIMITS.failure_window:  # now and then the device is tested again
            return Rejection.DEVICE
        if blame.model and _keeps_failing(state, config.patience):
            return Cause.PRECISION if overflowed else Cause.NON_FINITE
        return Rejection.PRECISION if overflowed else Rejection.NON_FINITE
    if counts.idle_in_a_row >= LIMITS.idle_steps:
        return Cause.IDLE
    if not seen.cuts:
        return Rejection.ERROR if counts.errors_in_a_row else Rejection.EMPTY
    if overflow:
        return Rejection.OVERFLOW
    return Rejection.SPIKE if spike and counts.spikes_in_a_row <= config.patience else None


def _act(
    outcome: Cause | Rejection | Done | None, seen: Gradient, state: State, setup: Setup
) -> Decision:
    alone = seen.completes_update and not seen.held
    if outcome is None and spikes.surge_has_passed(state.progress, setup):
        failure = Failure(Cause.SPIKES, onset=state.progress.surge[0])
        return remedies.recover(failure, state).after(Discard())
    if outcome is None:
        hold = Hold(seen.used, seen.scale, alone)
        if not seen.completes_update:
            return Decision(state, (hold, Done()))
        return updates.update(state, setup, seen).after(hold)
    if isinstance(outcome, Done):
        return Decision(state, (Discard(), outcome))
    if isinstance(outcome, Rejection):
        undo = ShrinkScale(alone) if outcome is Rejection.OVERFLOW else Discard()
        return Decision(state, (undo, CheckWeights(Done(reason=outcome))))
    if outcome is Cause.SCALE:
        return Decision(state, (LocateOverflow(),))
    if outcome in (Cause.CUTS, Cause.IDLE):
        return remedies.stop_as_it_is(Failure(outcome), state, setup).after(Discard())
    return remedies.recover(Failure(outcome, _module(seen)), state).after(Discard())


def _is_a_bug(seen: Gradient, state: State, patience: int) -> bool:
    """Whether the loss raises before any step has worked, or keeps raising."""
    started = state.progress.norms or state.history.rollbacks
    raised_on = sum(len(report.raised_on) for report in seen.reports)
    may_be_the_cuts = 0 < raised_on <= LIMITS.few_cuts
    excused = started or may_be_the_cuts or any(report.out_of_memory for report in seen.reports)
    return not excused or state.counts.errors_in_a_row >= patience


def _too_many_bad_cuts(seen: Gradient, counts: FailureCounts, blame: Blame, share: float) -> bool:
    """Cuts that fail their probation count too, which caps the total in quarantine."""
    bad_now = any(
        r.bad_data or r.still_bad or (r.failing_cuts and not blame.model) for r in seen.reports
    )
    allowed = share * counts.seen_cuts + LIMITS.bad_share_margin * math.sqrt(counts.seen_cuts)
    return bad_now and counts.bad_steps > LIMITS.least_bad_steps and counts.bad_cuts > allowed


def _keeps_failing(state: State, patience: int) -> bool:
    failures = state.counts.failures
    if not state.since_rollback:  # a rollback would return to these very weights: see if it passes
        return sum(failures) >= LIMITS.failure_window
    in_a_row = len(failures) >= patience and all(failures[-patience:])
    return in_a_row or sum(failures) >= min(2 * patience, LIMITS.failure_window)


def _module(seen: Gradient) -> str | None:
    return next((report.module for report in seen.reports if report.module), None)


def _learn(seen: Gradient, state: State, setup: Setup, spike: bool, accepted: bool) -> State:
    progress = spikes.learn(seen, state, setup, new_normal=spike and accepted)
    health = progress.health.after(
        seen.loss_per_frame, seen.norm / seen.frames, seen.buffers, seen.deaf
    )
    if spike and accepted:
        health = health._replace(highest_norm=max(health.highest_norm, seen.norm / seen.frames))
        state = state._replace(counts=state.counts._replace(spikes_in_a_row=0))
    return state._replace(progress=progress._replace(health=health))


def _learn_from_reports(seen: Gradient, state: State, told: list[Event]) -> State:
    """Sizes that do not fit, overflows, passing faults, and cuts that work again."""
    retries = [*state.retries, *[0] * (len(seen.reports) - len(state.retries))]
    sizes = too_big(state, seen.step)
    for rank, report in enumerate(seen.reports):
        if report.too_big:
            told.append(events.BatchSplit(seen.step, *report.too_big[-1], rank, report.shape))
        # If a cut did not fit even alone, the batch's size was not the trouble.
        if not (report.raised or any(c.reason is CutFault.TOO_LARGE for c in report.failing_cuts)):
            sizes += tuple((cuts, longest, seen.step) for cuts, longest in report.too_big)
        if report.passing_fault:
            retries[rank] += 1
            told.append(events.Retried(seen.step, report.passing_fault, retries[rank], rank))
        told += [events.LoadFailed(seen.step, error, rank) for error in report.load_errors]
        if report.unsearched:
            told.append(events.SearchAbandoned(seen.step, report.passes, rank, report.shape))
        told += report.validation
    working = {cut_id for report in seen.reports for cut_id in report.working}
    if freed := sorted(cut_id for cut_id in working if cut_id in state.quarantine.notes):
        state = state._replace(quarantine=state.quarantine.minus(freed))
        told.append(events.Released(seen.step, freed))
    if any(report.finite_in_fp32 and report.clean for report in seen.reports):
        state = precision.after_overflow(seen, state)
    return state._replace(too_big=sizes[-LIMITS.sizes_kept :], retries=tuple(retries))


def _tell(seen: Gradient, state: State, blame_cuts: bool, told: list[Event]) -> State:
    """Say what each rank found, and quarantine the cuts that are to blame."""
    for rank, report in enumerate(seen.reports):
        failing, where = report.failing_cuts, (rank, report.shape)
        state = _quarantine(report.bad_data + failing * blame_cuts, state, *where, told)
        if report.finite_in_fp32:
            told.append(events.FiniteInFp32(seen.step, _module(seen), *where, report.clean > 0))
        elif report.raised:
            told.append(events.LossRaised(seen.step, report.raised_on, report.error, *where))
        elif failing and not blame_cuts:
            cut_ids, reason = [cut.cut_id for cut in failing], failing[0].reason
            told.append(events.CutsFailed(seen.step, cut_ids, reason, _module(seen), *where))
    return state


def _quarantine(
    cuts: Sequence[BadCut], state: State, rank: int, shape: events.Shape, told: list[Event]
) -> State:
    step, known = state.progress.step, state.quarantine.notes
    new = sorted((cut for cut in cuts if cut.cut_id not in known), key=lambda cut: cut.reason)
    for reason, same in groupby(new, lambda cut: cut.reason):
        group = list(same)
        notes = {cut.cut_id: cut.note(step) for cut in group if cut.cut_id is not None}
        state = state._replace(quarantine=state.quarantine.plus(notes))
        cut_ids, seconds = [c.cut_id for c in group], round(sum(c.seconds for c in group), 3)
        about = (reason, group[0].detail, seconds, rank, shape, notes, str(state.quarantine))
        told.append(events.Quarantined(step, cut_ids, *about))
    return state
