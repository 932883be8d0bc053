"""The one class that acts."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Callable

from ...distributed import RankGroup
from ...events import Cause, Event
from ..explain.records import FailureRecords
from ..local.audit import Auditor
from ..local.forward import Forward
from ..policy import actions as do
from ..policy import observations as seen
from ..policy.remedies import diagnosis
from ..policy.state import State
from ..script import Script
from .optimization import Optimization
from .restarts import Restarts
from .rollbacks import Rollbacks
from .schedules import Schedule
from .trials import Trials


class Executor:
    """Carries out an action on all ranks together, and returns what it learnt, if anything."""

    def __init__(
        self,
        ranks: RankGroup,
        forward: Forward,
        auditor: Auditor,
        optimization: Optimization,
        schedule: Schedule,
        script: Script,
        trials: Trials,
        rollbacks: Rollbacks,
        restarts: Restarts,
        records: FailureRecords,
        tell: Callable[[Event], None],
    ) -> None:
        self._ranks = ranks
        self._forward = forward
        self._auditor = auditor
        self._optimization = optimization
        self._schedule = schedule
        self._script = script
        self._trials = trials
        self._rollbacks = rollbacks
        self._records = records
        self._tell = tell
        self._handlers: dict[type, Callable[[Any, State], Any]] = {
            do.Hold: self._hold,
            do.Update: self._update,
            do.LookAtUpdate: self._look_at_update,
            do.ShrinkScale: self._shrink_scale,
            do.Discard: self._discard,
            do.CheckWeights: lambda action, _: seen.WeightsChecked(trials.flaw(), action.outcome),
            do.LocateOverflow: self._locate_overflow,
            do.Audit: trials.audit,
            do.TryWeights: trials.try_weights,
            do.SaveSnapshot: self._save_snapshot,
            do.RollBack: self._roll_back,
            do.Explain: self._explain,
            do.WriteEpoch: rollbacks.write_epoch,
            do.FollowEpochs: lambda action, _: schedule.follow(script.epoch, action.epoch),
            do.SetStep: lambda _, state: script.rewind(state.progress.step, {}),
            do.SetRate: lambda action, state: schedule.enforce(state.history.base_lr, *action),
            do.Stop: self._stop,
            do.Abort: rollbacks.abort,
            do.SaveToLeave: restarts.save,
            do.Leave: restarts.leave,
        }

    def run(self, action: Any, state: State) -> Any:
        return self._handlers[type(action)](action, state)

    def _hold(self, action: do.Hold, state: State) -> None:
        self._share_buffers()
        self._optimization.hold(*action)
        self._auditor.keep_batch()

    def _update(self, action: do.Update, state: State) -> seen.Updated:
        schedule, base_lr = self._schedule, state.history.base_lr
        schedule.before_update(self._script.batch_idx_train)
        before = schedule.rates(base_lr) if state.just_loaded else state.rates
        try:
            norm = self._optimization.apply(action.norm, action.clip_to, action.lr_factor)
        except RuntimeError as error:
            if "not finite" not in str(error):  # ScaledAdam's own test
                raise
            return seen.Updated(before, state.rates, flaw=do.Failure(Cause.OPTIMIZER))
        schedule.after_update()
        flaw = self._trials.flaw() if action.check_weights else None
        return seen.Updated(before, schedule.rates(base_lr), norm, flaw)

    def _look_at_update(self, action: do.LookAtUpdate, state: State) -> seen.Updated:
        self._auditor.keep_batch()
        rates, norm = (
            self._schedule.rates(state.history.base_lr),
            float(self._optimization.last_norm),
        )
        return seen.Updated(
            rates, rates, norm if math.isfinite(norm) else None, self._trials.flaw()
        )

    def _roll_back(self, action: do.RollBack, state: State) -> seen.Restored:
        explanation = self._records.keep(diagnosis(action))
        return self._rollbacks.roll_back(action, state)._replace(explanation=explanation)

    def _stop(self, action: do.Stop, state: State) -> seen.Stopped:
        explanation = self._records.keep(diagnosis(action))
        return self._rollbacks.stop(action, state)._replace(explanation=explanation)

    def _explain(self, action: do.Explain, state: State) -> None:
        explanation = self._records.keep(action.diagnosis)
        self._tell(dataclasses.replace(action.event, explanation=explanation))

    def _shrink_scale(self, action: do.ShrinkScale, state: State) -> None:
        self._share_buffers()
        self._schedule.before_update(self._script.batch_idx_train)
        self._optimization.shrink_scale()
        if action.steps_schedule:
            self._schedule.after_update()

    def _discard(self, action: do.Discard, state: State) -> None:
        self._optimization.zero_grad()
        self._forward.buffers.restore_buffers()

    def _locate_overflow(self, action: do.LocateOverflow, state: State) -> seen.Failed:
        module = next(filter(None, self._ranks.gather(self._forward.first_bad_gradient())), None)
        self._discard(do.Discard(), state)
        return seen.Failed(do.Failure(Cause.SCALE, module))

    def _save_snapshot(self, action: do.SaveSnapshot, state: State) -> seen.SnapshotSaved:
        if flaw := self._trials.flaw(optimizer_too=True):
            return seen.SnapshotSaved(action.before, flaw=flaw)
        return self._rollbacks.save_snapshot(action, state)

    def _share_buffers(self) -> None:
        if self._ranks.world_size > 1:  # as DistributedDataParallel does
            self._ranks.broadcast(self._forward.buffers.all())
