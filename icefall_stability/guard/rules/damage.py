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
"""Final weights may not have this ratio, since they have no time left to heal."""
AS_GOOD = 1.05
"""Up to this ratio, the weights are as good as the best."""
RECHECK = 25
"""Updates between audits while the weights are suspect."""
BUDGET = 200.0
"""The damage that is borne, in updates times doublings of the loss: twice the best's loss for 200
updates, or sixteen times for 50. A healthy run's bad patches heal sooner."""
SUSPECT_IF_GROWING = 1.15
"""From this ratio, weights are suspect while the gradient norm grows."""
GROWTH_SPEED = 10.0
"""Damage then counts so many times, since a runaway is ruined within a few hundred updates."""
CURABLE_IN_PLACE = 2.0
"""Up to this ratio, a lower rate heals a runaway with no rollback."""
MAX_ALLOWANCE = 3.0
"""The most by which a rise of the learning rate excuses a higher loss."""
SETTLING = 100
"""Updates on unfamiliar data without harm, after which it is accepted as a new corpus."""
MIN_UPDATES_FOR_INPUT_TEST = 300
"""A shorter run may not have begun to use its audio, as a smoke test has not."""


class Finding(Enum):
    SOUND = 1
    MILD_FORGETTING = 2
    """Worse on the reference, by little, and better on the latest batches."""
    BAD_REFERENCE = 3
    """Worse on a reference of which nothing had been learnt."""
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
    is_near = 1 / SUSPECT_IF_GROWING < recorded.ratio < SUSPECT_IF_GROWING
    return is_near and recorded.covers_most_batches


def limit(is_final: bool, norm_grows: bool) -> float:
    """The excess from which the weights count as worse."""
    if is_final:
        return UNSOUND
    return SUSPECT_IF_GROWING if norm_grows else SUSPECT


def is_deaf(comparison: Comparison, updates: int) -> bool:
    """Whether the model ignores its audio, though it has had the time to learn from it."""
    return comparison.ignores_input and updates >= MIN_UPDATES_FOR_INPUT_TEST


def why_worse(comparison: Comparison, data_can_harm: bool) -> Finding:
    """For weights that are worse on the reference. A damaged model fits no data better."""
    if comparison.ratio == math.inf or not comparison.fits_latest_better():
        return Finding.DAMAGE
    if not comparison.best_has_learnt:
        return Finding.BAD_REFERENCE
    if comparison.is_mild or not data_can_harm:
        return Finding.MILD_FORGETTING
    return Finding.DAMAGE_BY_DATA if comparison.unfamiliar_ranks() else Finding.DAMAGE


def cost(excess: float, norm_grows: bool) -> float:
    """The share of the budget that one audit spends.

    >>> cost(2.0, norm_grows=False), cost(256.0, norm_grows=False)
    (0.125, 1.0)
    """
    return RECHECK * math.log2(excess) * (GROWTH_SPEED if norm_grows else 1) / BUDGET


def failure(suspicion: Suspicion, comparison: Comparison, norm_grows: bool) -> Failure:
    """The cause, once the budget is spent or there is no time to wait."""
    if suspicion.screening_limit is not None:
        cause = Cause.HARMFUL_DATA
    elif norm_grows:
        cause = Cause.GROWTH
    else:
        cause = Cause.DEAF if comparison.ignores_input else Cause.LOSS
    return Failure(cause, ratio=comparison.ratio)
