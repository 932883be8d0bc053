"""The one class that acts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable

import torch

from ...distributed import RankGroup
from ...err import TrainingAborted, describe_run
from ...events import Cause
from .. import state as stored
from ..local.forward import Forward
from ..local.tensors import first_non_finite, total_norm
from ..policy import actions as do
from ..policy import observations as seen
from ..policy.snapshots import newest
from ..policy.state import State
from ..quarantine import FILENAME
from ..script import Script
from .optimization import Optimization
from .schedules import Schedule
from .snapshots import Snapshots
from .training_state import TrainingState


class Executor:
    """Carries out an action on all ranks together, and returns what it learnt, if anything."""

    def __init__(
        self,
        ranks: RankGroup,
        forward: Forward,
        optimization: Optimization,
        schedule: Schedule,
        training: TrainingState,
        snapshots: Snapshots,
        script: Script,
    ) -> None:
        self._ranks = ranks
        self._forward = forward
        self._optimization = optimization
        self._schedule = schedule
        self._training = training
        self._snapshots = snapshots
        self._script = script
        self.work: Any = None
        self._handlers: dict[type, Callable[[Any, State], Any]] = {
            do.Hold: self._hold,
            do.Update: self._update,
            do.ShrinkScale: self._shrink_scale,
            do.Discard: self._discard,
            do.CheckWeights: self._check_weights,
            do.LocateOverflow: self._locate_overflow,
            do.Compare: self._compare,
            do.SaveSnapshot: self._save_snapshot,
            do.RollBack: self._roll_back,
            do.SetRate: self._set_rate,
            do.Stop: self._stop,
            do.Abort: self._abort,
        }

    def run(self, action: Any, state: State) -> Any:
        return self._handlers[type(action)](action, state)

    def bad_weight(self) -> str | None:
        """The name of a weight or buffer that is not finite on some rank."""
        forward, buffers = self._forward, self._forward.buffers.watched()
        tensors = [*self._optimization.parameters, *(t for _, t in buffers)]
        norms = self._ranks.exchange(total_norm(tensors, forward.device)[None])
        if all(math.isfinite(norm) for (norm,) in norms):
            return None
        own = first_non_finite([*forward.model.named_parameters(), *buffers])
        return next(filter(None, self._ranks.gather(own)), "the weights")

    def _hold(self, action: do.Hold, state: State) -> None:
        self._ranks.broadcast(self._forward.buffers.all())
        self._optimization.hold(*action)

    def _update(self, action: do.Update, state: State) -> seen.Updated:
        schedule, base_lr = self._schedule, state.history.base_lr
        schedule.before_update(self._script.batch_idx_train)
        before = schedule.rates(base_lr) if state.just_loaded else state.rates
        try:
            norm = self._optimization.apply(action.norm, action.clip_to, action.lr_factor)
        except RuntimeError as error:
            if "not finite" not in str(error):  # ScaledAdam's own test
                raise
            return seen.Updated(before, state.rates, refused=True)
        schedule.after_update()
        bad_weight = self.bad_weight() if action.check_weights else None
        rates = schedule.rates(base_lr)
        return seen.Updated(before, rates, False, norm, bad_weight, action.snapshot_gone)

    def _shrink_scale(self, action: do.ShrinkScale, state: State) -> None:
        self._ranks.broadcast(self._forward.buffers.all())
        self._schedule.before_update(self._script.batch_idx_train)
        self._optimization.shrink_scale()
        if action.steps_schedule:
            self._schedule.after_update()

    def _discard(self, action: do.Discard, state: State) -> None:
        self._optimization.zero_grad()
        self._forward.buffers.restore_buffers()

    def _check_weights(self, action: do.CheckWeights, state: State) -> seen.WeightsChecked:
        return seen.WeightsChecked(self.bad_weight(), action.outcome)

    def _locate_overflow(self, action: do.LocateOverflow, state: State) -> seen.Failed:
        module = next(filter(None, self._ranks.gather(self._forward.first_bad_gradient())), None)
        self._discard(do.Discard(), state)
        return seen.Failed(do.Failure(Cause.SCALE, module))

    def _compare(self, action: do.Compare, state: State) -> seen.Compared:
        forward, model = self._forward, self._forward.model
        good = newest(state.snapshots, state.progress.trend.good_until)
        path = str(self._snapshots.path(state.history.run, good))
        found = self._fetch(action.snapshot, state, keys=("model", "stability"))
        if found is None:
            return seen.Compared(action, 0.0, None, (), path)

        def loss() -> float:
            with torch.no_grad():
                result = forward.run(*self.work, backward=False)
            forward.undo(backward=False)
            return 0.0 if result.loss is None else float(result.loss)

        forward.buffers.mark()
        now = loss()
        present = {name: p.detach().to("cpu", copy=True) for name, p in model.named_parameters()}
        try:
            model.load_state_dict(found[1]["model"])
            then = loss()
        finally:
            model.load_state_dict(present, strict=False)
            forward.undo(backward=False)
        now, then = map(sum, zip(*self._ranks.gather((now, then))))
        levels = found[1]["stability"]["progress"]["trend"]["recent"][-5:]
        return seen.Compared(action, now, then, levels, path)

    def _save_snapshot(self, action: do.SaveSnapshot, state: State) -> seen.SnapshotSaved:
        def save() -> str | None:
            return self._snapshots.save(self._training.collect(state), state, action.needed)

        return seen.SnapshotSaved(self._ranks.on_rank_zero(save), action.needed, action.before)

    def _roll_back(self, action: do.RollBack, state: State) -> seen.Restored:
        found = self._fetch(action.record.returned_to, state)
        if found is None:
            return seen.Restored(action, None)
        return seen.Restored(action, *self._restore(found[1], state, action.base_lr))

    def _set_rate(self, action: do.SetRate, state: State) -> None:
        self._schedule.enforce(state.history.base_lr, *action)

    def _stop(self, action: do.Stop, state: State) -> seen.Stopped:
        record, snapshots, script = action.record, self._snapshots, self._script
        found = self._fetch(record.returned_to if record else state.progress.updates, state)
        progress, rates, good, start_batch = None, state.rates, None, None
        if found is not None:
            if record is not None:
                progress, rates, _ = self._restore(found[1], state, state.history.base_lr)
            path = snapshots.path(state.history.run, found[0])
            good, start_batch = self._ranks.on_rank_zero(lambda: snapshots.export(found[1], path))
        lr_flag = "--" + (script.lr_key or "base_lr").replace("_", "-")
        about = (lr_flag, describe_run(script.params), str(snapshots.folder / FILENAME))
        return seen.Stopped(action, progress, rates, good, start_batch, script.command(), *about)

    def _abort(self, action: do.Abort, state: State) -> None:
        if self._ranks.rank == 0:
            self._snapshots.write_history(state.history)
        raise TrainingAborted(action.report, action.checkpoint)

    def _fetch(self, target: int, state: State, keys: Sequence[str] = ()) -> Any:
        """That snapshot from rank 0; failing that, an older one; failing that, a newer one."""

        def load() -> tuple[int, dict[str, Any]] | None:
            for n in sorted(state.snapshots, key=lambda n: (n > target, abs(n - target))):
                snapshot = self._snapshots.load(self._snapshots.path(state.history.run, n))
                if snapshot is not None:
                    return n, {key: snapshot[key] for key in keys or snapshot}
            return None

        return self._ranks.on_rank_zero(load)

    def _restore(self, snapshot: Any, state: State, base_lr: float) -> tuple[Any, Any, list[str]]:
        then, label = stored.load(snapshot["stability"]), f"step-{state.progress.step}"
        self._training.restore(snapshot, then, now=state.history.base_lr, new=base_lr)
        moved = self._ranks.on_rank_zero(lambda: self._snapshots.set_aside(snapshot, label))
        return then.progress, self._schedule.rates(base_lr), moved
