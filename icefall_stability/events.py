"""The guard's events: their fields, their wording and their JSON."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

INCIDENTS_VERSION = 1
STATUS_VERSION = 1
HANG_VERSION = 1
FAILURE_VERSION = 1

Shape = Mapping[str, int]
"""A batch's ``size``, the ``frames`` of its longest cut, and those of its ``shortest``."""


class CutFault(str, Enum):
    """What is wrong with a cut, or with a pass over several."""

    UNREADABLE = "unreadable"
    BAD_NOISE = "bad_noise"
    NON_FINITE_INPUT = "non_finite_input"
    EXTREME_INPUT = "extreme_input"
    TOO_LARGE = "too_large"
    NON_FINITE_LOSS = "non_finite_loss"
    NON_FINITE_GRADIENT = "non_finite_gradient"
    NON_FINITE_BUFFER = "non_finite_buffer"
    ERROR = "error"
    HARMFUL = "harmful"


class Cause(str, Enum):
    """Why a run was rolled back or stopped."""

    WEIGHTS = "weights"
    SCALE = "scale"
    NON_FINITE = "non_finite"
    PRECISION = "precision"
    LOSS = "loss"
    DEAF = "deaf"
    GROWTH = "growth"
    OPTIMIZER = "optimizer"
    HARMFUL_DATA = "harmful_data"
    DEVICE = "device"
    NO_BATCH = "no_batch"
    REJECTED = "rejected"
    CUTS = "cuts"
    IDLE = "idle"
    UNCHECKED = "unchecked"
    UNSAVED = "unsaved"


class FailureKind(str, Enum):
    """What a failure's record is filed under."""

    RANGE = "range"
    RUNAWAY = "runaway"
    ACCIDENT = "accident"
    OTHER = "other"


FAILURE_KINDS = {
    FailureKind.RANGE: "Kind: range; values have left that of half precision.",
    FailureKind.RUNAWAY: "Kind: runaway; base_lr was too high.",
    FailureKind.ACCIDENT: "Kind: accident; so far nothing points to base_lr.",
}


class Phase(str, Enum):
    """What a rank is busy with."""

    LOADING = "loading"
    STEP = "step"
    VALIDATION = "validation"
    AUDIT = "audit"
    SCRIPT = "script"


PHASES = {
    Phase.LOADING: "loading a batch",
    Phase.STEP: "the training step (forward, backward or update)",
    Phase.VALIDATION: "validation",
    Phase.AUDIT: "the check of the weights at the end of an epoch",
    Phase.SCRIPT: "the script's own code between steps, such as saving",
}

CAUSES = {
    Cause.WEIGHTS: "The weights are not finite",
    Cause.SCALE: "grad_scale is too small (under 1e-05): gradients keep overflowing",
    Cause.NON_FINITE: "The loss or its gradient keeps being non-finite",
    Cause.PRECISION: "Activations overflow in half precision, and are finite in fp32",
    Cause.LOSS: "The loss stays far above that of the best snapshot, on the reference batches",
    Cause.DEAF: "The model is dead: its loss does not depend on the audio",
    Cause.GROWTH: "The model is running away: its gradient norm keeps growing, and it gets worse",
    Cause.OPTIMIZER: "The optimizer's state is huge or not finite",
    Cause.HARMFUL_DATA: "Unfamiliar data is making the model forget what it had learnt",
    Cause.DEVICE: "Verified weights keep failing on a batch that has passed before",
    Cause.REJECTED: "The final model fails the script's own check",
    Cause.NO_BATCH: "An epoch had no batch",
    Cause.CUTS: "Too many cuts are bad",
    Cause.IDLE: "No cut was left to train on, step after step",
    Cause.UNCHECKED: "The final weights could not be audited",
    Cause.UNSAVED: "The final weights are sound, but could not be saved",
}


