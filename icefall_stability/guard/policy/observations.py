"""What the policy is told. Unless it says otherwise, each is the same on every rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...events import Event
from .actions import Compare, Done, Failure, RollBack, Stop
from .quarantine import BadCut
from .state import Progress, Rates, RollbackHistory, State


@dataclass
class RankReport:
    """What one rank found in its batch."""

    clean: int = 0
    """The count of cuts that are left."""
    bad_data: list[BadCut] = field(default_factory=list)
    """Cuts that are bad whatever the model."""
    failing_cuts: list[BadCut] = field(default_factory=list)
    """Cuts on which this model fails."""
    model_works_on_other_cuts: bool = False
    passes_with_smaller_weights: bool = False
    """A failing cut does: activations are exploding."""
    finite_in_fp32: bool = False
    """And not under autocast."""
    weights_non_finite: bool = False
    module: str | None = None
    """Where the first non-finite value appeared."""
    raised: int = 0
    """The count of cuts, if the loss raised on every one."""
    error: str = ""
    out_of_memory: bool = False
    """That error was a failed allocation."""
    too_big: Sequence[tuple[int, int]] = ()
    """(cuts, longest) of the pieces that did not fit."""
    validation: Sequence[Event] = ()
    """What its validation has to tell rank 0."""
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


class Unreadable(NamedTuple):
    """Cuts that the loader of a single rank has lost. Several ranks report them at the step."""

    cuts: Sequence[BadCut]
    shape: Mapping[str, int]


class Flushed(NamedTuple):
    """The user wants what is held applied now."""


class Updated(NamedTuple):
    rates_before: Rates
    """Once the schedule had set this update's rate."""
    rates: Rates
    refused: bool = False
    """ScaledAdam found the gradient not finite."""
    norm: float | None = None
    """Where ``clip_running`` needs it."""
    bad_weight: str | None = None
    snapshot_gone: bool = False


class WeightsChecked(NamedTuple):
    bad_weight: str | None
    outcome: Done


class Failed(NamedTuple):
    failure: Failure


class EpochEnded(NamedTuple):
    bad_weight: str | None


class Compared(NamedTuple):
    """One batch's loss under the present weights and under a good snapshot's."""

    action: Compare
    now: float
    then: float | None
    levels: Sequence[float]
    snapshot: str


class SnapshotSaved(NamedTuple):
    error: str | None
    in_memory: bool
    before: tuple[int, ...]


class Restored(NamedTuple):
    """The run is back at a snapshot; ``progress`` is None if there was none."""

    action: RollBack
    progress: Progress | None
    rates: Rates = Rates()
    set_aside: Sequence[str] = ()


class Stopped(NamedTuple):
    action: Stop
    progress: Progress | None
    """Of the snapshot that the model was left at, if it was moved."""
    rates: Rates
    checkpoint: str | None
    start_batch: int | None
    """The number by which icefall can load that checkpoint."""
    command: Sequence[str]
    """The words of this process's command line."""
    lr_flag: str
    facts: Sequence[str]
    """What a maintainer would ask for."""
    quarantine_file: str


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
    bad_weight: str | None
