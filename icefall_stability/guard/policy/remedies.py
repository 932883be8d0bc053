"""A model that has failed: the cause picks the remedy, and only evidence cuts the rate."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from ... import events
from ...events import CAUSES, Cause, CutFault, Event, FailureKind
from ...lr.backoff import LADDER_FLOOR, LADDER_TOP, lowered, on_ladder
from . import make_up, report, snapshots
from .actions import (
    Abort,
    Audit,
    Decision,
    Diagnosis,
    Done,
    Explain,
    Failure,
    Obstacle,
    Rejection,
    RollBack,
    SetRate,
    Stop,
    TryWeights,
)
from .comparison import Comparison
from .observations import Failed, Restored, Stopped, Tried
from .quarantine import MODEL_MAY_BE_AT_FAULT
from .state import FailureCounts, Progress, Rates, RollbackRecord, Setup, Snapshot, State
from .thresholds import LIMITS


def on_failed(seen: Failed, state: State, setup: Setup) -> Decision:
    return recover(seen.failure, state)


def recover(failure: Failure, state: State) -> Decision:
    """First find out whether other weights would help at all, and then which."""
    if failure.cause is Cause.NON_FINITE and not failure.device_works:
        best = [s for s in state.snapshots if s.updates == state.best]
        return Decision(state, (TryWeights(best, failure),))
    return Decision(state, (Audit(state.snapshots, failure),))


def on_tried(seen: Tried, state: State, setup: Setup) -> Decision:
    """Where verified weights fail on a batch that has passed, the model is not the cause."""
    if not seen.failing:
        return recover(seen.failure._replace(device_works=True), state)
    outage, where = state.counts.outage, "; ".join(seen.failing)
    budget = min(max(state.progress.updates, LIMITS.least_outage), LIMITS.most_outage)
    if outage >= budget:
        return stop_as_it_is(Failure(Cause.DEVICE, where), state, setup)
    counts = state.counts._replace(outage=outage or sum(state.counts.failures))
    told = () if outage else (events.DeviceFailing(state.progress.step, where, budget),)
    return Decision(state._replace(counts=counts), (Done(reason=Rejection.DEVICE),), told)


def choose(failure: Failure, comparison: Comparison, state: State, setup: Setup) -> Decision:
    """Where to go back to and at what rate, or why not."""
    history, progress, suspicion = state.history, state.progress, state.suspicion
    onset = int(min(progress.updates, suspicion.since if suspicion else math.inf, failure.onset))
    gradual = suspicion is not None and not suspicion.sudden
    growth = gradual and progress.health.is_growing()
    tries = history.rollbacks[history.forgiven :]
    margin = LIMITS.quick if gradual else LIMITS.same_point + state.warm_up
    recurs = any(
        onset <= r.failed_at + margin and _are_alike(r.cause, failure.cause) for r in tries
    )
    last_good = target = _target(failure, comparison, state, failure.onset)
    evidence = failure.shows_rate or growth or recurs or _is_a_habit(failure, state)
    # A finite loss gets worse by the distance moved, so a far lower rate is a fair test of it.
    testable = failure.cause in (Cause.LOSS, Cause.DEAF) and not (failure.shows_rate or growth)
    cleared_lr = _cleared_lr(tries, state) if testable else None
    evidence = evidence and state.since_rollback > 0 and not cleared_lr
    rate_is_cause = evidence and not (testable and _has_barely_moved(last_good, state))
    base_lr = _lowered(state, setup, growth) if rate_is_cause else cleared_lr or history.base_lr
    if recurs and evidence and tries[-1].base_lr > history.base_lr:
        # What a lower rate did not cure had begun before the snapshot.
        target = _target(failure, comparison, state, min(failure.onset, tries[-1].returned_to - 1))
    returned_to = target.updates if target else 0
    record = RollbackRecord(
        onset, returned_to, state.since_rollback, failure.cause, history.base_lr
    )
    at_floor = rate_is_cause and base_lr >= history.base_lr
    obstacle = _obstacle(failure, target, state, setup) or (Obstacle.AT_FLOOR if at_floor else None)
    if target is None or obstacle:
        return Decision(state, (Stop(failure, last_good, record, obstacle, rate_is_cause),))
    return Decision(state, (RollBack(failure, record, target, base_lr),))


def cut_rate(failure: Failure, ratio: float, state: State, setup: Setup) -> Decision:
    """Growth that is caught early is cured where it stands. The best snapshot stays."""
    old, new = state.history.base_lr, _lowered(state, setup, growth=True)
    if new >= old:
        return recover(failure, state)
    health = state.progress.health
    told = events.RateCut(state.progress.step, old, new, ratio, health.norm / health.lowest_norm)
    state = state.with_progress(health=health.audited(sound=False, at_best=True))
    state = state._replace(history=state.history._replace(base_lr=new), suspicion=None)
    explain = Explain(told, Diagnosis(told.kind, FailureKind.RUNAWAY, CAUSES[Cause.GROWTH]))
    return Decision(state, (SetRate(old, old), explain, Done(applied=True)))


def stop_as_it_is(failure: Failure, state: State, setup: Setup) -> Decision:
    """The model is not the cause, so the run can go on from this very point."""
    if not state.snapshots or state.snapshots[-1].updates < state.progress.updates:
        state, saving, _ = snapshots.take(state, setup)
        return Decision(state, (*saving, Stop(failure, state.snapshots[-1])))
    return Decision(state, (Stop(failure, state.snapshots[-1]),))


def diagnosis(action: RollBack | Stop) -> Diagnosis:
    """The kind of a failure is the evidence that has picked its remedy."""
    failure, record = action.failure, action.record
    if isinstance(action, RollBack):
        event, rate_is_cause = events.RolledBack.kind, action.base_lr < action.record.base_lr
    else:
        event, rate_is_cause = events.Aborted.kind, action.rate_is_cause
    if record is None:
        return Diagnosis(event, FailureKind.OTHER, CAUSES[failure.cause])
    kind = FailureKind.RANGE if failure.cause is Cause.PRECISION else FailureKind.ACCIDENT
    kind = FailureKind.RUNAWAY if rate_is_cause else kind
    since = action.target.step if action.target and kind is FailureKind.ACCIDENT else 0
    return Diagnosis(event, kind, CAUSES[failure.cause], failure.where, since)


def on_restored(seen: Restored, state: State, setup: Setup) -> Decision:
    failure, record, target, base_lr = seen.action
    if seen.progress is None:  # it was damaged, or does not fit: choose again without it
        left = tuple(s for s in state.snapshots if s.updates != target.updates)
        return recover(failure, state._replace(snapshots=left))
    step, to_step, warm_up = state.progress.step, seen.progress.step, 0
    if base_lr < record.base_lr:
        warm_up = int(record.failed_at * LIMITS.warm_up_share)
        warm_up = min(max(warm_up, LIMITS.least_warm_up), LIMITS.most_warm_up)
    history = state.history._replace(base_lr=base_lr, rollbacks=(*state.history.rollbacks, record))
    owed = make_up.after_loss(state.make_up, step - to_step, seen.epochs, setup)
    state = _rewound(state, seen.progress, seen.rates)
    was_suspect = state.was_suspect and base_lr >= record.base_lr
    state = state._replace(history=history, warm_up=warm_up, make_up=owed, was_suspect=was_suspect)
    about = (record.base_lr, base_lr, failure.cause, failure.where, warm_up, seen.set_aside)
    told: list[Event] = [events.RolledBack(step, to_step, *about, seen.explanation)]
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


def _are_alike(earlier: Cause, now: Cause) -> bool:
    """A rate that is too high fails in many ways, but no finite update makes a weight NaN. So such
    a weight and another kind of failure are two accidents, however close."""
    return (earlier is Cause.WEIGHTS) == (now is Cause.WEIGHTS)


def _cleared_lr(tries: Sequence[RollbackRecord], state: State) -> float | None:
    """The rate that once took the run past this point in health, if a far lower one has failed
    short of it. Then neither the rate nor the snapshot is the cause, but something that lasts."""
    now = state.progress.updates
    failures = [*((r.failed_at, r.base_lr) for r in tries), (now, state.history.base_lr)]
    for n, proof in enumerate(tries):
        rates = [base_lr for at, base_lr in failures[n + 1 :] if at < proof.returned_to]
        if now < proof.returned_to and min(rates) <= LIMITS.far_lower_rate * proof.base_lr:
            return proof.base_lr
    return None


def _has_barely_moved(last_good: Snapshot | None, state: State) -> bool:
    """Whether it failed while still warming up to a rate far under the one that trained it."""
    if not (last_good and last_good.updates and state.since_rollback < state.warm_up):
        return False
    return state.lr <= LIMITS.far_lower_rate * last_good.lr


def _is_a_habit(failure: Failure, state: State) -> bool:
    """A rate that is too high need not blow up twice at one point. Weights that just turn NaN
    are left out, since that is what accidents look like."""
    history = state.history
    causes = [r.cause for r in history.rollbacks if r.base_lr == history.base_lr]
    blow_ups = len(causes) - causes.count(Cause.WEIGHTS)
    return failure.cause is not Cause.WEIGHTS and blow_ups >= LIMITS.most_accidents


def _obstacle(
    failure: Failure, target: Snapshot | None, state: State, setup: Setup
) -> Obstacle | None:
    config, history = setup.config, state.history
    if target is None:
        return Obstacle.NO_SNAPSHOT
    if failure.last_chance:
        return Obstacle.NO_DATA_LEFT
    if not state.since_rollback and failure.cause is Cause.NON_FINITE:
        return Obstacle.NO_EARLIER_WEIGHTS
    if len(history.rollbacks) - history.forgiven >= config.max_rollbacks:
        return Obstacle.BUDGET_SPENT
    most = config.max_rollback_steps
    too_far = most is not None and state.progress.step - target.step > most
    return Obstacle.TOO_FAR if too_far else None


def _target(
    failure: Failure, comparison: Comparison, state: State, latest: float
) -> Snapshot | None:
    """The newest snapshot that is nearer to the best than to the weights that failed."""
    if comparison.best is None:  # nothing could be measured
        since = state.suspicion.since if state.suspicion else math.inf
        well = [s for s in state.snapshots if s.updates < since or s.updates <= state.best]
    else:
        decayed = state.suspicion or failure.cause is Cause.LOSS
        failed = comparison.ratio(comparison.present) if decayed else math.inf
        limit = min(max(failed, 1.0) ** 0.5, LIMITS.compares_well)
        ratios = {s.updates: comparison.ratio(losses) for s, losses in comparison.snapshots.items()}
        well = [s for s in state.snapshots if ratios.get(s.updates, math.inf) <= limit]
    early = [s for s in well if s.updates <= latest]
    early = early or [s for s in state.snapshots if s.updates <= latest] or well[:1]
    return early[-1] if early else None


def _lowered(state: State, setup: Setup, growth: bool) -> float:
    """icefall's 0.005 first, and then a factor. Growth takes a factor at once, under 0.02 too."""
    history, config = state.history, setup.config
    factor = config.back_off ** (1 + (growth or state.since_rollback <= LIMITS.quick))
    by_a_rung = setup.scaled_adam and not growth and history.base_lr == history.first_lr
    base_lr = lowered(history.base_lr, by_a_rung, factor)
    if setup.scaled_adam:  # its rate is relative, so the top rung suits any model
        base_lr = min(base_lr, LADDER_TOP)
    ladder = on_ladder(history.first_lr, setup.scaled_adam) and history.base_lr >= LADDER_FLOOR
    floor = LADDER_FLOOR if ladder and not growth else history.first_lr * LIMITS.lowest_lr_share
    return max(base_lr, config.min_base_lr or floor)


def _rewound(state: State, progress: Progress, rates: Rates) -> State:
    kept = tuple(s for s in state.snapshots if s.updates <= progress.updates)
    health = progress.health._replace(has_fallen=state.progress.health.has_fallen)
    return state._replace(
        progress=progress._replace(surge=(), health=health),
        rates=rates,
        snapshots=kept,
        best=min(state.best, progress.updates),
        last_audit=progress.updates,
        suspicion=None,
        counts=FailureCounts(),
        since_rollback=0,
    )


def _pardon(
    state: State, step: int, since: int, reasons: Collection[CutFault], told: list[Event]
) -> State:
    freed = state.quarantine.blamed_after(since, reasons)
    if not freed:
        return state
    told.append(events.Pardoned(step, freed))
    return state._replace(quarantine=state.quarantine.minus(freed))
