"""The validation loss. It never causes a rollback, since fine-tuning forgets and small corpora
overfit, but the verdict heeds it."""

from __future__ import annotations

import math
from dataclasses import dataclass

DEV_RISE = 1.5
"""A validation loss that ends this many times its lowest is part of the verdict."""


@dataclass
class DevLoss:
    """The loss per frame on one dev set."""

    cuts: int
    """The set's size, by which a script's several dev sets are told apart."""
    fewest_lost: int
    """The fewest cuts that any validation has had to leave out."""
    last: float = math.inf
    lowest: float = math.inf
    lowest_step: int = 0
    lowest_epoch: int | None = None

    def is_comparable(self, lost: int, max_bad_share: float) -> bool:
        """A model that fails on the hardest cuts would look better for leaving them out."""
        self.fewest_lost = min(self.fewest_lost, lost)
        return lost - self.fewest_lost <= max_bad_share * self.cuts

    def add(self, loss: float, step: int, epoch: int | None) -> bool:
        """Returns whether the loss has risen."""
        has_risen, self.last = loss > self.last, loss
        if loss < self.lowest:
            self.lowest, self.lowest_step, self.lowest_epoch = loss, step, epoch
        return has_risen

    def ends_far_above_lowest(self, negligible: float) -> bool:
        return self.last - self.lowest > (DEV_RISE - 1) * (abs(self.lowest) + negligible)
