"""A model that has failed: the cause picks the remedy, and only evidence cuts the rate."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...events import Cause
from ...lr import backoff
from ...lr.backoff import LADDER_FLOOR, LADDER_TOP, on_ladder
from ..config import GuardConfig
from .comparison import Comparison
from .evidence import Failure, Obstacle
from .ledger import Rollback
from .retention import Snapshot
from .thresholds import LIMITS


class Plan(NamedTuple):
    """Where to go back to and at what rate, or why not."""

    target: Snapshot | None = None
    base_lr: float = 0.0
    record: Rollback | None = None
    """None where the model is not the cause."""
    obstacle: Obstacle | None = None
    rate_is_cause: bool = False


def warm_up(record: Rollback) -> int:
    updates = int(record.failed_at * LIMITS.warm_up_share)
    return min(max(updates, LIMITS.least_warm_up), LIMITS.most_warm_up)


def choose(
    failure: Failure,
    comparison: Comparison,
    state: Any,
    config: GuardConfig,
    scaled_adam: bool,
    has_data: bool,
) -> Plan:
    """Where to go back to and at what rate, or why not."""
    ledger, progress, suspicion = state.ledger, state.progress, state.suspicion
    onset = int(min(progress.updates, suspicion.since if suspicion else math.inf, failure.onset))
    gradual = suspicion is not None and not suspicion.sudden
    growth = gradual and progress.health.is_growing()
    tries = ledger.rollbacks[ledger.forgiven :]
    margin = LIMITS.quick if gradual else LIMITS.same_point + state.warm_up
    recurs = any(
        onset <= r.failed_at + margin and _are_alike(r.cause, failure.cause) for r in tries
    )
    last_good = target = _target(failure, comparison, state, failure.onset)
    evidence = failure.shows_rate or growth or recurs or _too_many_failures_at_lr(failure, state)
    # A finite loss gets worse by the distance moved, so a far lower rate is a fair test of it.
    testable = failure.cause in (Cause.LOSS, Cause.DEAF) and not (failure.shows_rate or growth)
    cleared_lr = _cleared_lr(tries, state) if testable else None
    evidence = evidence and state.since_rollback > 0 and not cleared_lr
    rate_is_cause = evidence and not (testable and _has_barely_moved(last_good, state))
    base_lr = (
        lowered(state, config, scaled_adam, growth)
        if rate_is_cause
        else cleared_lr or ledger.base_lr
    )
    if recurs and evidence and tries[-1].base_lr > ledger.base_lr:
        # What a lower rate did not cure had begun before the snapshot.
        target = _target(failure, comparison, state, min(failure.onset, tries[-1].returned_to - 1))
    returned_to = target.updates if target else 0
    record = Rollback(onset, returned_to, state.since_rollback, failure.cause.value, ledger.base_lr)
    at_floor = rate_is_cause and base_lr >= ledger.base_lr
    obstacle = _obstacle(failure, target, state, config, has_data) or (
        Obstacle.AT_FLOOR if at_floor else None
    )
    if target is None or obstacle:
        return Plan(last_good, ledger.base_lr, record, obstacle, rate_is_cause)
    return Plan(target, base_lr, record, None, base_lr < ledger.base_lr)


def _are_alike(earlier: str, now: Cause) -> bool:
    """A rate that is too high fails in many ways, but no finite update makes a weight NaN. So such
    a weight and another kind of failure are two accidents, however close."""
    return (earlier == Cause.WEIGHTS) == (now is Cause.WEIGHTS)


def _cleared_lr(tries: Sequence[Rollback], state: Any) -> float | None:
    """The rate that once took the run past this point in health, if a far lower one has failed
    short of it. Then neither the rate nor the snapshot is the cause, but something that lasts."""
    now = state.progress.updates
    failures = [*((r.failed_at, r.base_lr) for r in tries), (now, state.ledger.base_lr)]
    for n, proof in enumerate(tries):
        rates = [base_lr for at, base_lr in failures[n + 1 :] if at < proof.returned_to]
        if now < proof.returned_to and min(rates) <= LIMITS.far_lower_rate * proof.base_lr:
            return proof.base_lr
    return None


def _has_barely_moved(last_good: Snapshot | None, state: Any) -> bool:
    """Whether it failed while still warming up to a rate far under the one that trained it."""
    if not (last_good and last_good.updates and state.since_rollback < state.warm_up):
        return False
    return state.lr <= LIMITS.far_lower_rate * last_good.lr


def _too_many_failures_at_lr(failure: Failure, state: Any) -> bool:
    """A rate that is too high need not blow up twice at one point. Weights that just turn NaN
    are left out, since that is what accidents look like."""
    ledger = state.ledger
    causes = [r.cause for r in ledger.rollbacks if r.base_lr == ledger.base_lr]
    blow_ups = len(causes) - causes.count(Cause.WEIGHTS)
    return failure.cause is not Cause.WEIGHTS and blow_ups >= LIMITS.most_accidents


def _obstacle(
    failure: Failure, target: Snapshot | None, state: Any, config: GuardConfig, has_data: bool
) -> Obstacle | None:
    ledger = state.ledger
    if target is None:
        return Obstacle.NO_SNAPSHOT
    if not has_data:
        return Obstacle.NO_DATA_LEFT
    if not state.since_rollback and failure.cause is Cause.NON_FINITE:
        return Obstacle.NO_EARLIER_WEIGHTS
    if len(ledger.rollbacks) - ledger.forgiven >= config.max_rollbacks:
        return Obstacle.BUDGET_SPENT
    most = config.max_rollback_steps
    too_far = most is not None and state.progress.step - target.step > most
    return Obstacle.TOO_FAR if too_far else None


def _target(failure: Failure, comparison: Comparison, state: Any, latest: float) -> Snapshot | None:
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


def lowered(state: Any, config: GuardConfig, scaled_adam: bool, growth: bool) -> float:
    """icefall's 0.005 first, and then a factor. Growth takes a factor at once, under 0.02 too."""
    ledger = state.ledger
    factor = config.back_off ** (1 + (growth or state.since_rollback <= LIMITS.quick))
    by_a_rung = scaled_adam and not growth and ledger.base_lr == ledger.asked_lr
    base_lr = backoff.lowered(ledger.base_lr, by_a_rung, factor)
    if scaled_adam:  # its rate is relative, so the top rung suits any model
        base_lr = min(base_lr, LADDER_TOP)
    ladder = on_ladder(ledger.asked_lr, scaled_adam) and ledger.base_lr >= LADDER_FLOOR
    floor = LADDER_FLOOR if ladder and not growth else ledger.asked_lr * LIMITS.lowest_lr_share
    return max(base_lr, config.min_base_lr or floor)