@dataclass(frozen=True)
class Event:
    """Something that the guard saw or did. ``str(event)`` says it in words."""

    kind: ClassVar[str]
    keys: ClassVar[str] = ""
    """The attributes that are stored. These names are part of the format."""
    level: ClassVar[int] = logging.WARNING
    """A warning is an incident. The others go to the log alone."""
    is_urgent: ClassVar[bool] = False
    """The process may end right after it."""
    is_local: ClassVar[bool] = False
    """The rank that sees it cannot pass it on to the others."""

    step: int

    def as_json(self) -> dict[str, Any]:
        """Plain data, as in ``incidents.jsonl``."""
        values = {key: getattr(self, key) for key in self.keys.split()}
        details = {k: v.value if isinstance(v, Enum) else v for k, v in values.items()}
        return {"kind": self.kind, "step": self.step, "message": str(self), **details}


@dataclass(frozen=True)
class _OfCuts(Event):
    cut_ids: Sequence[str | None]

    @property
    def cuts(self) -> list[str]:
        """The IDs that are known."""
        return [cut_id for cut_id in self.cut_ids if cut_id is not None]


@dataclass(frozen=True)
class Quarantined(_OfCuts):
    kind, keys = "quarantine", "cuts reason seconds rank batch"
    reason: CutFault
    detail: str
    seconds: float
    rank: int
    batch: Shape
    in_all: str

    def __str__(self) -> str:
        why = self.reason.value + (f" ({one_line(self.detail)})" if self.detail else "")
        return f"{name_cuts(self.cut_ids)}: {why}. In quarantine: {self.in_all}."


@dataclass(frozen=True)
class Pardoned(_OfCuts):
    kind, keys = "pardon", "cuts"

    def __str__(self) -> str:
        return f"{name_cuts(self.cut_ids)} will be tried again."


@dataclass(frozen=True)
class Released(Pardoned):
    def __str__(self) -> str:
        return f"{name_cuts(self.cut_ids)} worked when tried again, and left the quarantine."


@dataclass(frozen=True)
class UnknownCuts(_OfCuts):
    kind, keys = "unknown_cuts", "cuts"

    def __str__(self) -> str:
        return (
            f"quarantine.txt lists {name_cuts(self.cut_ids)} that matched no cut of this epoch. "
            "Check the spelling, unless a filter of yours has already dropped them."
        )


@dataclass(frozen=True)
class LoadFailed(Event):
    kind, keys = "load_error", "error rank"
    error: str
    rank: int

    def __str__(self) -> str:
        return f"A batch of rank {self.rank} did not load. {one_line(self.error)}"


@dataclass(frozen=True)
class SearchAbandoned(Event):
    kind, keys = "search_abandoned", "passes rank batch"
    passes: int
    rank: int
    batch: Shape

    def __str__(self) -> str:
        return (
            f"{self.passes} passes did not find all the bad cuts among the {self.batch['size']} of "
            f"rank {self.rank}. Its batch is skipped."
        )


@dataclass(frozen=True)
class BadDevCuts(_OfCuts):
    kind, keys = "bad_validation_cut", "cuts rank"
    reason: CutFault
    detail: str
    rank: int

    def __str__(self) -> str:
        why = one_line(f"{self.reason.value}. {self.detail}")
        return f"Left out of validation: {name_cuts(self.cut_ids)}: {why}"


@dataclass(frozen=True)
class CutsFailed(_OfCuts):
    kind, keys = "skip", "module rank batch"
    reason: CutFault
    module: str | None
    rank: int
    batch: Shape

    def __str__(self) -> str:
        return (
            f"{self.reason.value} on {name_cuts(self.cut_ids)} of {self.batch['size']}"
            f"{first_seen(self.module)}. None is blamed, since the model may be at fault."
        )


@dataclass(frozen=True)
class LossRaised(_OfCuts):
    kind, keys = "skip", "rank batch"
    error: str
    rank: int
    batch: Shape

    def __str__(self) -> str:
        named = f", {name_cuts(self.cut_ids)}" if self.cut_ids else ""
        return f"The loss raised on every cut of rank {self.rank}{named}: {one_line(self.error)}"


@dataclass(frozen=True)
class FiniteInFp32(Event):
    kind, keys = "precision", "module rank batch"
    module: str | None
    rank: int
    batch: Shape
    redone: bool

    def __str__(self) -> str:
        outcome = "trained on in fp32" if self.redone else "skipped"
        return (
            f"Not finite in half precision but finite in fp32{first_seen(self.module)}; {outcome}."
        )


