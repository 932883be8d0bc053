"""A model that has failed: where to go back to, at what rate, and when to give up."""

from __future__ import annotations

from collections.abc import Collection

from ... import events
from ...events import Cause, CutFault, Event
from ...lr.backoff import LADDER_FLOOR, LADDER_TOP, lowered, on_ladder
from . import report, snapshots
from .actions import Abort, Decision, Done, Failure, Obstacle, Rejection, RollBack, Stop
from .observations import Failed, Restored, Stopped
from .quarantine import MODEL_MAY_BE_AT_FAULT
from .state import FailureCounts, Progress, Rates, RollbackRecord, Setup, State
from .thresholds import LIMITS


def on_failed(seen: Failed, state: State, setup: Setup) -> Decision:
    return recover(seen.failure, state, setup)


def recover(failure: Failure, state: State, setup: Setup) -> Decision:
    """Roll back and back off, or stop if that cannot help."""
    history, updates, config = state.history, state.progress.updates, setup.config
    lasted = state.since_rollback
    record = RollbackRecord(updates, target(state), lasted, failure.cause, history.base_lr)
    quick = lasted <= LIMITS.quick or _recurs(state)
    base_lr = lowered(history.base_lr, setup.scaled_adam, config.back_off ** (1 + quick))
    if setup.scaled_adam:  # its rate is relative, so the top rung suits any model
        base_lr = min(base_lr, LADDER_TOP)
    base_lr = max(base_lr, _floor(state, setup))

    if record.returned_to == updates and failure.cause is not Cause.WEIGHTS:
        obstacle = Obstacle.NO_EARLIER_WEIGHTS
    elif len(history.rollbacks) - history.forgiven >= config.max_rollbacks:
        obstacle = Obstacle.BUDGET_SPENT
    elif base_lr >= history.base_lr:
        obstacle = Obstacle.AT_FLOOR
    else:
        return Decision(state, (RollBack(failure, record, base_lr),))
    return Decision(state, (Stop(failure, record, obstacle),))


def stop_for_data(cause: Cause, state: State, setup: Setup) -> Decision:
    """The model is sound, so the run can go on from this very point."""
    stop = Stop(Failure(cause))
    if state.snapshots[-1:] == (state.progress.updates,):
        return Decision(state, (stop,))
    saving = snapshots.take(state, setup)
    return Decision(saving.state, (*saving.actions, stop))


def target(state: State) -> int:
    """The snapshot to return to: before the loss left its best, and further back each time."""
    until = state.progress.trend.good_until
    if _recurs(state):
        until = min(until, state.history.rollbacks[-1].returned_to - 1)
    return snapshots.newest(state.snapshots or [0], until)


def on_restored(seen: Restored, state: State, setup: Setup) -> Decision:
    failure, record, base_lr = seen.action
    if seen.progress is None:
        return Decision(state, (Stop(failure, record, Obstacle.NO_SNAPSHOT),))
    step, to_step = state.progress.step, seen.progress.step
    rollbacks = (*state.history.rollbacks, record._replace(returned_to=seen.progress.updates))
    warm_up = int(record.failed_at * LIMITS.warm_up_share)
    warm_up = min(max(warm_up, LIMITS.least_warm_up), LIMITS.most_warm_up)
    state = _rewound(state, seen.progress, seen.rates)._replace(
        history=state.history._replace(base_lr=base_lr, rollbacks=rollbacks), warm_up=warm_up
    )
    told: list[Event] = [
        events.RolledBack(step, to_step, record.base_lr, base_lr, *failure, warm_up, seen.set_aside)
    ]
    state = _pardon(state, step, to_step, MODEL_MAY_BE_AT_FAULT, told)
    return Decision(state, (Done(reason=Rejection.DIVERGENCE),), told)


def on_stopped(seen: Stopped, state: State, setup: Setup) -> Decision:
    aborted, step = report.abort(seen, state, setup.config), state.progress.step
    told: list[Event] = []
    if seen.action.record is None:  # once the storage is mended, these cuts are fine
        state = _pardon(state, step, step - LIMITS.storage_pardon, [CutFault.UNREADABLE], told)
    elif seen.progress is not None:
        state = _rewound(state, seen.progress, seen.rates)
        state = _pardon(state, step, seen.progress.step, MODEL_MAY_BE_AT_FAULT, told)
    return Decision(state, (Abort(aborted.report, seen.checkpoint),), (*told, aborted))


def _recurs(state: State) -> bool:
    """Whether a failure now came before the run got well past the last one."""
    return any(
        state.progress.updates <= last.failed_at + max(LIMITS.quick, last.lasted // 4)
        for last in state.history.rollbacks[-1:]
    )


def _floor(state: State, setup: Setup) -> float:
    first_lr = state.history.first_lr
    ladder = on_ladder(first_lr, setup.scaled_adam)
    return setup.config.min_base_lr or (
        LADDER_FLOOR if ladder else first_lr * LIMITS.lowest_lr_share
    )


def _rewound(state: State, progress: Progress, rates: Rates) -> State:
    kept = tuple(n for n in state.snapshots if n <= progress.updates)
    return state._replace(
        progress=progress, rates=rates, snapshots=kept, counts=FailureCounts(), since_rollback=0
    )


def _pardon(
    state: State, step: int, since: int, reasons: Collection[CutFault], told: list[Event]
) -> State:
    freed = state.quarantine.blamed_after(since, reasons)
    if not freed:
        return state
    told.append(events.Pardoned(step, freed))
    return state._replace(quarantine=state.quarantine.minus(freed))
