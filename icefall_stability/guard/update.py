"""What becomes of a gradient once it has been judged: it is applied, held or dropped."""

from __future__ import annotations

import math
import statistics

from .. import events
from ..events import Cause
from .compute.forward import Forward
from .compute.schedule import Rates, Schedule
from .rules.evidence import Failure, Gradient
from .run import Run

CLIPPING_MEMORY = 100
"""Updates whose median norm ``clip_running`` follows, as ScaledAdam's clipper does."""
MIN_CLIPPING_NORMS = 5
"""Updates before that median is used."""
LR_JUMP = 1.5
"""No smooth schedule changes the rate by this factor from one update to the next."""


class Updater:
    """All ranks must call each method together."""

    def __init__(self, run: Run, forward: Forward, schedule: Schedule) -> None:
        self._run = run
        self._forward = forward
        self._optimizer = forward.optimizer
        self._schedule = schedule
        self.just_resumed = False
        """The next update is compared with how the saved run was left."""

    def hold(self, found: Gradient, scale_by: float, completes_update: bool) -> None:
        """Accept the batch's gradient."""
        if scale_by != 1:
            self._optimizer.scale_gradient(scale_by)
        self._share_buffers()
        alone = completes_update and not self._optimizer.held
        self._optimizer.hold(found.used, found.scale, alone)

    def discard(self) -> None:
        """Take back the batch's gradient, and what its pass did to the buffers."""
        self._optimizer.zero_grad()
        self._forward.buffers.restore_buffers()

    def shrink_scale(self, completes_update: bool) -> None:
        """Do exactly what the stock loop does on an overflow."""
        self._share_buffers()
        self._schedule.before_update(self._run.params.batch_idx_train)
        self._optimizer.shrink_scale()
        if completes_update and not self._optimizer.held:
            self._schedule.after_update()

    def apply(self, last_norm: float = math.nan) -> Failure | None:
        """Update the weights with what is held.

        Args:
          last_norm: The norm of the batch that completes the update, which on one rank need not
            be measured again.
        """
        run, schedule, state = self._run, self._schedule, self._run.state
        progress, base_lr = state.progress, state.ledger.base_lr
        progress.updates += 1
        state.since_rollback += 1
        warm_up_factor = min(1, state.since_rollback / (state.warm_up + 1))

        schedule.before_update(run.params.batch_idx_train)
        if self.just_resumed:
            self.just_resumed = False
            self._compare_with_saved_run(schedule.rates(base_lr))
        try:
            norm = self._optimizer.apply(last_norm, self._clipping_limit(), warm_up_factor)
        except RuntimeError as error:
            if "not finite" not in str(error) or run.config.watch_only:  # ScaledAdam's own test
                raise
            return Failure(Cause.OPTIMIZER)
        schedule.after_update()

        state.rates = schedule.rates(base_lr)
        if norm is not None:
            progress.update_norms = (*progress.update_norms[1 - CLIPPING_MEMORY :], norm)
        return None

    def _clipping_limit(self) -> float:
        config, norms = self._run.config, self._run.state.progress.update_norms
        limit = config.clip_norm or math.inf
        if config.clip_running and len(norms) >= MIN_CLIPPING_NORMS:
            return min(limit, config.clip_running * statistics.median(norms) or limit)
        return limit

    def _compare_with_saved_run(self, found: Rates) -> None:
        state = self._run.state
        step, base_lr = state.progress.step, state.ledger.base_lr
        if state.rates.has_moments and not found.has_moments:
            self._run.emit(events.OptimizerNotRestored(step, is_mended=False))
        before, now = state.rates.last_lr_ratio * base_lr, found.last_lr_ratio * base_lr
        if before > 0 and not before / LR_JUMP <= now <= before * LR_JUMP:
            self._run.emit(events.RateJumped(step, before=before, now=now))

    def _share_buffers(self) -> None:
        if self._run.ranks.world_size > 1:  # as DistributedDataParallel does
            self._run.ranks.broadcast(self._forward.buffers.all())
