"""Find, on one rank, the cuts that spoil a batch."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from ...events import CutFault
from ...grad_scale import WARN_BELOW
from ..data.batch import CutBatch, Sample, describe
from ..rules.blame import FEW_CUTS
from ..rules.evidence import BadCut, RankReport
from ..rules.overflow import Precision
from .forward import Forward, LossFn, Pass, is_out_of_memory
from .gradient_check import agrees, gradient_error
from .precision import enclosing
from .tensors import first_non_finite, shrunk, watching_outputs

SEARCH_PASSES = 80
"""Passes in the search of one batch: enough for four bad cuts among 600."""
SEARCH_SECONDS = 120.0
"""Seconds for that search. The other ranks wait meanwhile, and NCCL gives up after 600."""
_SHRUNK_TRIES = 3
"""Failing cuts to try under smaller weights: an innocent one is almost always among them."""


def find_bad_cuts(
    forward: Forward,
    batch: CutBatch,
    loss_fn: LossFn,
    first: Pass,
    fault: CutFault,
    report: RankReport,
    last_good_batch: Sample | None = None,
    training: bool = True,
) -> Pass:
    """Fill in ``report``. Returns a clean pass over the remaining rows, perhaps none."""
    return _Search(forward, batch, loss_fn, last_good_batch, training).run(first, fault, report)


def works_again(
    forward: Forward, batch: CutBatch, row: int, company: Sequence[int], loss_fn: LossFn
) -> bool:
    """Try a row that is on probation, and leave no trace of it."""
    sizes = list(forward.newly_too_big)
    result = forward.run(batch, sorted([row, *company]), loss_fn, backward=True)
    loss, norm, buffers = forward.measure(result).tolist()[:3]
    forward.undo()
    forward.newly_too_big = sizes
    return result.error is None and math.isfinite(loss + norm + buffers)


class _Search:
    """Retries parts of one failed batch. Each try starts from the same buffers and RNG state."""

    def __init__(
        self,
        forward: Forward,
        batch: CutBatch,
        loss_fn: LossFn,
        last_good_batch: Sample | None,
        training: bool,
    ) -> None:
        self._forward = forward
        self._batch = batch
        self._loss_fn = loss_fn
        self._last_good_batch = last_good_batch
        self._training = training
        self._fp32 = False
        self._details: dict[int, tuple[CutFault, str]] = {}
        self._passes = 0
        self._deadline = time.monotonic() + SEARCH_SECONDS

    def run(self, first: Pass, fault: CutFault, report: RankReport) -> Pass:
        forward, rows = self._forward, list(first.rows)
        forward.undo(self._training)
        report.module = first_non_finite(
            [*forward.model.named_parameters(), *forward.buffers.watched()]
        )
        if report.module:
            report.weights_non_finite = True
            return Pass([])

        first, again = self._try(rows)
        if again is None:
            report.passing_fault = fault
            return first
        fault = again

        if self._training and forward.uses_half and fault is not CutFault.ERROR:
            self._fp32 = True
            in_fp32 = self._try(rows)[1]
            if in_fp32 is None:
                return self._out_of_range(rows, fault, report)
            self._fp32 = in_fp32 is not CutFault.ERROR  # else this loss_fn cannot run in fp32
        searched_in_fp32 = self._fp32

        failing, clean = self._bisect(rows, fault, first)
        unfinished = len(failing) + len(clean) < len(rows)
        if clean:  # a cut can fail alone and be fine in company: an empty transcript, say
            failing = [row for row in failing if self._try(sorted([row, clean[0]]))[1]]
        report.model_works_on_other_cuts = bool(clean)
        if len(failing) > len(clean) and self._last_good_batch:
            # A spoilt model can still work on a few cuts, but hardly on all that it used to.
            report.model_works_on_other_cuts = self._works_on(self._last_good_batch)
        report.passes_with_smaller_weights = (
            report.model_works_on_other_cuts and self._weights_are_at_fault(failing, clean[:1])
        )
        self._fp32 = False
        too_large = len(rows) <= FEW_CUTS and is_out_of_memory(first.error)
        one_cut = len(rows) == 1 and bool(self._batch.names(rows[0]))
        cuts_raise = report.model_works_on_other_cuts and (too_large or one_cut)
        if len(failing) == len(rows) and first.error is not None and not cuts_raise:
            report.raised_on = [name for row in rows for name in self._batch.names(row)]
            report.raised, report.error = len(rows), describe(first.error)
            report.out_of_memory = is_out_of_memory(first.error)
            forward.undo(self._training)
            return Pass([], error=first.error)
        fallback = (fault, describe(first.error))
        for row in failing:
            report.failing_cuts += self._blame(row, *self._details.get(row, fallback))
        if report.passes_with_smaller_weights or 2 * len(failing) > len(rows):
            report.module = self._locate(failing)[1]
        if unfinished:
            report.unsearched, report.passes = len(rows) - len(failing), self._passes
            forward.undo(self._training)
            return Pass([])
        return self._finish([r for r in rows if r not in failing], report, searched_in_fp32)

    def _blame(self, row: int, fault: CutFault, detail: str) -> list[BadCut]:
        """In a concatenation, the cuts that also fail alone."""
        parts = self._batch.parts(row) if len(self._batch.names(row)) > 1 else ()
        guilty = [part for part in parts if self._has_budget() and self._try([0], part)[1]]
        named = [part.blame(0, fault, detail) for part in guilty]
        return named or [self._batch.blame(row, fault, detail)]

    def _has_budget(self, reserved: int = 0) -> bool:
        return self._passes + reserved < SEARCH_PASSES and time.monotonic() < self._deadline

    def _finish(self, rows: list[int], report: RankReport, finite_in_fp32: bool) -> Pass:
        """The pass that counts. If it fails too, no single cut is to blame."""
        result, fault = self._try(rows)
        if fault is None:
            return result
        if result.error is not None:
            report.raised, report.error = len(rows), describe(result.error)
        elif finite_in_fp32:
            return self._out_of_range(rows, fault, report)
        else:
            report.module = self._locate(rows)[1]
            report.model_works_on_other_cuts = False
            report.failing_cuts += [self._batch.blame(row, fault) for row in rows]
        self._forward.undo(self._training)
        return Pass([], error=result.error)

    def _out_of_range(self, rows: list[int], fault: CutFault, report: RankReport) -> Pass:
        """These rows are finite in fp32 alone. Find out how much of it they need, and use it."""
        forward, self._fp32 = self._forward, False
        now, changes = forward.precision, forward.may_change_precision
        if fault is CutFault.NON_FINITE_GRADIENT and forward.optimizer.scaling:
            scale = float(forward.measure(Pass([]), backward=False)[3])
            if not changes or scale * forward.optimizer.scale_back_off >= WARN_BELOW:
                return self._try(rows)[0]  # still the scaler's business
        report.finite_in_fp32 = True
        name, report.module = self._locate(rows)
        if changes:
            if forward.could_use_bf16():
                report.bf16_would_do = self._would_do(rows, replace(now, bf16=True))
            for block in () if report.bf16_would_do else enclosing(name):
                with_block = replace(now, fp32_blocks=(*now.fp32_blocks, block))
                if not block or self._would_do(rows, with_block):
                    report.block = block
                    break
            self._fp32 = True
            result, still = self._try(rows)
            if still is None:
                return result
        forward.undo()
        return Pass([])

    def _would_do(self, rows: list[int], precision: Precision) -> bool:
        """Whether these rows are finite in that precision, and have the gradient of fp32."""
        forward, in_force = self._forward, self._forward.precision
        forward.precision = precision
        fault = self._try(rows)[1]
        forward.precision = in_force
        return not fault and agrees(
            gradient_error(forward, self._batch, rows, self._loss_fn, precision)
        )

    def _bisect(self, rows: list[int], fault: CutFault, first: Pass) -> tuple[list[int], list[int]]:
        """The rows that fail alone, and those seen to work. It goes depth first, so as to have
        found some if the budget ends. If no row has worked by then, all count as failing."""
        failing: list[int] = []
        clean: list[int] = []
        groups = [(rows, fault, first.error)]
        while groups:
            group, fault, error = groups.pop()
            if len(group) == 1:
                failing += group
                reason = CutFault.TOO_LARGE if is_out_of_memory(error) else fault
                self._details[group[0]] = (reason, describe(error))
                continue
            if not self._has_budget(reserved=len(failing) if clean else 0):
                return (sorted(failing), clean) if clean else (rows, [])
            for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                result, found = self._try(half)
                if found:
                    groups.append((half, found, result.error))
                else:
                    clean += half
            control = self._last_good_batch
            if group is rows and not clean and control and not self._works_on(control.at_most(2)):
                return rows, []  # it is the model: do not try every cut
        return sorted(failing), clean

    def _try(
        self, rows: Sequence[int], batch: CutBatch | None = None
    ) -> tuple[Pass, CutFault | None]:
        forward = self._forward
        forward.undo(self._training)
        self._passes += 1
        batch = self._batch if batch is None else batch
        modes = {"backward": self._training, "autocast": self._training, "fp32": self._fp32}
        result = forward.run(batch, rows, self._loss_fn, **modes)  # icefall validates in fp32
        return result, forward.fault_of(result, self._training)

    def _weights_are_at_fault(self, failing: list[int], company: list[int]) -> bool:
        """A model on the verge of diverging overflows on its longest cuts first. A bad cut is
        bad under any weights, and an innocent one recovers when they shrink."""
        reasons = {row: self._details.get(row, (CutFault.NON_FINITE_LOSS,))[0] for row in failing}
        others = (CutFault.ERROR, CutFault.TOO_LARGE)
        overflowing = [row for row in failing if reasons[row] not in others][:_SHRUNK_TRIES]
        if not overflowing:
            return False
        self._forward.undo(self._training)
        with shrunk(self._forward.model):
            return any(not self._try(sorted([row, *company]))[1] for row in overflowing)

    def _works_on(self, sample: Sample) -> bool:
        return not self._try(sample.rows, sample.batch)[1]

    def _locate(self, rows: Sequence[int]) -> tuple[str, str | None]:
        """The module in which the first non-finite value arises: its name, and words for it."""
        model = self._forward.model
        with watching_outputs(model) as found:
            self._try(rows)
        if not found:
            return "", self._forward.first_bad_gradient()
        kind = type(model.get_submodule(found[0])).__name__
        return found[0], f"{found[0] or 'the model'} ({kind})"
