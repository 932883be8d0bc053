"""What the policy is told. Unless it says otherwise, each is the same on every rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ...events import CutFault, Event
from .actions import Audit, Done, Failure, RollBack, SaveToLeave, Stop
from .quarantine import BadCut
from .state import Launch, Progress, Rates, RollbackHistory, Snapshot, State


@dataclass
class RankReport:
    """What one rank found in its batch."""

    clean: int = 0
    """The count of cuts that are left."""
    bad_data: list[BadCut] = field(default_factory=list)
    """Cuts that are bad whatever the model."""
    failing_cuts: list[BadCut] = field(default_factory=list)
    """Cuts on which this model fails."""
    working: list[str] = field(default_factory=list)
    """Cuts and noises on probation that work again."""
    still_bad: int = 0
    """The count of cuts on probation that do not."""
    load_errors: list[str] = field(default_factory=list)
    """Those for which no cut is to blame."""
    unsearched: int = 0
    """The count of cuts that were skipped when the search had spent its budget."""
    passes: int = 0
    """Of that search."""
    model_works_on_other_cuts: bool = False
    passes_with_smaller_weights: bool = False
    """A failing cut does: activations are exploding."""
    finite_in_fp32: bool = False
    """And not under autocast. If ``clean`` is not 0, the gradient is from fp32."""
    finite_in_bf16: bool = False
    block: str | None = None
    """Otherwise: the smallest block that is enough to run in fp32."""
    passing_fault: CutFault | None = None
    """It was gone when the very same pass was tried again."""
    weights_non_finite: bool = False
    module: str | None = None
    """Where the first non-finite value appeared."""
    raised: int = 0
    """The count of cuts, if the loss raised on every one."""
    raised_on: Sequence[str] = ()
    """Their IDs."""
    error: str = ""
    out_of_memory: bool = False
    """That error was a failed allocation."""
    too_big: Sequence[tuple[int, int]] = ()
    """(cuts, longest) of the pieces that did not fit."""
    validation: Sequence[Event] = ()
    """What its validation, or its record of deaths, has to tell rank 0."""
    shape: Mapping[str, int] = field(default_factory=dict)


class Gradient(NamedTuple):
    """Each rank has a clean gradient, or none. The numbers are over all ranks."""

    step: int
    cuts: int
    frames: float
    loss: float
    loss_per_frame: float
    norm: float
    """Unscaled; on several ranks, the root mean square of theirs."""
    scale: float = 1.0
    scale_after_overflow: float = 1.0
    reports: Sequence[RankReport] = ()
    """One a rank; none after an uneventful pass."""
    shape: Mapping[str, int] = {}
    """Of rank 0's batch."""
    used: Sequence[bool] = ()
    """On several ranks: which parameters have a gradient on any."""
    held: int = 0
    """Earlier batches whose gradients wait for the update."""
    completes_update: bool = True
    may_be_saved: bool = False
    """The script may save or average the weights after this step."""
    snapshot_gone: bool = False
    buffers: float = 0.0
    """The norm of the running statistics."""
    deaf: bool = False
    """The model's first parameter has no gradient on any rank."""
    dev_rose: bool = False
    """On rank 0."""


class Unwatched(NamedTuple):
    """Under ``watch_only``: a step that has not been judged."""

    step: int


class Validated(NamedTuple):
    """This rank's own: it only sets what the next step tells the others."""

    loss_per_frame: float


class Unreadable(NamedTuple):
    """Cuts that the loader of a single rank has lost. Several ranks report them at the step."""

    cuts: Sequence[BadCut]
    shape: Mapping[str, int]


class ListedCutsMet(NamedTuple):
    """The user's entries in the quarantine that any rank has met in a whole epoch."""

    cut_ids: frozenset[str]


class Flushed(NamedTuple):
    """The user wants what is held applied now."""


