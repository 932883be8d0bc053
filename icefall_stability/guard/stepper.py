"""One step: observe, and then decide and act until it is done."""

from __future__ import annotations

import contextlib
from typing import Any

from ..err import TrainingAborted
from .act.optimization import Optimization
from .agreement import Agreement
from .control import Control
from .explain.history import History
from .explain.records import FailureRecords
from .local.audit import Auditor
from .local.batch import CutBatch
from .local.forward import Forward, LossFn, Pass
from .policy import observations as seen
from .policy.actions import Rejection
from .policy.updates import clipping_limit
from .script import Script
from .step import NoInfo, Step, outcome
from .watching import StockStep


class Stepper:
    """All ranks must call each method together.

    Args:
      history: None on all ranks but the first.
    """

    def __init__(
        self,
        control: Control,
        script: Script,
        agreement: Agreement,
        forward: Forward,
        optimization: Optimization,
        auditor: Auditor,
        stock: StockStep,
        history: History | None,
        records: FailureRecords,
    ) -> None:
        self._control, self._script, self._agreement = control, script, agreement
        self._forward, self._optimization, self._auditor = forward, optimization, auditor
        self._stock, self._history, self._records = stock, history, records

    def step(
        self, step: int, batch: CutBatch, loss_fn: LossFn, update: bool | None, snapshot_gone: bool
    ) -> Step:
        control, optimization = self._control, self._optimization
        is_full = optimization.held + 1 >= control.setup.config.accumulate
        completes_update = is_full if update is None else update
        if control.setup.config.watch_only:
            return self._watched(step, batch, loss_fn, completes_update, snapshot_gone)
        optimization.begin_step(completes_update)
        own, gradient = self._observe(step, batch, loss_fn, snapshot_gone)
        saves = self._script.is_due("save_every_n", step)
        done = control.settle(
            gradient._replace(
                held=optimization.held,
                completes_update=completes_update,
                may_be_saved=saves or self._script.is_due("average_period", step),
            )
        )
        if update and optimization.held:  # this batch was rejected; the others still count
            flushed = control.settle(seen.Flushed())
            done = flushed if flushed.reason else done._replace(applied=True)
        if done.raises:
            raise own.error or TrainingAborted(done.raises)
        if saves or done.reason is Rejection.DIVERGENCE:
            self._auditor.note_save()
        info = own.info if own.loss is not None else NoInfo()
        return outcome(done, gradient.loss, info, optimization.last_norm)

    def flush(self) -> bool:
        control = self._control
        if not self._optimization.held:
            return False
        if not control.setup.config.watch_only:
            return control.settle(seen.Flushed()).applied
        self._stock.update(clipping_limit(control.state, control.setup))
        return True

    def _watched(
        self,
        step: int,
        batch: CutBatch,
        loss_fn: LossFn,
        completes_update: bool,
        snapshot_gone: bool,
    ) -> Step:
        """The stock loop's update comes first, and the policy then says what it would have done."""
        control, stock = self._control, self._stock
        self._optimization.begin_step(False)
        observation: Any = seen.Unwatched(step)
        if step < control.state.silent_until:
            stock.run(batch, loss_fn)
        else:
            gradient = self._observe(step, batch, loss_fn, snapshot_gone, stock.stand_in)[1]
            observation = gradient._replace(completes_update=completes_update)
        try:
            return stock.finish(completes_update, clipping_limit(control.state, control.setup))
        finally:
            control.settle(observation)

    def _observe(
        self, step: int, batch: CutBatch, loss_fn: LossFn, gone: bool, first_pass: Any = None
    ) -> tuple[Pass, seen.Gradient]:
        state, history = self._control.state, self._history
        with (
            history.sampling(step)
            if history and history.is_due(state)
            else contextlib.nullcontext()
        ):
            own, gradient = self._agreement.gradient(batch, loss_fn, state, step, gone, first_pass)
        self._records.note_step(batch, self._forward.buffers.generators, gradient)
        return own, gradient
