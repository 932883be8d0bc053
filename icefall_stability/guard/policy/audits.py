"""Judge by experiment: the present weights against the best snapshot's, on the same batches."""

from __future__ import annotations

import math

from ... import events
from ...events import Cause
from . import precision, remedies, snapshots
from .actions import Audit, Decision, Done, Failure
from .comparison import Comparison
from .observations import Audited, Validated
from .state import Setup, State, Suspicion
from .thresholds import LIMITS


def after_update(state: State, setup: Setup) -> Decision:
    """Audit on an alarm, soon again while the weights are suspect, and now and then otherwise."""
    health, since = state.progress.health, state.progress.updates - state.last_audit
    if state.suspicion:
        due = since >= LIMITS.recheck_every
    else:
        period = LIMITS.audit_every_if_growing if health.is_growing() else LIMITS.audit_every
        due = health.alarm or since >= period
    if due:
        return Decision(state, (Audit(snapshots.contenders(state, newest_too=health.alarm)),))
    return snapshots.take_if_due(state, setup)


def on_validated(seen: Validated, state: State, setup: Setup) -> Decision:
    rose = state.progress.health.ratio(seen.loss_per_frame, state.dev_mark) > LIMITS.loss_creep
    rose = rose or not math.isfinite(seen.loss_per_frame)
    mark = seen.loss_per_frame if rose else min(seen.loss_per_frame, state.dev_mark)
    return Decision(state._replace(dev_mark=mark, dev_rose=state.dev_rose or rose), (Done(),))


def on_audited(seen: Audited, state: State, setup: Setup) -> Decision:
    health, updates, suspicion = state.progress.health, state.progress.updates, state.suspicion
    comparison = Comparison(seen, health)
    elapsed, state = updates - state.last_audit, snapshots.judged(state, seen, comparison.best)
    if seen.action.failure:
        return remedies.choose(seen.action.failure, comparison, state, setup)
    if seen.flaw:
        return remedies.recover(seen.flaw._replace(last_chance=seen.action.last_chance), state)
    had_its_chance = state.was_suspect and updates >= LIMITS.time_to_hear
    if had_its_chance and comparison.has_always_ignored_audio():
        # It has been unsteady and has nothing to show, so nothing is lost by starting anew.
        failure = Failure(Cause.DEAF, onset=0, shows_rate=True, last_chance=seen.action.last_chance)
        return remedies.recover(failure, state)
    best, ratio = comparison.best, comparison.ratio(seen.present)
    excess = ratio / _allowance(state, comparison, seen.action.final)
    sudden = suspicion.sudden if suspicion else health.has_just_jumped()
    if suspicion and sudden:  # a young run's best is stale: it must also get back to where it was
        excess = max(excess, health.ratio(comparison.loss(seen.present), suspicion.loss_before))
    if seen.action.final:
        return _final(seen.action, comparison, excess, state, setup)

    growing = health.is_growing() and not sudden
    suspect = excess > (LIMITS.worse_if_growing if growing else LIMITS.suspect_ratio)
    at_best = ratio < LIMITS.as_good
    state = state.with_progress(health=health.audited(not suspect, at_best))
    if best is None or not suspect:
        state, explain = precision.after_good_audit(state._replace(suspicion=None), growing)
        cleared = [events.Cleared(state.progress.step, ratio)] if suspicion else []
        decision = snapshots.take_if_due(state, setup, overdue=bool(suspicion))
        return decision.after(*explain, events=cleared)

    # The worse the weights have been, the sooner the patience runs out.
    before = suspicion or Suspicion(updates, sudden, health.loss)
    worst = max(before.worst, excess)
    wait = LIMITS.wait_if_growing if growing else LIMITS.wait_at_double / math.log2(worst)
    ruined = excess > (LIMITS.ruined_if_sudden if sudden else LIMITS.ruined)
    spent = 1.0 if ruined else before.spent + bool(suspicion) * elapsed / wait
    state = state._replace(suspicion=before._replace(spent=spent, worst=worst), was_suspect=True)
    if spent >= 1:
        cause = Cause.GROWTH if growing else Cause.DEAF if comparison.deaf else Cause.LOSS
        if growing and excess < LIMITS.curable_in_place:
            return remedies.cut_rate(Failure(cause), ratio, state, setup)
        return remedies.recover(Failure(cause), state)
    told = []
    found = (state.progress.step, ratio, best.step, seen.paths[best.updates])
    if not suspicion:
        told.append(events.Suspected(*found))
    elif before.spent < LIMITS.warn_at <= spent:
        told.append(events.Drifting(*found))
    return Decision(state, (Done(applied=True),), told)


def _final(
    action: Audit, comparison: Comparison, excess: float, state: State, setup: Setup
) -> Decision:
    """There is no time left to wait."""
    unchecked = comparison.best is None
    if state.suspicion if unchecked else excess > _final_limit(comparison, state):
        cause = Cause.DEAF if comparison.deaf else Cause.LOSS
        return remedies.recover(Failure(cause, last_chance=action.last_chance), state)
    ignores_audio = not unchecked and comparison.ignores_audio()
    on_plateau = state.progress.health.has_fallen
    if ignores_audio and on_plateau and state.progress.updates >= LIMITS.time_to_hear:
        # A steady run may just have been too short, so there is no evidence against the rate.
        return remedies.stop_as_it_is(Failure(Cause.DEAF), state, setup)
    make_up, history = state.make_up, state.history
    verdict = events.Finished(
        step=state.progress.step,
        ratio=None if unchecked else comparison.ratio(comparison.present),
        ignores_audio=ignores_audio,
        quarantined=str(state.quarantine),
        rollbacks=len(history.rollbacks),
        lost=make_up.lost,
        owed=make_up.owed,
        base_lr=history.base_lr,
        asked_lr=history.asked_lr,
        checkpoint=action.checkpoint,
    )
    told = () if state.finished_at == state.progress.step else (verdict,)
    return Decision(
        state._replace(suspicion=None, finished_at=state.progress.step), (Done(),), told
    )


def _final_limit(comparison: Comparison, state: State) -> float:
    """Less is borne where much training has brought nothing."""
    best, updates = comparison.best, state.progress.updates
    if best is not None and updates > LIMITS.settled_after:
        if comparison.best_is_untrained():
            return LIMITS.worse_than_untrained
        if state.was_suspect and best.updates < updates / 2:
            return LIMITS.never_regained
    return LIMITS.unsound_at_the_end


def _allowance(state: State, comparison: Comparison, final: bool) -> float:
    """A higher rate leaves more noise in trained weights, so a warm-up raises their loss."""
    best = comparison.best
    if best is None or state.lr <= best.lr or comparison.best_is_untrained():
        return 1.0
    if final and state.history.base_lr < state.history.asked_lr:
        return 1.0  # a rate that has had to be cut is no excuse for the final weights
    rise = state.lr / best.lr if best.lr > 0 else math.inf
    most = LIMITS.most_final_allowance if final else LIMITS.most_allowance
    return min(rise**LIMITS.noise_power, most)
