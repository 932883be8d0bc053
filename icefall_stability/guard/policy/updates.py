"""An update, and what is due after it."""

from __future__ import annotations

import math
import statistics

from ... import events
from . import audits, remedies, resume
from .actions import Decision, Done, Update
from .observations import Flushed, Gradient, SnapshotSaved, Updated, WeightsChecked
from .state import Setup, State
from .thresholds import LIMITS


def update(state: State, setup: Setup, seen: Gradient | None) -> Decision:
    """Apply what is held. ``seen`` is the batch that completes it, unless this is a flush."""
    progress, clip_to = state.progress, clipping_limit(state, setup)
    lr_factor = min(1, (state.since_rollback + 1) / (state.warm_up + 1))
    # Looking at the new weights makes a device wait, so there it is done only when they may be
    # saved next, or while the run is young or in trouble.
    check = (
        setup.on_cpu
        or seen is None
        or seen.may_be_saved
        or state.since_rollback < LIMITS.settled_after
        or state.suspicion is not None
        or any(state.counts.failures)
    )
    progress = progress._replace(updates=progress.updates + 1)
    state = state._replace(progress=progress, since_rollback=state.since_rollback + 1)
    return Decision(state, (Update(lr_factor, clip_to, check, seen.norm if seen else math.nan),))


def clipping_limit(state: State, setup: Setup) -> float:
    config, norms = setup.config, state.progress.update_norms
    limit = config.clip_norm or math.inf
    if config.clip_running and len(norms) >= LIMITS.least_clipping_norms:
        return min(limit, config.clip_running * statistics.median(norms) or limit)
    return limit


def on_flushed(seen: Flushed, state: State, setup: Setup) -> Decision:
    return update(state, setup, None)


def on_updated(seen: Updated, state: State, setup: Setup) -> Decision:
    told = resume.check_first_update(seen.rates_before, state) if state.just_loaded else ()
    state = state._replace(rates=seen.rates, just_loaded=False)
    if seen.norm is not None:
        kept = state.progress.update_norms[1 - LIMITS.clipping_memory :]
        state = state.with_progress(update_norms=(*kept, seen.norm))
    decision = (
        remedies.recover(seen.flaw, state) if seen.flaw else audits.after_update(state, setup)
    )
    return decision.after(events=told) if told else decision


def on_weights_checked(seen: WeightsChecked, state: State, setup: Setup) -> Decision:
    return remedies.recover(seen.flaw, state) if seen.flaw else Decision(state, (seen.outcome,))


def on_snapshot_saved(seen: SnapshotSaved, state: State, setup: Setup) -> Decision:
    state = state._replace(snapshots=seen.held)
    if seen.flaw:
        return remedies.recover(seen.flaw, state)
    told = [events.SnapshotFailed(state.progress.step, seen.error)] if seen.error else []
    return Decision(state, (Done(applied=True),), told)
