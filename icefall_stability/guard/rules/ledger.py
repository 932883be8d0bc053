"""The run's rollbacks and its rate. Neither a rollback nor a restart rewinds them."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Rollback:
    failed_at: int
    """The count of updates at which the trouble began."""
    returned_to: int
    """The count of updates of the snapshot."""
    lasted: int
    """Updates between the rollback before it, or the start, and this one."""
    cause: str
    """The value of a ``Cause``."""
    base_lr: float
    """The rate that failed."""


@dataclass
class Ledger:
    run: str
    """The run's ID."""
    asked_lr: float
    """The rate that the user gave."""
    base_lr: float
    """The rate in force."""
    rollbacks: tuple[Rollback, ...] = ()
    forgiven: int = 0
    """Rollbacks from before the user changed the rate, which no longer count."""
    cuts_in_place: int = 0
    """The times that the rate was cut with no rollback."""

    @property
    def changes(self) -> int:
        """Of two ledgers of one run, the one with more is the later."""
        return len(self.rollbacks) + self.cuts_in_place

    @property
    def tries(self) -> tuple[Rollback, ...]:
        """The rollbacks that count towards the budget."""
        return self.rollbacks[self.forgiven :]