class Updated(NamedTuple):
    rates_before: Rates
    """Once the schedule had set this update's rate."""
    rates: Rates
    norm: float | None = None
    """Where ``clip_running`` needs it."""
    flaw: Failure | None = None


class WeightsChecked(NamedTuple):
    flaw: Failure | None
    outcome: Done


class Failed(NamedTuple):
    failure: Failure


class Losses(NamedTuple):
    """Of one set of weights."""

    values: Sequence[float]
    """For each batch of each rank; infinite where it failed."""
    hearing: tuple[float, float] | None = None
    """If it was tested: one batch's loss, and its loss with other audio."""

    @property
    def deaf(self) -> bool:
        return self.hearing is not None and self.hearing[0] == self.hearing[1]


class Audited(NamedTuple):
    action: Audit
    frames: Sequence[float]
    present: Losses
    snapshots: Mapping[Snapshot, Losses]
    """Those that could be read, and checkpoints in place of the others."""
    paths: Mapping[int, str] = {}
    flaw: Failure | None = None


class Tried(NamedTuple):
    failure: Failure
    failing: Sequence[str]
    """Each rank on which the weights failed, with its host and device."""


class SnapshotSaved(NamedTuple):
    held: tuple[Snapshot, ...]
    error: str | None = None
    flaw: Failure | None = None
    """Why it was not taken."""


class EpochBegan(NamedTuple):
    epoch: int | None
    after_resume: bool


class BatchTaken(NamedTuple):
    """The script asks for the next batch."""


class DataEnded(NamedTuple):
    """A pass over the loader is over."""

    flaw: Failure | None
    empty: bool
    """The epoch had no batch, and not because it was resumed at its end."""
    can_go_on: bool
    """The loader has not been seen to give nothing a second time."""
    epochs_left: int | None
    checkpoint: str | None


class Finishing(NamedTuple):
    """The user says that training is over."""

    problem: str | None = None


class Restored(NamedTuple):
    """The run is back at a snapshot; ``progress`` is None if there was none."""

    action: RollBack
    progress: Progress | None
    rates: Rates = Rates()
    set_aside: Sequence[str] = ()
    epochs: Sequence[tuple[int, int]] = ()
    """(epoch, step) of the epochs' files among those."""
    explanation: str = ""


class Stopped(NamedTuple):
    action: Stop
    progress: Progress | None
    """Of the snapshot that the model was left at, if it was moved."""
    rates: Rates
    checkpoint: str | None
    start_flags: Mapping[str, str]
    """Those by which the script goes on from that checkpoint; none at the run's very start."""
    command: Sequence[str]
    """The words of this process's command line."""
    lr_flag: str
    facts: Sequence[str]
    """What a maintainer would ask for."""
    quarantine_file: str
    explanation: str = ""


class Signalled(NamedTuple):
    """All ranks are between two steps, and the weights are finite."""

    name: str
    exit_code: int
    rank: int
    position: Mapping[str, Any] | None
    """The sampler's state."""
    has_trained: bool
    """In this process."""


class SavedToLeave(NamedTuple):
    action: SaveToLeave
    checkpoint: str | None
    command: Sequence[str]
    params: Mapping[str, Any]


class Launched(NamedTuple):
    """This command has no unfinished run, so the present one is its own."""

    launch: Launch


class Loaded(NamedTuple):
    saved: State
    on_disk: RollbackHistory | None
    bare_lr: float | None
    """The rate of a restored optimizer that has no schedule."""


class QuarantineRead(NamedTuple):
    notes: Mapping[str, str]


class RatesFound(NamedTuple):
    """The first group's undecayed rate. Either may or may not come from a checkpoint."""

    in_optimizer: float
    in_scheduler: float
    first_group_lr_ratio: float | None = None
    """Where no state of ours says it."""


class PartsLacking(NamedTuple):
    parts: Sequence[str]


class Began(NamedTuple):
    """The first step is next, and the script has restored all that it will."""

    step: int | None
    snapshot_gone: bool
    lr: float
    """The first group's."""
