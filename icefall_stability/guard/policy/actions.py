"""What the policy can ask for. Those that learn something say which observation follows."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

from ...events import Cause, Event, FailureKind
from .state import RollbackRecord, Snapshot, State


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
    DEVICE = "device"
    DIVERGENCE = "divergence"


class Done(NamedTuple):
    """Nothing more is to be done."""

    applied: bool = False
    reason: Rejection | None = None
    raises: str | None = None
    """A rank raises its own error if it has one, and otherwise this."""
    another_pass: bool = False
    """Over the loader, to make up for lost steps."""


class Failure(NamedTuple):
    cause: Cause
    where: str | None = None
    """The first module that is not finite, the ranks whose devices fail, or the script's words."""
    onset: float = math.inf
    """The last count of updates before it, where that is known."""
    device_works: bool = False
    shows_rate: bool = False
    """It is evidence against the rate by itself."""
    last_chance: bool = False
    """Training is over, so nothing can be made up."""


class Diagnosis(NamedTuple):
    """What a failure's record says of it."""

    event: str
    kind: FailureKind
    cause: str
    first_non_finite: str | None = None
    since_step: int = 0
    """Growth before it was only learning."""


class Explain(NamedTuple):
    """Keep a record, and tell the event with what that shows."""

    event: Any
    diagnosis: Diagnosis


class LookAtUpdate(NamedTuple):
    """The stock loop has made it. Gives ``Updated``."""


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


class Audit(NamedTuple):
    """Measure the present weights and these snapshots' on recent batches. Gives ``Audited``."""

    snapshots: Sequence[Snapshot]
    failure: Failure | None = None
    """The one for which a snapshot is sought."""
    final: bool = False
    last_chance: bool = False
    checkpoint: str | None = None
    """Where the script saves the final weights."""


class TryWeights(NamedTuple):
    """Train verified weights on a batch that has passed, with no update. Gives ``Tried``."""

    verified: Sequence[Snapshot]
    failure: Failure


class SaveSnapshot(NamedTuple):
    """Save the present point as the newest of the state's snapshots. Gives ``SnapshotSaved``."""

    pinned: Collection[Snapshot]
    """Those to hold in memory if the disk is full."""
    before: tuple[Snapshot, ...]


class RollBack(NamedTuple):
    """Gives ``Restored``."""

    failure: Failure
    record: RollbackRecord
    target: Snapshot
    base_lr: float


class WriteEpoch(NamedTuple):
    """Write the present point as ``epoch-N.pt``, with this state in it."""

    epoch: int
    state: State


class FollowEpochs(NamedTuple):
    """Put Eden in an earlier epoch that is being made up; or, with None, in the script's."""

    epoch: int | None


class SetStep(NamedTuple):
    """Put the script's count of batches back to the state's."""


class Obstacle(Enum):
    """Why a failure is not rolled back."""

    NO_EARLIER_WEIGHTS = 1
    BUDGET_SPENT = 2
    AT_FLOOR = 3
    NO_SNAPSHOT = 4
    TOO_FAR = 5
    NO_DATA_LEFT = 6


class Stop(NamedTuple):
    """Leave the model at its last good point, and save that. Gives ``Stopped``."""

    failure: Failure
    target: Snapshot | None
    record: RollbackRecord | None = None
    """None where the model is not the cause."""
    obstacle: Obstacle | None = None
    rate_is_cause: bool = False


class Abort(NamedTuple):
    """Raise ``TrainingAborted``."""

    report: str
    checkpoint: str | None


class SaveToLeave(NamedTuple):
    """Write a checkpoint of the present point. Gives ``SavedToLeave``."""

    signal: str
    exit_code: int
    position: Mapping[str, Any] | None
    has_trained: bool


class Leave(NamedTuple):
    """Raise ``SystemExit``, which no ``except Exception`` of the script takes for a crash."""

    exit_code: int


class SetRate(NamedTuple):
    """Bring the optimizer and the scheduler from these values of ``base_lr`` to the state's."""

    in_optimizer: float
    in_scheduler: float
