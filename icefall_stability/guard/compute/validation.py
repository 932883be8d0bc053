"""Validation that leaves out bad cuts by name, in place of averaging over their NaN."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable
from typing import Any, Callable

import torch
from torch import Tensor

from ...events import CutFault
from ..data.batch import CutBatch
from ..data.dataset import Findings
from ..data.screen import Screen
from ..outcome import add_info
from ..rules.evidence import BadCut, RankReport
from .bisect import find_bad_cuts
from .forward import Forward, LossFn, Pass


class Validator:
    """Dev cuts are tried again each time, and never quarantined.

    Args:
      on_bad_cuts: Called with the bad cuts that have not been named before.
      on_load_error: Called with each load error for which no cut is to blame.
    """

    def __init__(
        self,
        forward: Forward,
        screen: Screen,
        on_bad_cuts: Callable[[list[BadCut]], None],
        on_load_error: Callable[[str], None],
    ) -> None:
        self._forward = forward
        self._screen = screen
        self._on_bad_cuts = on_bad_cuts
        self._on_load_error = on_load_error
        self._named: set[str | None] = set()
        self._so_far: Any = None

    def cut_short(self) -> Any:
        """The sum so far with NaN for each number, so that it is logged as usual and is no best."""
        total = self._so_far
        for key in total if isinstance(total, dict) else ():
            total[key] = math.nan
        return total if isinstance(total, dict) else None

    @torch.no_grad()
    def _batch(self, rows: CutBatch, loss_fn: LossFn) -> tuple[Pass, int]:
        """A clean pass over as much of the batch as works, and the count of cuts left out."""
        forward = self._forward
        forward.buffers.mark()
        usable, bad_input = self._screen(rows, range(len(rows)))
        self._name(bad_input)
        result = forward.run(rows, usable, loss_fn, backward=False, autocast=False)
        if fault := forward.fault_of(result, backward=False):
            report = RankReport()
            result = find_bad_cuts(forward, rows, loss_fn, result, fault, report, training=False)
            self._name(report.bad_data + report.failing_cuts)
        return result, len(rows) - len(result.rows)

    def total(
        self, batches: Iterable[tuple[CutBatch, Findings]], loss_fn: LossFn
    ) -> tuple[Any, float]:
        """The summed info (or loss), which is None if most cuts failed; and the loss per frame."""
        self._so_far = None
        total, error, used, lost = None, None, 0, 0
        losses: list[Tensor] = []
        frames = 0
        for batch, found in batches:
            self._name(found.bad)
            for load_error in found.errors:
                self._on_load_error(load_error)
            unreadable = [cut for cut in found.bad if cut.reason is not CutFault.BAD_NOISE]
            result, left_out = self._batch(batch, loss_fn)
            used, lost = used + len(result.rows), lost + left_out + len(unreadable)
            error = error or result.error
            if result.loss is not None:
                losses.append(result.loss)
                frames += batch.frames(result.rows)
                total = add_info(total, float(result.loss) if result.info is None else result.info)
                self._so_far = total
        if error is not None and not used:
            raise error
        if lost:
            logging.warning(f"Stability guard: {lost} of {used + lost} dev cuts were left out.")
        return (total, float(sum(losses)) / max(frames, 1)) if used >= lost else (None, math.inf)

    def _name(self, blames: list[BadCut]) -> None:
        new = [b for b in blames if b.cut_id is None or b.cut_id not in self._named]
        if new:
            self._named.update(cut.cut_id for cut in new)
            self._on_bad_cuts(new)


@torch.no_grad()
def stock_validation(model: torch.nn.Module, batches: Iterable[Any], loss_fn: LossFn) -> Any:
    """The sum as the stock loop computes it, for ``watch_only``."""
    total = None
    for batch in batches:
        out = loss_fn(model, batch)
        loss, info = out if isinstance(out, tuple) and len(out) == 2 else (out, None)
        total = add_info(total, float(loss) if info is None else info)
    return total
