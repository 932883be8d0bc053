"""``stability/failures``: what the run looked like at each of its latest failures."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import pickle
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ...checkpoint.io import write
from ...distributed import RankGroup
from ...events import FAILURE_KINDS, FAILURE_VERSION, FailureKind
from ...files import atomic_write
from ..compute.forward import Forward
from ..data.batch import CutBatch
from ..rules.evidence import Gradient
from ..state import State
from .activations import ActivationHistory, Growth

REPLAY = "replay.pt"

_KEPT = 3
"""Records. Each holds the model's weights."""
_CHARTED = 12
"""Modules of each sort in a record: the most grown, the largest, and those with most gradient."""
_NAMED = 3
_NOT_SAMPLING = contextlib.nullcontext()


class Diagnosis(NamedTuple):
    """What a failure's record says of it."""

    event: str
    kind: FailureKind
    cause: str
    first_non_finite: str | None = None
    since_step: int = 0
    """Activations that grew before this step were only learning."""


class _Step(NamedTuple):
    number: int = 0
    batch: CutBatch = CutBatch(None)
    generators: Any = None
    rank: int = 0
    """The first rank on which the model failed."""
    module: str | None = None


class FailureRecords:
    def __init__(self, ranks: RankGroup, forward: Forward, folder: Path) -> None:
        self._ranks, self._model = ranks, forward.model
        self._history = ActivationHistory(forward.model, forward.device)
        self._folder = folder / "failures"
        self._last = _Step()

    def sampling(self, step: int, state: State) -> contextlib.AbstractContextManager[None]:
        """Around the passes of each step. Now and then, rank 0 records their activations."""
        is_due = self._ranks.rank == 0 and self._history.is_due(state)
        return self._history.sampling(step) if is_due else _NOT_SAMPLING

    def note_step(self, step: int, batch: CutBatch, generators: Any, found: Gradient) -> None:
        self._last = _Step(step, batch, generators)
        for rank, report in enumerate(found.reports):
            if report.failing_cuts or report.module or report.finite_in_fp32:
                self._last = _Step(step, batch, generators, rank, report.module)
                break

    def keep(self, diagnosis: Diagnosis) -> str:
        """Before the remedy. All ranks must call. Returns what the record shows, in words."""
        last, ranks = self._last, self._ranks

        def step() -> tuple[list[str], bytes, Any]:
            return last.batch.all_names(), _pickled(last.batch.batch), last.generators

        sent = ranks.on_rank(last.rank, step) if last.rank else None
        return ranks.on_rank_zero(lambda: self._write(diagnosis, *(sent or step())))

    def _write(self, diagnosis: Diagnosis, cuts: list[str], batch: bytes, generators: Any) -> str:
        step, grown = self._last.number, self._history.grown(diagnosis.since_step)
        if diagnosis.kind is FailureKind.RANGE:  # what counts is how near to the limit they came
            grown.sort(key=lambda growth: -growth.now)
        where = diagnosis.first_non_finite or self._last.module
        words = _explanation(diagnosis, grown, where)
        record = {
            "version": FAILURE_VERSION,
            "step": step,
            "event": diagnosis.event,
            "kind": diagnosis.kind.value,
            "message": f"{diagnosis.cause}. {words}".strip(),
            "first_non_finite": where,
            "rank": self._last.rank,
            "cuts": cuts,
            "grew": [
                dict(zip(("module", "since_step", "from", "to"), g)) for g in grown[:_CHARTED]
            ],
            "history": self._chart(grown),
        }
        replay = {"version": FAILURE_VERSION, "step": step, "cuts": cuts, "batch": batch}
        folder = self._folder / f"step-{step}"
        try:
            older = sorted(self._folder.glob("step-*"), key=lambda path: path.stat().st_mtime)
            for old in older[: 1 - _KEPT]:
                shutil.rmtree(old)
            with atomic_write(folder / "record.json", sync=False) as file:
                file.write(json.dumps(record).encode())
            weights = self._model.state_dict()
            write(
                {**replay, "generators": generators, "model": weights}, folder / REPLAY, sync=False
            )
        except OSError as error:
            logging.error(f"Could not write the record of the failure in {folder}: {error}")
            return words
        return words and f"{words} To study it: --guard-replay {shlex.quote(str(folder))}"

    def _chart(self, grown: Sequence[Growth]) -> dict[str, Any]:
        samples = self._history.samples
        chart: dict[str, Any] = {"steps": [sample.step for sample in samples]}
        for key, first in (("activations", grown[:_CHARTED]), ("gradient_shares", ())):
            tables = [getattr(sample, key) for sample in samples]
            latest = {name: value for table in tables for name, value in table.items()}
            largest = sorted(latest, key=latest.__getitem__, reverse=True)[:_CHARTED]
            modules = [*(growth.module for growth in first), *largest]
            chart[key] = {name: [_number(table.get(name)) for table in tables] for name in modules}
        return chart


def _explanation(diagnosis: Diagnosis, grown: Sequence[Growth], where: str | None) -> str:
    if diagnosis.kind is FailureKind.OTHER:
        return ""
    named = ", ".join(
        f"{g.module or 'the model'} ({g.before:.3g} -> {g.now:.3g} since step {g.since_step})"
        for g in grown[:_NAMED]
    )
    growth = (
        f"Activations grew most in {named}." if grown else "No sampled activation had grown lately."
    )
    origin = f" The first non-finite value arose in {where}." if where else ""
    return f"{FAILURE_KINDS[diagnosis.kind]} {growth}{origin}"


def _number(value: float | None) -> float | str | None:
    return value if value is None else "inf" if math.isinf(value) else float(f"{value:.4g}")


def _pickled(batch: Any) -> bytes:
    """Empty for a batch that cannot be."""
    with contextlib.suppress(Exception):
        return pickle.dumps(batch)
    return b""
