"""Validation that leaves out bad cuts by name, in place of averaging over their NaN."""

from __future__ import annotations

import logging
import math
import signal
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from .. import events
from ..events import CutFault
from .compute.agreement import Agreement
from .compute.bisect import find_bad_cuts
from .compute.forward import Forward, LossFn, Pass
from .data.batch import CutBatch
from .data.loader import Loaders
from .data.quarantine import KeptOut
from .data.screen import Screen
from .outcome import add_info
from .process.signals import SIGNALS, Interrupted
from .rules.dev_loss import DevLoss
from .rules.evidence import BadCut, RankReport
from .run import Run


@dataclass
class _Total:
    info: Any = None
    """The sum of the infos, or of the losses if there are none."""
    loss: Any = 0.0
    """It stays on the device until the end."""
    frames: int = 0
    used: int = 0
    lost: int = 0
    """This and the one before count cuts."""

    def as_no_number(self) -> Any:
        """The info with NaN for each number, so that it is logged as usual and is no new best."""
        if not isinstance(self.info, dict):
            return None
        for key in self.info:
            self.info[key] = math.nan
        return self.info


class Validator:
    """Each rank validates by itself. Dev cuts are tried again each time, and never quarantined."""

    def __init__(
        self, *, run: Run, forward: Forward, screen: Screen, loaders: Loaders, agreement: Agreement
    ) -> None:
        self._run = run
        self._forward = forward
        self._screen = screen
        self._loaders = loaders
        self._agreement = agreement
        self._named: set[str | None] = set()

    @torch.no_grad()
    def validate(self, loader: Iterable[Any], loss_fn: LossFn) -> Any:
        """What :meth:`Guard.validate` returns."""
        run, total = self._run, _Total()
        if run.config.watch_only:
            return self._stock_sum(loader, loss_fn)
        try:
            self._add_up(loader, loss_fn, total)
        except Interrupted:
            name = signal.Signals(SIGNALS.received or 0).name
            run.emit(events.Signalled(run.state.progress.step, signal=name, rank=run.ranks.rank))
            return total.as_no_number()

        if total.lost:
            cuts = total.used + total.lost
            logging.warning(f"Stability guard: {total.lost} of {cuts} dev cuts were left out.")
        dev = self._history_of(total)
        is_comparable = dev.is_comparable(total.lost, run.config.max_bad_share)
        if total.used < total.lost or not is_comparable:
            self._agreement.dev_rose = True
            return None if total.used < total.lost else total.as_no_number()
        loss = float(total.loss) / max(total.frames, 1)
        self._agreement.dev_rose |= dev.add(loss, run.state.progress.step, run.params.epoch)
        return total.info

    def _add_up(self, loader: Iterable[Any], loss_fn: LossFn, total: _Total) -> None:
        error, step, rank = None, self._run.state.progress.step, self._run.ranks.rank
        for batch, found in self._loaders.iterate(loader, KeptOut()):
            self._name(found.bad)
            for load_error in found.errors:
                self._emit(events.LoadFailed(step, error=load_error, rank=rank))
            result = self._clean_pass(batch, loss_fn)
            error = error or result.error
            total.used += len(result.rows)
            total.lost += len(batch) - len(result.rows)
            total.lost += sum(cut.reason is not CutFault.BAD_NOISE for cut in found.bad)
            if result.loss is not None:
                loss = result.loss
                total.loss += loss * len(result.rows) if self._forward.loss_is_mean else loss
                total.frames += batch.frames(result.rows)
                total.info = add_info(
                    total.info, float(loss) if result.info is None else result.info
                )
        if error is not None and not total.used:
            raise error

    def _clean_pass(self, batch: CutBatch, loss_fn: LossFn) -> Pass:
        """A pass over as much of the batch as works."""
        forward = self._forward
        forward.buffers.mark()
        rows, bad_input = self._screen(batch, range(len(batch)))
        self._name(bad_input)
        result = forward.run(batch, rows, loss_fn, backward=False, autocast=False)
        if fault := forward.fault_of(result, backward=False):
            report = RankReport()
            result = find_bad_cuts(forward, batch, loss_fn, result, fault, report, training=False)
            self._name(report.bad_data + report.failing_cuts)
        return result

    def _stock_sum(self, loader: Iterable[Any], loss_fn: LossFn) -> Any:
        total = None
        for batch, _ in self._loaders.iterate(loader, KeptOut()):
            out = loss_fn(self._forward.model, batch.batch)
            loss, info = out if isinstance(out, tuple) and len(out) == 2 else (out, None)
            total = add_info(total, float(loss) if info is None else info)
        return total

    def _history_of(self, total: _Total) -> DevLoss:
        state, cuts = self._run.state, total.used + total.lost
        if not any(dev.cuts == cuts for dev in state.dev_losses):
            state.dev_losses += (DevLoss(cuts=cuts, fewest_lost=total.lost),)
        return next(dev for dev in state.dev_losses if dev.cuts == cuts)

    def _name(self, cuts: list[BadCut]) -> None:
        """Report those that have not been named before."""
        new = [cut for cut in cuts if cut.cut_id is None or cut.cut_id not in self._named]
        if new:
            self._named.update(cut.cut_id for cut in new)
            self._emit(
                events.BadDevCuts(
                    self._run.state.progress.step,
                    cut_ids=[cut.cut_id for cut in new],
                    reason=new[0].reason,
                    detail=new[0].detail,
                    rank=self._run.ranks.rank,
                )
            )

    def _emit(self, event: events.Event) -> None:
        self._run.emit(event)
        self._agreement.pass_on(event)
