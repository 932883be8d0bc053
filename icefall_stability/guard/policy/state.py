"""What the policy remembers and what it goes by. Nothing here is ever changed in place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ...events import Cause
from ..config import GuardConfig
from .health import Trend
from .quarantine import Quarantine


class Setup(NamedTuple):
    """The settings, and facts about the user's objects."""

    config: GuardConfig
    asked_lr: float
    """The rate that this process was started with."""
    lr_is_a_flag: bool = True
    """It is in ``params``, rather than read off an optimizer that may have been restored."""
    scaled_adam: bool = False
    eden: bool = False
    clips: bool = False
    """Gradients are clipped, by the guard or by the optimizer."""
    on_cpu: bool = True
    """No device is kept waiting by a look at the weights."""


class RollbackRecord(NamedTuple):
    """The first three are counts of updates."""

    failed_at: int
    returned_to: int
    lasted: int
    cause: Cause
    base_lr: float
    """The rate that failed."""


class RollbackHistory(NamedTuple):
    """The budget and the back-off: neither a rollback nor a restart rewinds them."""

    run: str
    asked_lr: float
    """The rate that the user gave."""
    base_lr: float
    """The rate in force."""
    first_lr: float
    """The rate from which the floor is worked out."""
    rollbacks: tuple[RollbackRecord, ...] = ()
    forgiven: int = 0
    """Rollbacks from before the user lowered the rate, which no longer count to the budget."""


class Progress(NamedTuple):
    """What belongs to the weights: a rollback rewinds it."""

    step: int = 0
    """``batch_idx_train``, or the guard's own count of batches."""
    updates: int = 0
    norms: tuple[tuple[float, ...], ...] = ()
    """Of recent batches: the gradient norm, the frames, and the frames a cut."""
    usual_norms: Mapping[str, Sequence[float]] = {}
    update_norms: tuple[float, ...] = ()
    """Of recent updates, for ``clip_running``."""
    trend: Trend = Trend()


class FailureCounts(NamedTuple):
    """Recent trouble. A rollback clears it."""

    clean_steps: int = 0
    failures: tuple[bool, ...] = ()
    """For each recent step that could tell: whether the model failed."""
    spikes_in_a_row: int = 0
    errors_in_a_row: int = 0
    idle_in_a_row: int = 0
    bad_cuts: float = 0.0
    seen_cuts: float = 0.0
    bad_steps: float = 0.0


class Rates(NamedTuple):
    """How the optimizer was left, to compare after a restart."""

    first_group_lr_ratio: float = 1.0
    """The first group's undecayed rate, over ``base_lr``."""
    last_lr_ratio: float = 0.0
    """The first group's rate after the last step, over ``base_lr``."""
    has_moments: bool = False


class State(NamedTuple):
    history: RollbackHistory
    progress: Progress = Progress()
    counts: FailureCounts = FailureCounts()
    rates: Rates = Rates()
    quarantine: Quarantine = Quarantine()
    snapshots: tuple[int, ...] = ()
    """The count of updates at each."""
    since_rollback: int = 0
    """Updates since the start or the last rollback."""
    warm_up: int = 0
    too_big: tuple[tuple[int, int, int], ...] = ()
    """(cuts, longest, step) of pieces that ran out of memory."""
    just_loaded: bool = False
    """No update has followed the load. This is not stored."""

    def with_progress(self, **changes: object) -> State:
        return self._replace(progress=self.progress._replace(**changes))  # type: ignore[arg-type]
