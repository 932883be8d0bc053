"""What the policy can ask for. Those that learn something say which observation follows."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from typing import Any, NamedTuple

from ...events import Cause, Event
from .state import RollbackRecord, State


class Decision(NamedTuple):
    state: State
    actions: Sequence[Any]
    """Carried out in order. The last is ``Done``, or gives the next observation."""
    events: Sequence[Event] = ()

    def after(self, *actions: Any, events: Sequence[Event] = ()) -> Decision:
        """This decision, with other actions and events before its own."""
        return Decision(self.state, (*actions, *self.actions), (*events, *self.events))


class Rejection(str, Enum):
    """Why a batch did not count."""

    OVERFLOW = "overflow"
    SPIKE = "spike"
    NON_FINITE = "non_finite"
    PRECISION = "precision"
    ERROR = "error"
    EMPTY = "empty"
    DIVERGENCE = "divergence"


class Done(NamedTuple):
    """Nothing more is to be done."""

    applied: bool = False
    reason: Rejection | None = None
    raises: str | None = None
    """A rank raises its own error if it has one, and otherwise this."""


class Failure(NamedTuple):
    cause: Cause
    module: str | None = None


class Hold(NamedTuple):
    """Accept the batch's gradient."""

    used: Sequence[bool]
    scale: float
    alone: bool
    """It is the whole of an update that follows at once."""


class Update(NamedTuple):
    """Apply what is held. Gives ``Updated``."""

    lr_factor: float
    clip_to: float
    check_weights: bool
    norm: float
    """The last batch's, which on one rank need not be measured again."""
    snapshot_gone: bool = False


class ShrinkScale(NamedTuple):
    """Exactly what the stock loop does on an overflow."""

    steps_schedule: bool


class Discard(NamedTuple):
    """Take back the batch's gradient, and what it did to the buffers."""


class CheckWeights(NamedTuple):
    """Gives ``WeightsChecked``."""

    outcome: Done
    """The step's, if they are finite."""


class LocateOverflow(NamedTuple):
    """Find the first gradient that overflowed, and discard all. Gives ``Failed``."""


class Compare(NamedTuple):
    """Gives ``Compared``."""

    snapshot: int
    snapshot_gone: bool


class SaveSnapshot(NamedTuple):
    """Save the present point as the newest of the state's snapshots. Gives ``SnapshotSaved``."""

    needed: bool
    """Keep it in memory if the disk is full."""
    before: tuple[int, ...]


class RollBack(NamedTuple):
    """Gives ``Restored``."""

    failure: Failure
    record: RollbackRecord
    base_lr: float


class Obstacle(Enum):
    """Why a failure is not rolled back."""

    NO_EARLIER_WEIGHTS = 1
    BUDGET_SPENT = 2
    AT_FLOOR = 3
    NO_SNAPSHOT = 4


class Stop(NamedTuple):
    """Leave the model at its last good point, and save that. Gives ``Stopped``."""

    failure: Failure
    record: RollbackRecord | None = None
    """None where the data is at fault and the model is sound."""
    obstacle: Obstacle | None = None


class Abort(NamedTuple):
    """Raise ``TrainingAborted``."""

    report: str
    checkpoint: str | None


class SetRate(NamedTuple):
    """Bring the optimizer and the scheduler from these values of ``base_lr`` to the state's."""

    in_optimizer: float
    in_scheduler: float
