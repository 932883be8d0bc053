"""Validation that leaves out bad cuts by name, in place of averaging over their NaN."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from typing import Any

import torch

from .culprits import Findings, Inquiry, screen
from .passes import LossFn, Pass
from .quarantine import Blame, one_line
from .report import name_cuts
from .rows import Rows
from .run import Run
from .step import add_info


class Validator:
    """Works on one rank alone. Dev cuts are tried again each time, and never quarantined."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._named: set[str | None] = set()
        self.unreported: list[dict[str, Any]] = []
        """Incidents of a rank without the file, until the next step takes them to rank 0."""

    @torch.no_grad()
    def _batch(self, batch: Any, loss_fn: LossFn) -> tuple[Pass, int]:
        """A clean pass over as much of the batch as works, and the count of cuts left out."""
        passes, rows = self._run.passes, Rows(batch)
        passes.rewind.mark()
        usable, bad_input = screen(rows, range(len(rows)))
        self._name(bad_input)
        result = passes.run(rows, usable, loss_fn, backward=False, amp=False)
        loss, norm, buffers, _ = passes.measure(result, backward=False).tolist()
        flaw = passes.flaw(result.error is not None, loss, norm, buffers)
        if flaw:
            findings = Findings()
            result = Inquiry(passes, rows, loss_fn, None, training=False).conduct(
                result, flaw, findings
            )
            self._name(findings.certain + findings.suspects)
        return result, len(rows) - len(result.rows)

    def total(self, batches: Iterable[tuple[Any, list[Blame]]], loss_fn: LossFn) -> Any:
        """The summed info, or the summed loss without one; None if most cuts failed."""
        total, error, used, lost = None, None, 0, 0
        for batch, unreadable in batches:
            self._name(unreadable)
            result, left_out = self._batch(batch, loss_fn)
            used, lost = used + len(result.rows), lost + left_out + len(unreadable)
            error = error or result.error
            if result.loss is not None:
                total = add_info(total, float(result.loss) if result.info is None else result.info)
        if error is not None and not used:
            raise error
        if lost:
            self._report(f"{lost} of {used + lost} dev cuts were left out.", [])
        return total if used >= lost else None

    def _name(self, blames: list[Blame]) -> None:
        new = [b for b in blames if b.cut_id is None or b.cut_id not in self._named]
        if new:
            cut_ids = [b.cut_id for b in new]
            self._named.update(cut_ids)
            why = one_line(f"{new[0].reason}. {new[0].detail}")
            self._report(f"Left out of validation: {name_cuts(cut_ids)}: {why}", cut_ids)

    def _report(self, message: str, cut_ids: list[str | None]) -> None:
        if not cut_ids:
            logging.warning(f"Stability guard: {message}")
            return
        details = {"cuts": [c for c in cut_ids if c is not None], "rank": self._run.ranks.rank}
        self._run.record("bad_validation_cut", message, **details)
        if self._run.ranks.rank != 0:
            self.unreported.append({"message": message, **details})
