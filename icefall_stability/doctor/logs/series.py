"""What is kept of a log: its numbers by step, each with the line that gave it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d")


class LogLine(NamedTuple):
    """A line to quote."""

    file: str
    number: int
    text: str

    @property
    def time(self) -> str | None:
        """The logger's timestamp, which follows any that a launcher added."""
        times = _TIME.findall(self.text.partition(".py:")[0])
        return times[-1] if times else None


class BatchLine(NamedTuple):
    """One ``Epoch E, batch B`` line. None stands for a number that it does not give."""

    step: int
    """Batches since the run began. An estimate: logs count batches within the epoch."""
    epoch: int
    batch: int
    loss: float | None
    tot_loss: float | None
    terms: Mapping[str, float]
    """The parts of ``tot_loss``. A recipe may change their weights as it warms up."""
    lr: float | None
    scale: float | None
    line: LogLine

    @property
    def place(self) -> str:
        return f"epoch {self.epoch}, batch {self.batch}"

    def step_of(self, epoch: int, batch: int, interval: int) -> int:
        """The step of the next line. An epoch is taken to end midway between two lines,
        unless this one is out of turn and so is the epoch's last."""
        if epoch == self.epoch:
            return self.step + batch - self.batch
        return self.step + (1 if self.batch % interval else (interval + 1) // 2) + batch


class Reading(NamedTuple):
    """Any other line that matters: its value is a number, a file name or an incident."""

    step: int
    value: Any
    line: LogLine
    terms: Mapping[str, float] = {}
    """The parts of a validation loss."""
    name: str = ""
    """The dev set, where a script has several; or the module that ``--inf-check`` names."""


def finite(readings: Iterable[Reading]) -> list[Reading]:
    """icefall logs some NaN losses as 0, so those are left out too."""
    return [reading for reading in readings if 0 < reading.value < math.inf]


@dataclass
class Series:
    """Lines by kind, each in the order of their steps."""

    points: list[BatchLine] = field(default_factory=list)
    validations: list[Reading] = field(default_factory=list)
    norms: list[Reading] = field(default_factory=list)
    small_scales: list[Reading] = field(default_factory=list)
    saves: list[Reading] = field(default_factory=list)
    incidents: list[Reading] = field(default_factory=list)
    inf_checks: list[Reading] = field(default_factory=list)
    """After each batch line, the first non-finite ``"output"`` and the first ``"gradient"``."""

    def dev_sets(self) -> dict[str, list[Reading]]:
        """The validation losses of each dev set, by its name."""
        sets: dict[str, list[Reading]] = {}
        for reading in self.validations:
            sets.setdefault(reading.name, []).append(reading)
        return sets

    def of_kind(self, *kinds: str) -> list[Reading]:
        """The guard's incidents of these kinds."""
        return [incident for incident in self.incidents if incident.value["kind"] in kinds]

    def lists(self) -> list[list[Any]]:
        return [
            self.points,
            self.validations,
            self.norms,
            self.small_scales,
            self.saves,
            self.incidents,
            self.inf_checks,
        ]


@dataclass
class RankLog(Series):
    """What one rank logged from one start of the script."""

    rank: int | None = None
    first_line: LogLine | None = None
    params: dict[str, Any] = field(default_factory=dict)
    token_files: dict[str, str] = field(default_factory=dict)
    loaded: str | None = None
    """The checkpoint that it began from."""
    first_step: int = 0
    """That checkpoint's step, if the log gives it."""
    pretrained: bool = False
    """Whether it loaded weights from anywhere, or is a fine-tuning script."""
    without_k2: LogLine | None = None
    """The warning that k2 could not be imported."""
    errors: dict[str, LogLine] = field(default_factory=dict)
    """By kind, the first sign of a crash that no training followed."""
    survived: dict[str, LogLine] = field(default_factory=dict)
    nan_activations: LogLine | None = None
    """Zipformer's sign of them, if no batch line followed."""
    dropped_losses: LogLine | None = None
    """The warning of the older transducer recipes, which leave non-finite losses out."""
    announced: bool = False
    """Whether "Training started" was seen; a few lines may come before it."""
    finished: bool = False
    verdict: LogLine | None = None
    """The guard's word that the final weights are sound, if no training followed."""
    preempted: LogLine | None = None
    """The guard's word that it was told to stop and did, if no training followed."""
    interval: int = 50
    """Batches between two lines."""
    global_batch: float | None = None
    """The script's own count of steps at the last line, where it logs one."""

    @property
    def step(self) -> int:
        return self.points[-1].step if self.points else 0
