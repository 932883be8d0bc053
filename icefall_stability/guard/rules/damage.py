"""Judge by experiment: the present weights against the best snapshot's, on the same batches."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from ...events import Cause
from .comparison import Comparison
from .evidence import Failure
from .thresholds import LIMITS


@dataclass(frozen=True)
class Suspicion:
    """The weights compare badly with the best."""

    since: int
    """A count of updates."""
    sudden: bool
    loss_before: float
    """The training loss a frame."""
    spent: float = 0.0
    """Share of the wait."""
    worst: float = 1.0
    """The highest ratio so far."""


def audit_is_due(state: Any) -> bool:
    """Audit on an alarm, soon again while the weights are suspect, and now and then otherwise."""
    health, since = state.progress.health, state.progress.updates - state.last_audit
    if state.suspicion:
        return since >= LIMITS.recheck_every
    period = LIMITS.audit_every_if_growing if health.is_growing() else LIMITS.audit_every
    return health.alarm or since >= period


def judge(comparison: Comparison, state: Any, elapsed: int) -> tuple[Failure | None, bool]:
    """Update the suspicion. Returns the failure, if any, and whether the gradient norm grows."""
    health, updates, suspicion = state.progress.health, state.progress.updates, state.suspicion
    if failure := _never_learnt(comparison, state):
        return failure, False
    ratio, (excess, sudden) = (
        comparison.ratio(comparison.present),
        _excess(comparison, state, False),
    )
    growing = health.is_growing() and not sudden
    suspect = excess > (LIMITS.worse_if_growing if growing else LIMITS.suspect_ratio)
    state.progress.health = health.audited(not suspect, at_best=ratio < LIMITS.as_good)
    if comparison.best is None or not suspect:
        state.suspicion = None
        return None, growing

    # The worse the weights have been, the sooner the patience runs out.
    before = suspicion or Suspicion(updates, sudden, health.loss)
    worst = max(before.worst, excess)
    wait = LIMITS.wait_if_growing if growing else LIMITS.wait_at_double / math.log2(worst)
    ruined = excess > (LIMITS.ruined_if_sudden if sudden else LIMITS.ruined)
    spent = 1.0 if ruined else before.spent + bool(suspicion) * elapsed / wait
    state.suspicion, state.was_suspect = replace(before, spent=spent, worst=worst), True
    if spent < 1:
        return None, growing
    cause = Cause.GROWTH if growing else Cause.DEAF if comparison.deaf else Cause.LOSS
    return Failure(
        cause, in_place=growing and excess < LIMITS.curable_in_place, ratio=ratio
    ), growing


def judge_final(comparison: Comparison, state: Any) -> Failure | None:
    """There is no time left to wait."""
    if failure := _never_learnt(comparison, state):
        return failure
    unchecked, excess = comparison.best is None, _excess(comparison, state, True)[0]
    if state.suspicion if unchecked else excess > _final_limit(comparison, state):
        return Failure(Cause.DEAF if comparison.deaf else Cause.LOSS)
    on_plateau = not unchecked and comparison.ignores_audio() and state.progress.health.has_fallen
    if on_plateau and state.progress.updates >= LIMITS.time_to_hear:
        # A steady run may just have been too short, so there is no evidence against the rate.
        return Failure(Cause.DEAF, stops=True)
    return None


def _never_learnt(comparison: Comparison, state: Any) -> Failure | None:
    """A run that has been unsteady and has nothing to show loses nothing by starting anew."""
    had_its_chance = state.was_suspect and state.progress.updates >= LIMITS.time_to_hear
    if had_its_chance and comparison.has_always_ignored_audio():
        return Failure(Cause.DEAF, onset=0, shows_rate=True)
    return None


def _excess(comparison: Comparison, state: Any, final: bool) -> tuple[float, bool]:
    health, suspicion, present = state.progress.health, state.suspicion, comparison.present
    excess = comparison.ratio(present) / _allowance(state, comparison, final)
    sudden = suspicion.sudden if suspicion else health.has_just_jumped()
    if suspicion and sudden:  # a young run's best is stale: it must also get back to where it was
        excess = max(excess, health.ratio(comparison.loss(present), suspicion.loss_before))
    return excess, sudden


def _final_limit(comparison: Comparison, state: Any) -> float:
    """Less is borne where much training has brought nothing."""
    best, updates = comparison.best, state.progress.updates
    if best is not None and updates > LIMITS.settled_after:
        if comparison.best_is_untrained():
            return LIMITS.worse_than_untrained
        if state.was_suspect and best.updates < updates / 2:
            return LIMITS.never_regained
    return LIMITS.unsound_at_the_end


def _allowance(state: Any, comparison: Comparison, final: bool) -> float:
    """A higher rate leaves more noise in trained weights, so a warm-up raises their loss."""
    best = comparison.best
    if best is None or state.lr <= best.lr or comparison.best_is_untrained():
        return 1.0
    if final and state.ledger.base_lr < state.ledger.asked_lr:
        return 1.0  # a rate that has had to be cut is no excuse for the final weights
    rise = state.lr / best.lr if best.lr > 0 else math.inf
    most = LIMITS.most_final_allowance if final else LIMITS.most_allowance
    return min(rise**LIMITS.noise_power, most)
