"""Once data has done harm, batches like it are kept out, up to a cap."""

from __future__ import annotations

from dataclasses import dataclass

SCREEN_FOR = 100
"""Updates on familiar batches after which the screening ends."""
MIN_STEPS_FOR_CAP = 1000
"""A younger run's cap is that of a run of so many steps, so that one early stretch can pass."""


@dataclass
class Screening:
    limit: float | None = None
    """A batch with a higher loss per frame is harmful. It is None until data has done harm."""
    until: int = 0
    """The count of updates up to which each batch is screened."""
    steps: float = 0.0
    """The steps' worth of batches that has been kept out."""

    def extend(self, updates: int) -> None:
        self.until = updates + SCREEN_FOR

    def is_on(self, updates: int) -> bool:
        return self.limit is not None and updates < self.until

    def is_over_cap(self, step: int, max_bad_share: float) -> bool:
        return self.steps > max_bad_share * max(step, MIN_STEPS_FOR_CAP)
