"""What the guard tells its listeners: typed events, their wording and their JSON."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar

INCIDENTS_VERSION = 1

Shape = Mapping[str, int]
"""A batch's ``size``, the ``frames`` of its longest cut, and those of its ``shortest``."""


class CutFault(str, Enum):
    """What is wrong with a cut, or with a pass over several."""

    UNREADABLE = "unreadable"
    NON_FINITE_INPUT = "non_finite_input"
    EXTREME_INPUT = "extreme_input"
    TOO_LARGE = "too_large"
    NON_FINITE_LOSS = "non_finite_loss"
    NON_FINITE_GRADIENT = "non_finite_gradient"
    NON_FINITE_BUFFER = "non_finite_buffer"
    ERROR = "error"


class Cause(str, Enum):
    """Why a run was rolled back or stopped."""

    WEIGHTS = "weights"
    SCALE = "scale"
    NON_FINITE = "non_finite"
    PRECISION = "precision"
    LOSS = "loss"
    CUTS = "cuts"
    IDLE = "idle"


CAUSES = {
    Cause.WEIGHTS: "The weights are not finite",
    Cause.SCALE: "grad_scale is too small (under 1e-05): gradients keep overflowing",
    Cause.NON_FINITE: "The loss or its gradient keeps being non-finite",
    Cause.PRECISION: "Activations overflow in half precision, and are finite in fp32",
    Cause.LOSS: "The loss stays far above its best, and above where it started",
    Cause.CUTS: "Too many cuts are bad",
    Cause.IDLE: "No cut was left to train on, step after step",
}


@dataclass(frozen=True)
class Event:
    """Something that the guard saw or did. ``str(event)`` says it in words."""

    kind: ClassVar[str]
    keys: ClassVar[str] = ""
    """The attributes that are stored. These names are part of the format."""
    level: ClassVar[int] = logging.WARNING
    """A warning is an incident. The others go to the log alone."""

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
    notes: Mapping[str, str]
    """The new lines of the quarantine file."""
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
class LossRaised(Event):
    kind, keys = "skip", "rank batch"
    error: str
    rank: int
    batch: Shape

    def __str__(self) -> str:
        return f"The loss raised on every cut of rank {self.rank}: {one_line(self.error)}"


@dataclass(frozen=True)
class FiniteInFp32(Event):
    kind, keys = "precision", "module rank batch"
    module: str | None
    rank: int
    batch: Shape

    def __str__(self) -> str:
        return f"Not finite in half precision but finite in fp32{first_seen(self.module)}; skipped."


@dataclass(frozen=True)
class BatchSplit(Event):
    kind, keys = "out_of_memory", "rank batch"
    cuts: int
    frames: int
    rank: int
    batch: Shape

    def __str__(self) -> str:
        return (
            f"{self.cuts} cuts of up to {self.frames} frames did not fit on rank {self.rank}. The "
            "batch was split, and so will like ones be; a lower max_duration avoids it."
        )


@dataclass(frozen=True)
class SpikeSkipped(Event):
    kind, keys = "spike", "batch"
    norm: float
    limit: float
    batch: Shape

    def __str__(self) -> str:
        return (
            f"Gradient norm {self.norm:.3g}, over the limit of {self.limit:.3g} for batches like "
            "this one; skipped."
        )


@dataclass(frozen=True)
class Drifting(Event):
    kind, keys = "drift", "snapshot"
    updates: int
    best: float
    now: float
    task_changed: bool
    snapshot: str

    def __str__(self) -> str:
        advice = "look at the data and the loss" if self.task_changed else "consider a lower rate"
        return (
            f"The loss has been rising for {self.updates} updates, from {self.best:.4g} to "
            f"{self.now:.4g} an input frame. Training goes on; {advice}. The last good snapshot "
            f"is {self.snapshot}"
        )


@dataclass(frozen=True)
class EpochEndsBadly(Event):
    kind = "drift"

    def __str__(self) -> str:
        return (
            "The epoch ends with a loss above where the run started, too soon to tell if it "
            "will last. If this was the last epoch, use an earlier checkpoint."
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

    def __str__(self) -> str:
        moved = f" Set aside: {', '.join(self.set_aside)}." if self.set_aside else ""
        return (
            f"{CAUSES[self.cause]}{first_seen(self.module)}. Back to step {self.to_step}, base_lr "
            f"{self.base_lr_before:g} -> {self.base_lr:g}, with a warm-up of {self.warm_up} "
            f"updates.{moved}"
        )


@dataclass(frozen=True)
class Aborted(Event):
    kind, keys = "abort", "cause module last_good_checkpoint advice next_base_lr"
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
class SnapshotFailed(Event):
    kind = "snapshot_failed"
    error: str
    in_memory: bool

    def __str__(self) -> str:
        outcome = "It is kept in memory" if self.in_memory else "The older ones stay"
        return f"{self.error}. {outcome}; free some disk space."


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
    rollbacks: int

    def __str__(self) -> str:
        if not self.rollbacks:
            return (
                f"the checkpoint's base_lr {self.base_lr:g} stays in force, not {self.asked_lr:g}."
            )
        return (
            f"base_lr {self.base_lr:g} stays in force, backed off from {self.asked_lr:g} in "
            f"{self.rollbacks} rollback(s). A lower one would win."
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

    def __str__(self) -> str:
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


def first_seen(module: str | None) -> str:
    return f" (first non-finite: {module})" if module else ""


def name_cuts(cut_ids: Sequence[str | None], most: int = 5) -> str:
    """The cuts' names, for a log line.

    >>> name_cuts(["a", "b", "c"], most=2)
    '3 cuts (a, b, ...)'
    """
    names = [cut_id for cut_id in cut_ids if cut_id is not None]
    shown = ", ".join(names[:most] + ["..."] * (len(names) > most))
    count = f"{len(cut_ids)} cut{'s' * (len(cut_ids) != 1)}"
    return f"{count} ({shown or 'unnamed: make the dataset with return_cuts=True'})"


def one_line(text: str, limit: int = 300) -> str:
    """Text from an exception, made to fit on one line."""
    text = " ".join(text.split())
    return text if len(text) <= limit else text[: limit - 3] + "..."