@dataclass(frozen=True)
class PrecisionChanged(Event):
    kind, keys = "precision_change", "fp32_blocks"
    fp32_blocks: Sequence[str]
    """Those that are added; none for a change to bf16."""
    explanation: str = ""

    def __str__(self) -> str:
        blocks = ", ".join(block or "the whole model" for block in self.fp32_blocks)
        return (
            "The model is healthy, but has outgrown half precision. Training goes on "
            f"{f'with {blocks} in fp32' if blocks else 'in bf16'}, at the same rate."
            f"{_below(self.explanation)}"
        )


@dataclass(frozen=True)
class Bf16GivenUp(Event):
    kind, keys = "bf16_given_up", "rank"
    error: float
    rank: int

    def __str__(self) -> str:
        what = f"makes the gradient {self.error:.0%} wrong" if self.error < math.inf else "fails"
        return (
            f"On the device of rank {self.rank}, bf16 {what}. Training goes on in fp16, and"
            " whatever overflows will run in fp32."
        )


@dataclass(frozen=True)
class Retried(Event):
    kind, keys = "retry", "reason count rank"
    reason: CutFault
    count: int
    rank: int

    def __str__(self) -> str:
        return (
            f"{self.reason.value} on rank {self.rank}, and none when the same pass was tried again."
            f" That rank has had {self.count} such fault(s); many point to its device."
        )


@dataclass(frozen=True)
class DeviceFailing(Event):
    kind, keys = "device", "where"
    where: str
    patience: int

    def __str__(self) -> str:
        return (
            f"Verified weights fail on a batch that has passed before, on {self.where}. Nothing is"
            f" rolled back or blamed. Up to {self.patience} steps are skipped until it works."
        )


@dataclass(frozen=True)
class BatchSplit(Event):
    kind, keys = "out_of_memory", "rank batch"
    cuts: int
    frames: int
    rank: int
    batch: Shape
    reduction: str | None

    def __str__(self) -> str:
        parts = "Whether the loss is a sum or a mean could not be measured: check loss_reduction"
        if self.reduction:
            parts = f"The loss was measured to be a {self.reduction}, and its parts add up as such"
        return (
            f"{self.cuts} cuts of up to {self.frames} frames did not fit on rank {self.rank}. The "
            f"batch was split, and so will like ones be; a lower max_duration avoids it. {parts}."
        )


@dataclass(frozen=True)
class SpikeSkipped(Event):
    kind, keys = "spike", "batch"
    norm: float
    limit: float
    batch: Shape

    def __str__(self) -> str:
        return f"Gradient norm {self.norm:.3g}, over the limit of {self.limit:.3g}; skipped."


@dataclass(frozen=True)
class Suspected(_OfCuts):
    """Its cuts are the first of any unfamiliar data."""

    kind, level = "suspect", logging.INFO
    ratio: float
    best_step: int
    snapshot: str

    def __str__(self) -> str:
        data = f" The data is unfamiliar from {name_cuts(self.cut_ids)} on." if self.cut_ids else ""
        return (
            f"On the reference batches the loss is {self.ratio:.3g} times that of the weights of"
            f" step {self.best_step}.{data} Training goes on, and is rolled back unless this heals."
        )


@dataclass(frozen=True)
class Drifting(Suspected):
    kind, keys, level = "drift", "snapshot cuts", logging.WARNING

    def __str__(self) -> str:
        return f"{super().__str__()} The last good snapshot is {self.snapshot}"


@dataclass(frozen=True)
class HarmfulData(_OfCuts):
    kind, keys = "harmful_data", "cuts"

    def __str__(self) -> str:
        return (
            f"The data from {name_cuts(self.cut_ids)} on is unlike what came before, and training"
            " on it ruins the model. Check its transcripts, tokens and features. Batches like it"
            " are kept out from here on."
        )


@dataclass(frozen=True)
class Cleared(Event):
    kind, level = "cleared", logging.INFO
    ratio: float

    def __str__(self) -> str:
        return f"The loss is back at {self.ratio:.3g} times that of the best snapshot."


