"""Which checkpoints are sound, and which one to go on from."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ..terminal import count
from .crashes import CHECK_DATA
from .findings import FAILED, WARNING, Finding
from .timeline import Timeline, checkpoint_epoch, checkpoint_step, file_name
from .weights import Unreadable, Weights

_RESUMABLE = re.compile(r"(epoch|checkpoint)-(\d+)\.pt")
_BUDGET_BYTES = 2 << 30  # of files read beyond those that the answer needs


@dataclass
class Checkpoint:
    path: str
    step: int
    state: str = "unchecked"
    """Or ``finite``, ``non_finite`` or ``unreadable``."""
    detail: str = ""
    current: bool = True
    """False for ``best-*.pt``, and for what a restart from an earlier point left behind."""
    weights: Weights | None = None
    params: Sequence[str] = ()
    """The names of its entries, among which icefall puts all of the script's parameters."""

    def inspect(self) -> str:
        """Read the weights, once, if the file is at hand. Returns the state."""
        if self.weights is not None:
            try:
                self.detail = self.weights.first_non_finite() or ""
                self.state = "non_finite" if self.detail else "finite"
            except Unreadable as error:
                self.state, self.detail = "unreadable", str(error)
            self.weights = None
        return self.state


def open_checkpoints(folder: Path) -> Iterator[Checkpoint]:
    """Each with the step that it gives for itself, or 0. The weights are read later."""
    for path in sorted(folder.glob("*.pt")):
        if (_RESUMABLE.fullmatch(path.name) or path.name.startswith("best-")) and path.is_file():
            try:
                weights = Weights(path)
            except Unreadable as error:
                yield Checkpoint(str(path), 0, "unreadable", str(error))
            else:
                step = weights.step or 0
                yield Checkpoint(str(path), step, weights=weights, params=weights.params)


def list_checkpoints(timeline: Timeline, files: list[Checkpoint]) -> list[Checkpoint]:
    """Newest first, at the timeline's steps. Without files, those that the log says were saved."""
    logged = {file_name(save.value): save for save in timeline.saves}
    if not files:
        return [Checkpoint(save.value, save.step) for save in logged.values()][::-1]
    found = []
    for file in files:
        name = file_name(file.path)
        numbered = _RESUMABLE.fullmatch(name)
        if name in logged:
            step = logged[name].step
        elif numbered:
            step = checkpoint_step(name) or file.step or timeline.end_of(int(numbered[2]))
        else:
            step = 0
        current = bool(numbered) and name not in timeline.discarded_saves
        found.append(replace(file, step=step, current=current))
    return sorted(found, key=lambda c: (c.step, checkpoint_epoch(c.path) or c.step), reverse=True)


def last_good(
    checkpoints: list[Checkpoint], until: float, finite_until: float
) -> Checkpoint | None:
    """The newest saved by step ``until``, or by ``finite_until`` if it is seen to be finite."""
    for checkpoint in checkpoints:
        if checkpoint.current and checkpoint.step <= max(until, finite_until):
            state = checkpoint.inspect()
            if state == "finite" or (state == "unchecked" and checkpoint.step <= until):
                return checkpoint
    return None


def find_bad_checkpoints(checkpoints: list[Checkpoint]) -> Iterator[Finding]:
    """Read the newest, then as many more as the budget allows."""
    newest = next((c for c in checkpoints if c.current and c.inspect() != "unreadable"), None)
    spent = 0
    for checkpoint in checkpoints:
        if checkpoint.weights is not None and spent < _BUDGET_BYTES:
            spent += checkpoint.weights.path.stat().st_size
            checkpoint.inspect()

    bad = [c for c in checkpoints if c.state == "non_finite"]
    if bad:
        dead = newest is not None and newest.state == "non_finite"
        yield Finding(
            "non_finite_checkpoint",
            FAILED if dead else WARNING,
            f"NaN or infinite weights in {_names(bad)}, such as {bad[0].detail}.",
            "Do not resume from, average or decode these." + (f" {CHECK_DATA}." if dead else ""),
        )
    damaged = [c for c in checkpoints if c.state == "unreadable"]
    if damaged:
        message = f"Could not read {_names(damaged)} ({damaged[0].detail[:100]})."
        advice = "Unless it is being written now, it was cut short by a kill or a full disk."
        yield Finding("unreadable_checkpoint", WARNING, message, advice)


def _names(checkpoints: list[Checkpoint]) -> str:
    names = ", ".join(file_name(c.path) for c in checkpoints[:4])
    return names + (f" and {count(len(checkpoints) - 4, 'other')}" if len(checkpoints) > 4 else "")
