"""The steps that a run owes, and the epochs' files that it has to write again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass
class MakeUp:
    lost: int = 0
    """Steps lost in the whole run."""
    owed: int = 0
    """Those of them that have not been made up yet."""
    epochs_ahead: tuple[tuple[int, int], ...] = ()
    """(epoch, step) of the files that a rollback has set aside, and that are yet to be written."""
    epoch: int | None = None
    """The script's epoch."""
    passes: int = 0
    """Further passes over the loader that this epoch has begun."""
    drawn: int = 0
    """Batches taken from the present pass."""

    def lose(self, steps: int, epochs: Sequence[tuple[int, int]] = ()) -> None:
        """Add lost steps, and the (epoch, step) of the files that were set aside with them."""
        self.lost += steps
        self.owed += steps
        self.epochs_ahead = tuple(sorted({**dict(self.epochs_ahead), **dict(epochs)}.items()))

    def count_batch(self, steps: int) -> None:
        """Only the steps of a further pass repay anything, since the others were planned anyway."""
        if self.passes:
            self.owed = max(self.owed - max(steps, 0), 0)
            self.drawn += 1
