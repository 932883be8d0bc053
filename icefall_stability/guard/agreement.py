"""The first half of a step: each rank gets a clean gradient or none, and all learn the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Callable, NamedTuple

from ..distributed import RankGroup
from ..err import StabilityError
from ..events import CutFault
from .local.audit import Auditor
from .local.batch import CutBatch
from .local.diagnose import diagnose, works_again
from .local.forward import Forward, LossFn, Pass
from .policy.observations import Gradient, RankReport
from .policy.state import State
from .policy.steps import too_big

_LEAVES = 2


class RankLeaves(BaseException):
    """A rank that got a signal has come to the agreement in place of its next step."""


class _Row(NamedTuple):
    """One rank's numbers. The first five are measured on the device."""

    loss: float
    norm: float
    buffers: float
    scale: float
    first_norm: float
    raised: float = 0
    cuts: float = 0
    frames: float = 0
    has_news: float = 0
    ended: float = 0
    """1 at the end of its data, and ``_LEAVES`` after a signal."""
    snapshot_gone: float = 0
    dev_rose: float = 0
    size: float = 0
    longest: float = 0
    shortest: float = 0


class Agreement:
    """All ranks must call each method together."""

    def __init__(self, ranks: RankGroup, forward: Forward, auditor: Auditor) -> None:
        self._ranks = ranks
        self._forward = forward
        self._auditor = auditor
        self.news = RankReport()
        """What this rank's loader and validation have found since the last step."""

    def gradient(
        self,
        batch: CutBatch,
        loss_fn: LossFn,
        state: State,
        step: int,
        snapshot_gone: bool,
        first_pass: Callable[[CutBatch, Sequence[int], LossFn], Pass] | None = None,
    ) -> tuple[Pass, Gradient]:
        """Leave this rank's gradient in ``.grad``. Returns its pass, and what all have seen.

        Args:
          first_pass: Makes the first try, if that is not to be the usual one.
        """
        forward, mine, self.news = self._forward, self.news, RankReport()
        known = [size[:2] for size in too_big(state, step)] if state.too_big else []
        forward.begin(known, state.precision)
        rows, bad_input = forward.screen(batch, self._admit(batch, loss_fn, state, mine))
        mine.bad_data += bad_input
        run = first_pass or partial(forward.run, backward=True, first_try=True)
        own = run(batch, rows, loss_fn)
        forward.gradients.reducer.send_rest()
        has_news = bool(mine.bad_data or mine.validation or forward.too_big[len(known) :])
        has_news = has_news or bool(mine.working or mine.still_bad or mine.load_errors)
        shape = batch.shape()
        table, used = self._exchange(
            own, batch, has_news, 0, snapshot_gone, state.dev_rose, *shape.values()
        )
        first = table[0]
        flaws = [forward.flaw(bool(r.raised), r.loss, r.norm, r.buffers, r.scale) for r in table]

        reports: Sequence[RankReport] = ()
        if any(flaws) or any(row.has_news for row in table):
            if flaw := flaws[self._ranks.rank]:
                own = diagnose(
                    forward, batch, loss_fn, own, flaw, mine, self._auditor.last_good_batch
                )
                # An error that a retry does not have may have come of the loan.
                forward.lender.copies |= mine.passing_fault is CutFault.ERROR
            mine.clean, mine.shape = len(own.rows), shape
            mine.too_big = forward.too_big[len(known) :]
            reports = self._ranks.gather(mine)
            if any(flaws):
                table, used = self._exchange(own, batch)

        self._auditor.offer(batch, own.rows, loss_fn)
        cuts, frames = sum(r.cuts for r in table), max(sum(r.frames for r in table), 1)
        loss = sum(r.loss for r in table)
        summed = sum(r.loss * r.cuts for r in table) if forward.mean else loss
        squares = [r.norm**2 for r in table if r.cuts]
        norm = math.sqrt(sum(squares) / max(len(squares), 1))
        forward.gradients.last_scale = first.scale
        scales = (first.scale, first.scale * forward.gradients.scale_back_off)
        return own, Gradient(
            *(step, int(cuts), frames, loss, summed / frames, norm, *scales, reports),
            shape=dict(zip(shape, map(int, first[-len(shape) :]))),
            used=used,
            snapshot_gone=bool(first.snapshot_gone),
            buffers=max(r.buffers for r in table),
            deaf=not any(r.first_norm for r in table),
            dev_rose=bool(first.dev_rose),
        )

    def end_of_data(self, leaves: bool = False) -> None:
        """Meet the other ranks at an epoch's end, or at the step that they are still taking."""
        if self._ranks.world_size > 1:
            self._forward.gradients.reducer.end_of_data()
            self._exchange(Pass([]), CutBatch(None), 0, _LEAVES if leaves else 1)

    def _admit(self, batch: CutBatch, loss_fn: LossFn, state: State, mine: RankReport) -> list[int]:
        """The rows that are not in quarantine, and those on probation that work again."""
        held = batch.among(state.quarantine.notes)
        rows = [row for row in range(len(batch)) if row not in held]
        if not held:
            return rows
        fine = self._forward.screen(batch, range(len(batch)))[0]
        company = [row for row in fine if row not in held][-1:]
        for row, names in held.items():
            names = [name for name in names if name not in mine.working]
            if not all(state.quarantine.on_probation(n, state.epoch_began_at) for n in names):
                continue
            if not names or (
                row in fine and works_again(self._forward, batch, row, company, loss_fn)
            ):
                mine.working += names
                rows.append(row)
            else:
                mine.still_bad += len(names)
        return sorted(rows)

    def _exchange(self, own: Pass, batch: CutBatch, *more: float) -> tuple[list[_Row], list[bool]]:
        frames = sum(batch.lengths[row] for row in own.rows)
        known: list[float] = [own.error is not None, len(own.rows), frames, *more]
        known += [0] * (len(_Row._field_defaults) - len(known))
        parameters = self._forward.gradients.parameters if self._ranks.world_size > 1 else ()
        reducer = self._forward.gradients.reducer
        known += [not reducer.intact, *(p.grad is not None for p in parameters)]
        rows, width = self._ranks.exchange(self._forward.measure(own), known), len(_Row._fields)
        table = [_Row(*row[:width]) for row in rows]
        stale, *used = (any(flags) for flags in zip(*(row[width:] for row in rows)))
        reducer.agree(not stale)
        if any(row.ended == _LEAVES for row in table):
            raise RankLeaves
        early = [rank for rank, row in enumerate(table) if row.ended]
        if 0 < len(early) < len(table):
            raise StabilityError(
                f"Rank(s) {early} ran out of batches while the others went on. Every rank needs "
                "the same number: use StableBucketingSampler, and call guard.step on every batch."
            )
        return table, used
