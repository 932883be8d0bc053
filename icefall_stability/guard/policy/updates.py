"""An update, and what is due after it."""

from __future__ import annotations

import math
import statistics

from ... import events
from ...events import Cause
from . import remedies, resume, snapshots
from .actions import Compare, Decision, Done, Failure, Update
from .health import above
from .observations import (
    Compared,
    EpochEnded,
    Flushed,
    Gradient,
    SnapshotSaved,
    Updated,
    WeightsChecked,
)
from .state import Setup, State
from .thresholds import LIMITS

_APPLIED = Done(applied=True)


def update(state: State, setup: Setup, seen: Gradient | None) -> Decision:
    """Apply what is held. ``seen`` is the batch that completes it, unless this is a flush."""
    config, past = setup.config, state.progress.update_norms
    lr_factor = min(1, (state.since_rollback + 1) / (state.warm_up + 1))
    clip_to = config.clip_norm or math.inf
    if config.clip_running and len(past) >= LIMITS.least_clipping_norms:
        clip_to = min(clip_to, config.clip_running * statistics.median(past) or clip_to)
    progress = state.progress._replace(updates=state.progress.updates + 1)
    state = state._replace(progress=progress, since_rollback=state.since_rollback + 1)
    if seen is None:
        return Decision(state, (Update(lr_factor, clip_to, True, math.nan),))
    # Looking at the new weights makes a device wait, so there it is done only when they may be
    # saved next, or while the run is young or in trouble.
    check = (
        setup.on_cpu
        or seen.may_be_saved
        or state.since_rollback <= LIMITS.settled_after
        or any(state.counts.failures)
        or progress.trend.is_wild(seen.loss_per_frame)
        or seen.snapshot_gone
        or snapshots.is_due(progress.updates, config.snapshot_every)
    )
    return Decision(state, (Update(lr_factor, clip_to, check, seen.norm, seen.snapshot_gone),))


def on_flushed(seen: Flushed, state: State, setup: Setup) -> Decision:
    return update(state, setup, None)


def on_updated(seen: Updated, state: State, setup: Setup) -> Decision:
    told = resume.check_first_update(seen.rates_before, state) if state.just_loaded else ()
    state = state._replace(rates=seen.rates, just_loaded=False)
    if seen.norm is not None:
        kept = state.progress.update_norms[1 - LIMITS.clipping_memory :]
        state = state.with_progress(update_norms=(*kept, seen.norm))
    trend = state.progress.trend
    if seen.refused:
        decision = remedies.recover(Failure(Cause.NON_FINITE), state, setup)
    elif seen.bad_weight:
        decision = remedies.recover(Failure(Cause.WEIGHTS, seen.bad_weight), state, setup)
    elif trend.blown_up() or trend.drifting(state.progress.updates):
        decision = Decision(state, (Compare(remedies.target(state), seen.snapshot_gone),))
    else:
        decision = _snapshot_if_due(state, setup, seen.snapshot_gone)
    return decision.after(events=told)


def on_compared(seen: Compared, state: State, setup: Setup) -> Decision:
    """Follow up a rising loss: roll back, warn, or accept the new level."""
    trend, updates = state.progress.trend, state.progress.updates
    blown_up, worse, changed = trend.blown_up(), False, True
    ratio = 1.5 if blown_up else 1.1
    if seen.then is not None:
        usual = statistics.median(seen.levels) if seen.levels else trend.start
        worse = not math.isfinite(seen.now) or above(seen.now, seen.then, ratio)
        changed = not worse and above(trend.recent[-1] * seen.then / (seen.now or 1), usual, ratio)
    told = []
    if blown_up and not changed:
        if worse or trend.doubts >= 3:
            return remedies.recover(Failure(Cause.LOSS), state, setup)
        trend = trend.doubted()
    else:
        creeping = worse or not trend.rose_suddenly()
        if creeping and not trend.warned:
            rise = (updates - trend.good_until, trend.best, trend.slow, changed, seen.snapshot)
            told.append(events.Drifting(state.progress.step, *rise))
        trend = trend._replace(warned=True) if creeping and not blown_up else trend.rebased(updates)
    state = state.with_progress(trend=trend)
    return _snapshot_if_due(state, setup, seen.action.snapshot_gone).after(events=told)


def on_weights_checked(seen: WeightsChecked, state: State, setup: Setup) -> Decision:
    if seen.bad_weight:
        return remedies.recover(Failure(Cause.WEIGHTS, seen.bad_weight), state, setup)
    return Decision(state, (seen.outcome,))


def on_snapshot_saved(seen: SnapshotSaved, state: State, setup: Setup) -> Decision:
    if seen.error is None:
        return Decision(state, (_APPLIED,))
    told = events.SnapshotFailed(state.progress.step, seen.error, seen.in_memory)
    return Decision(state._replace(snapshots=seen.before), (_APPLIED,), (told,))


def on_epoch_ended(seen: EpochEnded, state: State, setup: Setup) -> Decision:
    if seen.bad_weight:
        return remedies.recover(Failure(Cause.WEIGHTS, seen.bad_weight), state, setup)
    told = [events.EpochEndsBadly(state.progress.step)] * state.progress.trend.just_blew_up()
    return Decision(state, (Done(),), told)


def _snapshot_if_due(state: State, setup: Setup, gone: bool) -> Decision:
    if snapshots.is_due(state.progress.updates, setup.config.snapshot_every):
        return snapshots.take(state, setup)
    return snapshots.replace_newest(state) if gone else Decision(state, (_APPLIED,))