@dataclass(frozen=True)
class RateCut(Event):
    kind, keys = "rate_cut", "base_lr_before base_lr"
    base_lr_before: float
    base_lr: float
    ratio: float
    growth: float
    explanation: str = ""

    def __str__(self) -> str:
        return (
            f"The model is running away: its gradient norm has grown {self.growth:.2g}-fold, and "
            f"its loss is {self.ratio:.3g} times that of the best snapshot. Training goes on from "
            f"here, base_lr {self.base_lr_before:g} -> {self.base_lr:g}.{_below(self.explanation)}"
        )


@dataclass(frozen=True)
class RolledBack(Event):
    kind, keys = "rollback", "to_step base_lr_before base_lr cause module"
    to_step: int
    base_lr_before: float
    base_lr: float
    cause: Cause
    module: str | None
    warm_up: int
    set_aside: Sequence[str]
    explanation: str = ""

    def __str__(self) -> str:
        rate = f"with a warm-up of {self.warm_up} updates" if self.warm_up else "unchanged"
        moved = f" Set aside: {', '.join(self.set_aside)}." if self.set_aside else ""
        return (
            f"{CAUSES[self.cause]}{first_seen(self.module)}. Back to step {self.to_step}, base_lr "
            f"{self.base_lr_before:g} -> {self.base_lr:g}, {rate}.{moved}"
            f"{_below(self.explanation)}"
        )


@dataclass(frozen=True)
class MakingUp(Event):
    kind, keys = "make_up", "steps"
    steps: int

    def __str__(self) -> str:
        return f"This epoch goes on for {self.steps} more steps, to make up for those lost."


@dataclass(frozen=True)
class EpochRewritten(Event):
    kind, level = "epoch_file", logging.INFO
    epoch: int

    def __str__(self) -> str:
        return f"The run is back where epoch {self.epoch} ended, and writes its file anew."


@dataclass(frozen=True)
class Running(Event):
    kind, level = "running", logging.DEBUG

    def __str__(self) -> str:
        return "Training goes on."


@dataclass(frozen=True)
class Heartbeat(Running):
    """For the status file and the curves alone."""


@dataclass(frozen=True)
class Finished(Event):
    kind, keys, level = "verdict", "rollbacks lost owed base_lr checkpoint", logging.INFO
    is_urgent = True
    ratio: float | None
    """It is None where an earlier process has audited these weights."""
    ignores_input: bool
    forgotten: float
    dev_loss: str
    """What is wrong with the validation loss, if anything."""
    quarantined: str
    rollbacks: int
    lost: int
    owed: int
    base_lr: float
    asked_lr: float
    set_aside_bytes: int
    checkpoint: str

    def __str__(self) -> str:
        owed = f", and {self.owed} are still owed: add epochs" if self.owed else ""
        cut = f", lowered from {self.asked_lr:g}" if self.base_lr < self.asked_lr else ""
        lines = [
            self._judgement(),
            f"In quarantine: {self.quarantined}.",
            f"Rollbacks: {self.rollbacks}. Of {self.lost} lost steps, {self.lost - self.owed} were"
            f" made up{owed}. base_lr is {self.base_lr:g}{cut}.",
        ]
        if self.set_aside_bytes:
            lines.append(
                f"Set aside: {self.set_aside_bytes / 1e6:.3g} MB of checkpoints, in"
                " stability/abandoned and stability/earlier-runs. Delete them when you like."
            )
        return "\n  ".join([*lines, f"Checkpoint to use: {self.checkpoint}"])

    def _judgement(self) -> str:
        if self.ignores_input:
            return (
                "The final weights are finite, BUT THE MODEL MAKES ALMOST NO USE OF ITS AUDIO:"
                " train for longer, or anew at another rate."
            )
        if self.dev_loss:
            return f"The final weights fit the training data, BUT {self.dev_loss}"
        words = "The final weights are sound"
        if self.ratio is not None:
            words += f": their loss is {self.ratio:.2f} times that of the best snapshot"
        if self.forgotten > 1:
            words += (
                f". New data has made the model forget: its loss on the earlier data has"
                f" risen {self.forgotten:.2g}-fold"
            )
        return f"{words}."


@dataclass(frozen=True)
class Aborted(Event):
    kind, keys = "abort", "cause module last_good_checkpoint advice next_base_lr"
    is_urgent = True
    cause: Cause
    module: str | None
    last_good_checkpoint: str | None
    advice: Sequence[str]
    """Sentences on what to change."""
    next_base_lr: float | None
    """The rate to go on with, if it should be lower."""
    report: str

    def __str__(self) -> str:
        return self.report


