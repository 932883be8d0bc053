"""The first half of a step: each rank gets a clean gradient or none, and all learn the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...distributed import RankGroup
from ...err import StabilityError
from ...events import Event
from ..data.batch import CutBatch, Sample
from ..rules.evidence import Gradient, RankReport
from .bisect import find_bad_cuts
from .forward import Forward, LossFn, Pass
from .gradient_check import recheck_bf16


class RankLeaves(BaseException):
    """A rank that got a signal has come to the agreement in place of its next step."""


class _Row(NamedTuple):
    """One rank's numbers. The first four are from ``Forward.measure``."""

    loss: float
    norm: float
    buffers: float
    scale: float
    raised: float
    cuts: float
    frames: float
    size: float
    longest: float
    shortest: float
    has_news: float
    snapshot_gone: float
    dev_rose: float
    out_of_data: float
    leaves: float


class Agreement:
    """All ranks must call each method together, except :meth:`pass_on`."""

    def __init__(self, ranks: RankGroup, forward: Forward) -> None:
        self._ranks = ranks
        self._forward = forward
        self._reducer = forward.optimizer.reducer
        self.report = RankReport()
        """What this rank has found since the last step, for the others to hear in the next."""
        self.snapshot_gone = False
        self.dev_rose = False
        """This and the one before are set on rank 0, and reach the others in the next step."""

    def pass_on(self, event: Event) -> None:
        """Have the next step take this rank's own event to rank 0, which keeps the files."""
        if self._ranks.rank != 0:
            self.report.events.append(event)

    def gradient(
        self, batch: CutBatch, rows: Sequence[int], loss_fn: LossFn, last_good: Sample | None
    ) -> tuple[Pass, Gradient]:
        """Leave this rank's gradient in ``.grad``. Returns its pass, and what all ranks found.

        Args:
          last_good: A batch that has worked, to tell a bad cut from a bad model.
        """
        forward, report = self._forward, self.report
        self.report = RankReport()
        if forward.precision.bf16 and forward.platform not in forward.precision.checked_on:
            recheck_bf16(forward, batch, rows, loss_fn, report)
        own = forward.run(batch, rows, loss_fn, backward=True, first_try=True)
        self._reducer.send_rest()
        report.too_big = forward.newly_too_big
        table, used = self._exchange(own, batch, has_news=report.has_news())

        faults, any_news = [], False
        for row in table:
            faults.append(
                forward.pass_fault(row.raised, row.loss, row.norm, row.buffers, row.scale)
            )
            any_news = any_news or bool(row.has_news)
        reports: Sequence[RankReport] = ()
        if any(faults) or any_news:
            if fault := faults[self._ranks.rank]:
                own = find_bad_cuts(forward, batch, loss_fn, own, fault, report, last_good)
            report.clean, report.shape = len(own.rows), batch.shape()
            report.reduction = forward.reduction
            reports = self._ranks.gather(report)
            if any(faults):
                table, used = self._exchange(own, batch)
        self.snapshot_gone = self.dev_rose = False
        return own, self._total(table, used, reports)

    def unguarded_gradient(self, batch: CutBatch, loss_fn: LossFn) -> tuple[Pass, Gradient]:
        """The stock loop's pass over the whole batch, whatever comes of it."""
        forward = self._forward
        own = Pass([], error=forward.first_try_error)
        if own.error is None:
            forward.undo()
            own = forward.run(batch, range(len(batch)), loss_fn, backward=True, splits=False)
        self._reducer.void()
        self._reducer.send_rest()
        table, used = self._exchange(own, batch)
        for rank, row in enumerate(table):
            if row.raised:
                raise own.error or StabilityError(f"The loss raised on rank {rank}.")
        return own, self._total(table, used, reports=())

    def end_of_data(self, leaves: bool = False) -> None:
        """Meet the other ranks at an epoch's end, or at the step that they are still taking."""
        if self._ranks.world_size > 1:
            self._reducer.end_of_data()
            self._exchange(Pass([]), CutBatch(None), out_of_data=True, leaves=leaves)

    def _exchange(
        self,
        own: Pass,
        batch: CutBatch,
        *,
        has_news: bool = False,
        out_of_data: bool = False,
        leaves: bool = False,
    ) -> tuple[list[_Row], list[bool]]:
        """Each rank's row, and which parameters have a gradient on any rank."""
        shape = batch.shape()
        known = {
            "raised": own.error is not None,
            "cuts": len(own.rows),
            "frames": batch.frames(own.rows),
            "size": shape["size"],
            "longest": shape["frames"],
            "shortest": shape["shortest"],
            "has_news": has_news,
            "snapshot_gone": self.snapshot_gone,
            "dev_rose": self.dev_rose,
            "out_of_data": out_of_data,
            "leaves": leaves,
        }
        measured = self._forward.measure(own)
        if self._ranks.world_size == 1:
            return [_Row(*measured.tolist(), **known)], []

        numbers = [known[name] for name in _Row._fields[len(measured) :]]
        has_gradient = [p.grad is not None for p in self._forward.optimizer.parameters]
        rows = self._ranks.exchange(measured, [*numbers, not self._reducer.intact, *has_gradient])
        width = len(_Row._fields)
        table = [_Row._make(row[:width]) for row in rows]
        must_send_again, *used = (any(flags) for flags in zip(*(row[width:] for row in rows)))
        self._reducer.agree(not must_send_again)
        if any(row.leaves for row in table):
            raise RankLeaves
        early = [rank for rank, row in enumerate(table) if row.out_of_data]
        if 0 < len(early) < len(table):
            raise StabilityError(
                f"Rank(s) {early} ran out of batches while the others went on. Every rank needs "
                "the same number: use StableBucketingSampler, and call guard.step on every batch."
            )
        return table, used

    def _total(
        self, table: Sequence[_Row], used: Sequence[bool], reports: Sequence[RankReport]
    ) -> Gradient:
        optimizer, first = self._forward.optimizer, table[0]
        cuts = frames = loss = summed_loss = squares = ranks_with_cuts = buffers = 0.0
        for row in table:
            cuts += row.cuts
            frames += row.frames
            loss += row.loss
            summed_loss += row.loss * row.cuts if self._forward.loss_is_mean else row.loss
            buffers = max(buffers, row.buffers)
            if row.cuts:
                squares += row.norm**2
                ranks_with_cuts += 1
        optimizer.last_scale = first.scale
        return Gradient(
            cuts=int(cuts),
            frames=max(frames, 1),
            loss=loss,
            loss_per_frame=summed_loss / max(frames, 1),
            norm=math.sqrt(squares / max(ranks_with_cuts, 1)),
            scale=first.scale,
            scale_after_overflow=first.scale * optimizer.scale_back_off,
            reports=reports,
            shape={
                "size": int(first.size),
                "frames": int(first.longest),
                "shortest": int(first.shortest),
            },
            used=used,
            buffers=buffers,
            snapshot_gone=bool(first.snapshot_gone),
            dev_rose=bool(first.dev_rose),
        )
