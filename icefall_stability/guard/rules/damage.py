"""What an audit means: is the model damaged, for how long is that borne, and what is the cause?"""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum

from ...events import Cause
from .comparison import Comparison
from .evidence import Failure

SUSPECT = 1.4
"""Weights are suspect from this ratio to the best's loss. Real decay can stop at 1.7."""
UNSOUND = 1.25
"""Final weights may not have this ratio, since they have no time left to heal. Damaged weights
have healed once they are under it."""
UNCHANGED = 1.15
"""Within this factor of the best's recorded losses, a routine audit does not load the best."""
RECHECK = 25
"""Updates between audits while the weights are suspect."""
BUDGET = 200.0
"""The damage that is borne, in updates times doublings of the loss: twice the best's loss for 200
updates, or sixteen times for 50. A healthy run's bad patches heal sooner."""
GROWTH_SPEED = 10.0
"""While the gradient norm grows, damage counts so many times, since a runaway is ruined within a
few hundred updates."""
CURABLE_IN_PLACE = 2.0
"""Up to this ratio, a lower rate heals a runaway with no rollback."""
MAX_ALLOWANCE = 3.0
"""The most by which a rise of the learning rate excuses a higher loss."""
SETTLING = 100
"""Updates on unfamiliar data without harm, after which it is accepted as a new corpus."""
MIN_UPDATES_FOR_INPUT_TEST = 300
"""A shorter run may not have begun to use its audio, as a smoke test has not."""
LONGEST_PLATEAU = 20_000
"""Updates after which a run that still ignores its audio is stopped. It is ten times the warm-up
of icefall's Zipformer."""


class Finding(Enum):
    SOUND = 1
    MILD_FORGETTING = 2
    """Somewhat worse on the reference, and better on the latest batches."""
    BAD_REFERENCE = 3
    """Worse on a reference of which little had been learnt, as when the first data was bad."""
    DAMAGE = 4
    DAMAGE_BY_DATA = 5


@dataclass
class Suspicion:
    """The weights compare badly with the best, or the data has become unfamiliar."""

    since: int
    """A count of updates."""
    spent: float = 0.0
    """The share of the budget."""
    first_cuts: tuple[str, ...] = ()
    """The first cuts of the unfamiliar data, if there is any."""
    screening_limit: float | None = None
    """Once the data has been seen to do harm: the loss that tells it from the usual data."""


def excess(comparison: Comparison, lr: float, best_lr: float) -> float:
    """The ratio to the best's loss, less what a higher learning rate explains.

    A higher rate leaves more noise in trained weights, so a warm-up raises their loss.
    """
    if lr <= best_lr or comparison.has_gone_deaf or not comparison.best_has_learnt:
        return comparison.ratio
    rise = math.sqrt(lr / best_lr) if best_lr > 0 else math.inf
    return comparison.ratio / min(rise, MAX_ALLOWANCE)


def is_unchanged(recorded: Comparison) -> bool:
    """Whether the present losses are so near to the best's recorded ones that no finding can come
    of measuring those again. A fall counts too, since the loss's own weights may have fallen."""
    is_near = 1 / UNCHANGED < recorded.ratio < UNCHANGED
    return is_near and recorded.covers_most_batches


def is_deaf(comparison: Comparison, updates: int) -> bool:
    """Whether the model ignores its audio, though it has had the time to learn from it."""
    return comparison.ignores_input and updates >= MIN_UPDATES_FOR_INPUT_TEST


def is_stuck(comparison: Comparison, updates: int, last_audit: int) -> bool:
    """Whether the model ignores its audio at the first audit after the longest plateau.

    Later audits do not ask, so a user who expects a longer one can resume the run.
    """
    return comparison.ignores_input and last_audit < LONGEST_PLATEAU <= updates


def has_learnt_little(comparison: Comparison) -> bool:
    """Whether the weights would pass the verdict even if they were given the wrong audio."""
    return comparison.ignores_input or 1 < (comparison.gain or math.inf) < UNSOUND


def why_worse(comparison: Comparison, data_can_harm: bool) -> Finding:
    """For weights that are worse on the reference. A damaged model fits no data better."""
    if comparison.ratio == math.inf or not comparison.fits_latest_better():
        return Finding.DAMAGE
    if not comparison.best_has_learnt or comparison.has_outgrown_best:
        return Finding.BAD_REFERENCE
    if comparison.is_mild or not data_can_harm:
        return Finding.MILD_FORGETTING
    if not comparison.unfamiliar_ranks():
        return Finding.DAMAGE
    if comparison.latest_is_foreign:
        return Finding.DAMAGE_BY_DATA
    return Finding.DAMAGE if comparison.has_gone_deaf else Finding.MILD_FORGETTING


def cost(excess: float, norm_grows: bool, age: int) -> float:
    """The share of the budget that one audit spends.

    A young run's budget is no more than its age in updates, though enough for two audits at twice
    the best's loss. It loses little by going back, and soon heals to the level of a best snapshot
    that has learnt little, with the damage still in it.

    >>> cost(2.0, norm_grows=False, age=5000), cost(256.0, norm_grows=False, age=5000)
    (0.125, 1.0)
    >>> cost(2.0, norm_grows=False, age=100)
    0.25
    """
    budget = min(max(age, 2 * RECHECK), BUDGET)
    return RECHECK * math.log2(excess) * (GROWTH_SPEED if norm_grows else 1) / budget


def failure(suspicion: Suspicion, comparison: Comparison, norm_grows: bool, best: int) -> Failure:
    """The cause, once the budget is spent or there is no time to wait.

    Args:
      best: The count of updates of the best snapshot.
    """
    if suspicion.screening_limit is not None:
        cause = Cause.HARMFUL_DATA
    elif norm_grows:
        cause = Cause.GROWTH
    else:
        cause = Cause.DEAF if comparison.ignores_input else Cause.LOSS
    is_pretrained = best == 0 and comparison.best_has_learnt
    return Failure(cause, ratio=comparison.ratio, ruins_pretrained=is_pretrained)