@dataclass(frozen=True)
class Signalled(Event):
    kind, keys, level = "signal", "signal rank", logging.INFO
    signal: str
    rank: int

    def __str__(self) -> str:
        return f"Rank {self.rank} got {self.signal}. The run is saved, and then it exits."


@dataclass(frozen=True)
class Preempted(Event):
    kind, keys, is_urgent = "preempted", "signal checkpoint", True
    signal: str
    checkpoint: str | None
    command: str

    def __str__(self) -> str:
        saved = f"Saved {self.checkpoint}" if self.checkpoint else "No new checkpoint was saved"
        return f"Training was stopped by {self.signal}. {saved}\nTo go on: {self.command}"


@dataclass(frozen=True)
class Hung(_OfCuts):
    kind, keys = "hang", "rank phase cuts seconds stack"
    is_urgent = is_local = True
    rank: int
    phase: Phase
    seconds: float
    stack: str
    exits: bool
    silent: Sequence[int] | None = None
    """If a waiting rank tells of others: the ranks that it has had no word from."""

    def __str__(self) -> str:
        place = f"for {self.seconds:.0f} s in {PHASES[self.phase]}"
        if self.silent is None:
            cuts = f", on {name_cuts(self.cut_ids)}" if self.cut_ids else ""
            what = f"Rank {self.rank} has stalled {place}{cuts}. Its stack is"
        else:
            late = ", ".join(f"rank {rank}" for rank in self.silent)
            who = f"No word from {late}; see its own log" if late else "Every rank is waiting"
            what = f"{who}. This rank has waited {place}, and its stack is"
        then = "It exits, to be restarted" if self.exits else "exit_on_hang would end the job"
        return f"{what} in {self.stack}. {then}."


@dataclass(frozen=True)
class DeviceDead(_OfCuts):
    kind, keys = "dead_device", "cuts where error"
    is_urgent = is_local = True
    where: str
    error: str

    def __str__(self) -> str:
        return (
            f"Every call on the device of {self.where} fails, since {one_line(self.error)}. The "
            f"batch had {name_cuts(self.cut_ids)}. Only a new process can go on. On CUDA, "
            "CUDA_LAUNCH_BLOCKING=1 makes the traceback point to the guilty line."
        )


@dataclass(frozen=True)
class Crashed(Event):
    """No incident, since the traceback is in the script's hands, and it may catch the error."""

    kind, keys, level = "crash", "error rank", logging.INFO
    is_urgent = is_local = True
    error: str
    rank: int

    def __str__(self) -> str:
        return f"Rank {self.rank} raised {one_line(self.error)}"


@dataclass(frozen=True)
class FatalBatch(_OfCuts):
    kind, keys = "fatal_batch", "cuts rank"
    rank: int

    def __str__(self) -> str:
        return (
            f"The process of rank {self.rank} has died twice at this step, on "
            f"{name_cuts(self.cut_ids)}. This time the batch is passed over. If you find the "
            "guilty cut, list it in quarantine.txt."
        )


@dataclass(frozen=True)
class Would(_OfCuts):
    kind, keys = "would", "would cuts"
    would: str
    """The kind of incident that a guarded run would have had."""
    message: str

    def __str__(self) -> str:
        return (
            f"Watching only, so nothing is done. A guarded run would have logged a {self.would} "
            f"incident: {self.message}"
        )


@dataclass(frozen=True)
class WouldAtTheEnd(Would):
    """It stands in for the verdict."""

    is_urgent = True


@dataclass(frozen=True)
class GoingOn(Event):
    kind, keys, level = "going_on", "checkpoint", logging.INFO
    checkpoint: str
    epoch: int
    changes: str

    def __str__(self) -> str:
        changes = f" What differs from its last command: {self.changes}." if self.changes else ""
        return f"The run goes on from {self.checkpoint}, in epoch {self.epoch}.{changes}"


