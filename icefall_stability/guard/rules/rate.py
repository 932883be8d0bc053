"""Where a failed run goes back to, and at what rate. Only evidence against the rate cuts it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...events import Cause
from ..config import GuardConfig
from .alarms import JUMP_BATCHES
from .damage import RECHECK
from .evidence import Failure, Obstacle
from .ledger import Ledger, Rollback
from .retention import Snapshot

SAME_POINT = 100
"""A failure up to so many updates past an earlier one has not got further than that."""
QUICK = 200
"""A run that fails within so many updates is far over its limit, and its rate is cut twice."""
WARM_UP = 50
"""Updates over which a lowered rate rises after a rollback."""
LOWEST_LR_SHARE = 1e-3
"""Under this share of the first rate, a run would not learn in the time that it was given."""

_NEVER_THE_RATE = (Cause.WEIGHTS, Cause.HARMFUL_DATA)
"""No finite update makes a weight non-finite, so that is the host's doing."""
_OVERFLOWS = (Cause.NON_FINITE, Cause.SCALE, Cause.PRECISION)


class Plan(NamedTuple):
    target: Snapshot | None = None
    """The snapshot to go back to. With an obstacle, it is the last good point."""
    base_lr: float = 0.0
    record: Rollback | None = None
    """It is None where the model is not the cause."""
    obstacle: Obstacle | None = None
    rate_is_cause: bool = False


def plan_rollback(
    failure: Failure,
    *,
    began_at: int,
    lasted: int,
    step: int,
    snapshots: Sequence[Snapshot],
    ledger: Ledger,
    config: GuardConfig,
) -> Plan:
    """A first failure is an accident. A second one short of the first is held against the rate.

    Args:
      began_at: The count of updates at which the trouble began.
      lasted: Updates since the start or the last rollback.

    >>> ledger = Ledger("run", asked_lr=0.04, base_lr=0.04)
    >>> facts = dict(began_at=130, lasted=30, step=130, snapshots=[Snapshot(100, 100, 0.04)])
    >>> first = plan_rollback(Failure(Cause.LOSS), **facts, ledger=ledger, config=GuardConfig())
    >>> ledger.rollbacks = (first.record,)
    >>> second = plan_rollback(Failure(Cause.LOSS), **facts, ledger=ledger, config=GuardConfig())
    >>> first.target.step, first.base_lr, second.base_lr
    (100, 0.04, 0.01)
    """
    earlier = [r for r in ledger.tries if r.cause not in _NEVER_THE_RATE]
    recurs = bool(earlier) and lasted > 0 and _recurs(began_at, earlier[-1])
    rate_is_cause, snapshot_is_cause = failure.shows_rate or recurs, False
    if failure.cause in _NEVER_THE_RATE:
        rate_is_cause = False
    elif recurs and earlier[-1].base_lr > ledger.base_lr:
        # A cut was no cure. A snapshot can pass its audit, and yet be spoilt.
        if failure.cause in _OVERFLOWS:  # its activations have grown
            snapshot_is_cause = True
        elif began_at - earlier[-1].returned_to < WARM_UP / 2:  # it fails at a fraction of the rate
            rate_is_cause, snapshot_is_cause = failure.shows_rate, True
    base_lr = ledger.base_lr
    if rate_is_cause:
        times = 2 if failure.shows_rate or lasted <= QUICK else 1
        if failure.ruins_pretrained:
            times *= 2  # it is harmed by a rate that it just survives, and not by too low a one
        base_lr = lowered(ledger, config, times)

    if rate_is_cause or failure.cause is Cause.DEAF:
        # The trouble may have begun in a snapshot that was given the benefit of the doubt.
        snapshots = [s for s in snapshots if not s.is_excused] or snapshots
    if failure.cause is Cause.HARMFUL_DATA:
        snapshots = [s for s in snapshots if s.updates < began_at] or snapshots
    target = last_good = _last_good(snapshots, failure)
    if snapshot_is_cause:
        before = [s for s in snapshots if s.updates < earlier[-1].returned_to]
        target = _last_good(before, failure) or last_good

    record = Rollback(
        failed_at=began_at,
        returned_to=target.updates if target else 0,
        lasted=lasted,
        cause=failure.cause.value,
        base_lr=ledger.base_lr,
    )
    most_steps = math.inf if config.max_rollback_steps is None else config.max_rollback_steps
    if target is None:
        obstacle = Obstacle.NO_SNAPSHOT
    elif failure.obstacle:
        obstacle = failure.obstacle
    elif not lasted and failure.cause is Cause.NON_FINITE:
        obstacle = Obstacle.NO_EARLIER_WEIGHTS
    elif len(ledger.tries) >= config.max_rollbacks:
        obstacle = Obstacle.BUDGET_SPENT
    elif step - target.step > most_steps:
        obstacle = Obstacle.TOO_FAR
    elif rate_is_cause and base_lr >= ledger.base_lr:
        obstacle = Obstacle.AT_FLOOR
    else:
        return Plan(target, base_lr, record, rate_is_cause=rate_is_cause)
    return Plan(last_good, ledger.base_lr, record, obstacle, rate_is_cause)


def lowered(ledger: Ledger, config: GuardConfig, times: int) -> float:
    """The next ``base_lr``. At the floor it is no lower than the present one."""
    base_lr = float(f"{ledger.base_lr * config.back_off**times:.12g}")
    return max(base_lr, config.min_base_lr or ledger.asked_lr * LOWEST_LR_SHARE)


def _recurs(began_at: int, last: Rollback) -> bool:
    """Whether this is a second failure, and no further on than the last.

    If it comes at once, to weights that had lasted longer before, the same fault is still going
    on. An alarm is a few batches late, so a smaller difference says nothing.
    """
    is_at_once = began_at - last.returned_to < RECHECK
    is_sooner = began_at + JUMP_BATCHES < last.failed_at
    return began_at <= last.failed_at + SAME_POINT and not (is_at_once and is_sooner)


def _last_good(snapshots: Sequence[Snapshot], failure: Failure) -> Snapshot | None:
    """The newest snapshot whose loss was nearer to the best's than to the failed weights', or that
    is yet to be audited."""
    if failure.from_the_start:
        snapshots = snapshots[:1]
    good = [s for s in snapshots if s.needs_audit or s.ratio <= math.sqrt(failure.ratio)]
    return good[-1] if good else None
