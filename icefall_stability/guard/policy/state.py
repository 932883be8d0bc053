"""What the policy remembers and what it goes by. Nothing here is ever changed in place."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...events import Cause
from ..config import GuardConfig
from .health import Health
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
    """When the trouble began."""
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
    update_norms: tuple[float, ...] = ()
    """Of recent updates, for ``clip_running``."""
    surge: tuple[int, ...] = ()
    """From and until which update the level of the norms is taken on trust."""
    health: Health = Health()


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
    outage: int = 0
    """Steps skipped so far for a failing device."""


class Rates(NamedTuple):
    """How the optimizer was left, to compare after a restart."""

    first_group_lr_ratio: float = 1.0
    """The first group's undecayed rate, over ``base_lr``."""
    last_lr_ratio: float = 0.0
    """The first group's rate after the last step, over ``base_lr``."""
    has_moments: bool = False


class Snapshot(NamedTuple):
    updates: int
    step: int
    lr: float
    loss: float | None = None
    """The training loss at the time, until an audit has judged among the snapshots."""
    file: str = ""
    """Of a checkpoint that stands in for a lost snapshot."""


class Suspicion(NamedTuple):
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


class MakeUp(NamedTuple):
    lost: int = 0
    """Steps, in the whole run."""
    owed: int = 0
    epochs_ahead: tuple[tuple[int, int], ...] = ()
    """(epoch, step) of the files that a rollback has set aside, and that are yet to be written."""
    epoch: int | None = None
    """The script's."""
    passes: int = 0
    """Further passes over the loader that this epoch has begun."""
    drawn: int = 0
    """Batches of the present one."""


class Precision(NamedTuple):
    """What the guard has changed, and what it would change next."""

    bf16: bool = False
    fp32_blocks: tuple[str, ...] = ()
    """Modules by name; the empty name is the whole model."""
    overflows: tuple[int, ...] = ()
    """The latest steps that were redone in fp32."""
    bf16_would_do: bool = False
    guilty: tuple[str, ...] = ()


class Launch(NamedTuple):
    """The command that this run belongs to, if it may go on by itself."""

    settings: Mapping[str, Any] = {}
    began: float = 0.0
    """Seconds since 1970; of the first start."""


class State(NamedTuple):
    history: RollbackHistory
    progress: Progress = Progress()
    counts: FailureCounts = FailureCounts()
    rates: Rates = Rates()
    quarantine: Quarantine = Quarantine()
    snapshots: tuple[Snapshot, ...] = ()
    best: int = 0
    """The count of updates of the snapshot that has done best in the audits."""
    last_audit: int = 0
    suspicion: Suspicion | None = None
    was_suspect: bool = False
    """Since the start, or the last rollback to a lower rate."""
    make_up: MakeUp = MakeUp()
    precision: Precision = Precision()
    since_rollback: int = 0
    """Updates since the start or the last rollback."""
    warm_up: int = 0
    too_big: tuple[tuple[int, int, int], ...] = ()
    """(cuts, longest, step) of pieces that ran out of memory."""
    retries: tuple[int, ...] = ()
    """Passing faults, by rank."""
    dev_mark: float = math.inf
    """The lowest validation loss since it last rose. This and the next are each rank's own."""
    dev_rose: bool = False
    counts_from_zero: bool = False
    """The script has had an epoch 0, so its last is ``num_epochs - 1``."""
    epoch_began_at: int = 0
    """A step. The cuts that were blamed by then are on probation."""
    launch: Launch = Launch()

    # Not stored:
    just_loaded: bool = False
    snapshot_gone: bool = False
    """The newest is missing, or is of a smaller model."""
    finished_at: int | None = None
    silent_until: int = 0
    """This and the next two are for ``watch_only``. A step, before which nothing is judged."""
    is_ending: bool = False
    let_through_at: int | None = None
    """The latest step at which a guarded run would have acted."""

    @property
    def lr(self) -> float:
        """The first group's rate now."""
        return self.rates.last_lr_ratio * self.history.base_lr

    def with_progress(self, **changes: object) -> State:
        return self._replace(progress=self.progress._replace(**changes))  # type: ignore[arg-type]