@dataclass(frozen=True)
class AlreadyFinished(Event):
    kind, keys, level = "already_finished", "checkpoint", logging.INFO
    is_urgent = True
    checkpoint: str

    def __str__(self) -> str:
        return (
            f"This run has already finished, so nothing is trained. Its last checkpoint is"
            f" {self.checkpoint}. Raise --num-epochs to go on, or add --guard-auto-resume 0 to"
            " start anew."
        )


@dataclass(frozen=True)
class ExpDirUsed(Event):
    kind, level = "used_exp_dir", logging.INFO
    moved: Sequence[str]
    folder: str

    def __str__(self) -> str:
        return (
            f"The exp dir already holds an earlier run's checkpoints from beyond step {self.step},"
            f" where this one starts. They have been moved to {self.folder}:"
            f" {', '.join(self.moved)}."
        )


@dataclass(frozen=True)
class SnapshotFailed(Event):
    kind = "snapshot_failed"
    error: str

    def __str__(self) -> str:
        return f"{self.error}. It is kept in memory; free some disk space."


@dataclass(frozen=True)
class RateOverridden(Event):
    kind, keys = "resume", "base_lr"
    base_lr: float
    saved_lr: float

    def __str__(self) -> str:
        return (
            f"base_lr {self.base_lr:g} is in force, in place of the checkpoint's {self.saved_lr:g}."
        )


@dataclass(frozen=True)
class RateKept(Event):
    kind, level = "rate", logging.INFO
    base_lr: float
    asked_lr: float
    by_the_guard: bool

    def __str__(self) -> str:
        if not self.by_the_guard:
            return (
                f"the checkpoint's base_lr {self.base_lr:g} stays in force, not {self.asked_lr:g}."
            )
        return (
            f"base_lr {self.base_lr:g} stays in force, backed off from {self.asked_lr:g}. A lower"
            " one would win."
        )


@dataclass(frozen=True)
class PartsMissing(Event):
    kind = "resume"
    parts: Sequence[str]

    def __str__(self) -> str:
        return (
            f"THE CHECKPOINT HAS NO {' AND NO '.join(self.parts).upper()} STATE. Training goes on "
            "with a fresh one, so the rate or the size of the updates will jump and the loss may "
            "rise. Resume from a full checkpoint if there is one."
        )


@dataclass(frozen=True)
class OptimizerNotRestored(Event):
    kind = "resume"
    is_mended: bool

    def __str__(self) -> str:
        if self.is_mended:
            return (
                "THE OPTIMIZER'S STATE WAS NOT RESTORED by the script, so the guard has loaded it."
                " To start with a fresh optimizer, pass guard.resume the checkpoint without it."
            )
        return (
            "THE OPTIMIZER'S STATE WAS NOT RESTORED, so the loss may rise. Call "
            "optimizer.load_state_dict(checkpoint['optimizer']) before training."
        )


@dataclass(frozen=True)
class RateJumped(Event):
    kind = "resume"
    before: float
    now: float

    def __str__(self) -> str:
        return (
            f"THE LEARNING RATE JUMPED ON LOAD, from {self.before:.3g} to {self.now:.3g}. Restore "
            "the scheduler's state and batch_idx_train, unless this is what you meant."
        )


def _below(text: str) -> str:
    return text and f"\n  {text}"


def first_seen(module: str | None) -> str:
    return f" (first non-finite: {module})" if module else ""


def name_cuts(cut_ids: Sequence[str | None], most: int = 5) -> str:
    """The cuts' names, for a log line.

    >>> name_cuts(["a", "b", "c"], most=2)
    '3 cuts (a, b, ...)'
    """
    names = [printable(str(cut_id)) for cut_id in cut_ids if cut_id is not None]
    shown = ", ".join(names[:most] + ["..."] * (len(names) > most))
    count = f"{len(cut_ids)} cut{'s' * (len(cut_ids) != 1)}"
    return f"{count} ({shown or 'unnamed: make the dataset with return_cuts=True'})"


def one_line(text: str, limit: int = 300) -> str:
    """Text from an exception, made to fit on one line."""
    text = printable(" ".join(text.split()))
    return text if len(text) <= limit else text[: limit - 3] + "..."


def printable(text: str) -> str:
    """With line breaks and control characters escaped, so that it cannot forge a line of the log.

    >>> print(printable("a\\nb"))
    a\\nb
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
