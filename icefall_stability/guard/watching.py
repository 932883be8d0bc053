"""``watch_only``: train exactly as the stock loop does, and let the guard look on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..distributed import RankGroup
from ..err import StabilityError
from .act.optimization import Optimization
from .act.schedules import Schedule
from .local.batch import CutBatch
from .local.forward import Forward, LossFn, Pass, is_out_of_memory
from .local.tensors import BuffersAndRng
from .policy.actions import Done, Rejection
from .policy.state import Precision
from .script import Script
from .step import NoInfo, Step, add_info, outcome

_RAISED = 5
"""In a rank's row: it follows what ``Forward.measure`` gives."""


class StockStep:
    """One step of the stock loop. What it leaves is put aside while the guard retries the batch.

    All ranks must call each method together.
    """

    def __init__(
        self,
        ranks: RankGroup,
        forward: Forward,
        optimization: Optimization,
        schedule: Schedule,
        script: Script,
    ) -> None:
        self._ranks, self._forward = ranks, forward
        self._optimization, self._schedule = optimization, schedule
        self._script = script
        self._pass = Pass([])
        self._table: list[list[float]] = []
        self._aside: tuple[list[Tensor | None], BuffersAndRng] | None = None

    def run(self, batch: CutBatch, loss_fn: LossFn) -> None:
        """Forward and backward on the whole batch."""
        forward, self._aside = self._forward, None
        forward.begin([], Precision())
        rows = range(len(batch))
        own = self._pass = forward.run(batch, rows, loss_fn, backward=True, splits=False)
        used = [p.grad is not None for p in self._optimization.parameters]
        self._table = self._ranks.exchange(forward.measure(own), [own.error is not None, *used])

    def stand_in(self, batch: CutBatch, rows: Sequence[int], loss_fn: LossFn) -> Pass:
        """Run the stock pass, and give the guard the one that it would have begun with."""
        self.run(batch, loss_fn)
        forward, own = self._forward, self._pass
        is_the_same = len(rows) == len(batch) and not is_out_of_memory(own.error)
        if not is_the_same or forward.flaw(own.error is not None, *self._mine()[:4]):
            grads = [p.grad for p in self._optimization.parameters]
            after = BuffersAndRng(forward.model, forward.device)
            self._aside = [None if grad is None else grad.clone() for grad in grads], after
        if is_the_same:
            return own
        forward.undo()
        return forward.run(batch, rows, loss_fn, backward=True)

    def finish(self, completes_update: bool, clip_to: float) -> Step:
        """Update with the stock pass's gradient, whatever is in it."""
        optimization, aside, self._aside = self._optimization, self._aside, None
        if aside is not None:
            for p, grad in zip(optimization.parameters, aside[0]):
                p.grad = grad
            aside[1].restore()
        if raised := [rank for rank, row in enumerate(self._table) if row[_RAISED]]:
            raise self._pass.error or StabilityError(f"The loss raised on rank {raised[0]}.")
        loss, norm, _, scale, _, _, *used = map(sum, zip(*self._table))
        self._ranks.broadcast(self._forward.buffers.all())
        alone = completes_update and not optimization.held
        optimization.hold([bool(count) for count in used], self._mine()[3], alone)
        if completes_update:
            self.update(clip_to)
        overflows = optimization.scaling and not math.isfinite(norm)
        done = Done(reason=Rejection.OVERFLOW) if overflows else Done(applied=completes_update)
        info = NoInfo() if self._pass.loss is None else self._pass.info
        return outcome(done, loss, info, optimization.last_norm)

    def update(self, clip_to: float) -> None:
        self._schedule.before_update(self._script.batch_idx_train)
        self._optimization.apply(math.nan, clip_to, 1.0)
        self._schedule.after_update()

    def _mine(self) -> list[float]:
        return self._table[self._ranks.rank]


@torch.no_grad()
def stock_validation(model: torch.nn.Module, batches: Iterable[Any], loss_fn: LossFn) -> Any:
    total = None
    for batch in batches:
        out = loss_fn(model, batch)
        loss, info = out if isinstance(out, tuple) and len(out) == 2 else (out, None)
        total = add_info(total, float(loss) if info is None else info)
    return total
