"""Save the user's objects as a checkpoint, and put them back to one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...checkpoint.io import collect
from ...distributed import RankGroup
from ...err import TrainingAborted, describe_run
from .. import state as stored
from ..policy import actions as do
from ..policy import observations as seen
from ..policy.state import Snapshot, State
from ..quarantine import FILENAME
from ..script import Script
from . import exp_dir, replicas
from .optimization import Optimization
from .schedules import Schedule
from .snapshots import Snapshots, patiently


class Rollbacks:
    """All ranks must call each method together. Only rank 0 touches the disk."""

    def __init__(
        self,
        ranks: RankGroup,
        models: tuple[nn.Module, nn.Module | None],
        optimization: Optimization,
        schedule: Schedule,
        snapshots: Snapshots,
        script: Script,
    ) -> None:
        self._ranks = ranks
        self._model, self._model_avg = models
        self._optimization = optimization
        self._schedule = schedule
        self._snapshots = snapshots
        self._script = script

    def save_snapshot(self, action: do.SaveSnapshot, state: State) -> seen.SnapshotSaved:
        def save() -> seen.SnapshotSaved:
            return seen.SnapshotSaved(*self._snapshots.save(self._collect(state), state, *action))

        return self._ranks.on_rank_zero(save)

    def write_epoch(self, action: do.WriteEpoch, state: State) -> None:
        if self._ranks.rank == 0:
            content = {**self._collect(action.state), "cur_epoch": action.epoch}
            exp_dir.save(content, self._snapshots.exp_dir / f"epoch-{action.epoch}.pt")

    def roll_back(self, action: do.RollBack, state: State) -> seen.Restored:
        content = self._fetch(action.target, state)
        if content is None:
            return seen.Restored(action, None)
        if self._ranks.rank == 0:
            self._snapshots.spare_best(state, action.target)
        return seen.Restored(action, *self._restore(content, state, action.base_lr))

    def stop(self, action: do.Stop, state: State) -> seen.Stopped:
        snapshots, script = self._snapshots, self._script
        progress, rates, good, flags = None, state.rates, None, {}
        if action.target and (content := self._fetch(action.target, state)) is not None:
            if action.record is not None:
                progress, rates, _, _ = self._restore(content, state, state.history.base_lr)
            where = (snapshots.exp_dir, content, snapshots.path(action.target, state))
            good, start_batch = self._ranks.on_rank_zero(lambda: exp_dir.export(*where))
            if start_batch:
                flags = self._ranks.on_rank_zero(lambda: script.start_flags(start_batch, content))
        lr_flag = "--" + (script.lr_key or "base_lr").replace("_", "-")
        about = (lr_flag, describe_run(script.params), str(snapshots.folder / FILENAME))
        return seen.Stopped(action, progress, rates, good, flags, script.command(), *about)

    def abort(self, action: do.Abort, state: State) -> None:
        if self._ranks.rank == 0:
            self._snapshots.write_history(state.history)
        raise TrainingAborted(action.report, action.checkpoint)

    def _collect(self, state: State) -> dict[str, Any]:
        ours = {"batch_idx_train": state.progress.step, "stability": stored.dump(state)}
        parts = (self._schedule.optimizer, self._schedule.scheduler, self._optimization.scaler)
        params = {**self._script.plain_entries(), **ours}
        return collect(self._model, self._model_avg, params, *parts, sampler=None)

    def _fetch(self, snapshot: Snapshot, state: State) -> dict[str, Any] | None:
        """None on all ranks if it is lost. Otherwise rank 0 has it, and the others have {}."""
        content: dict[str, Any] = {}

        def load() -> bool:
            content.update(self._snapshots.load(snapshot, state) or {})
            return bool(content)

        return content if self._ranks.on_rank_zero(load) else None

    def _spread(self, content: Mapping[str, Any], state: State) -> dict[str, Any]:
        """Rank 0's checkpoint on every rank, its large tensors already in their places."""
        ranks, live = self._ranks, self._collect(state)
        others_average = any(ranks.gather(self._model_avg is not None)[1:])  # not in icefall
        left_out = ("sampler",) if others_average else ("sampler", "model_avg")
        shared = {key: value for key, value in content.items() if key not in left_out}
        outlined = ranks.on_rank_zero(lambda: replicas.outline(shared))
        return {**content, **replicas.fill(outlined, shared or None, live, ranks)}

    def _restore(self, content: Mapping[str, Any], state: State, base_lr: float) -> Any:
        optimization = self._optimization
        optimization.drop_held()
        optimization.zero_grad()
        optimization.last_scale = None
        content = self._spread(content, state)
        then = stored.load(content["stability"])
        for model, key in ((self._model, "model"), (self._model_avg, "model_avg")):
            if model is not None and content.get(key):
                _load_weights(model, content[key])
        if optimization.scaling and content.get("grad_scaler"):
            optimization.scaler.load_state_dict(content["grad_scaler"])
        self._schedule.restore(
            content, now=state.history.base_lr, then=then.history.base_lr, new=base_lr
        )
        self._script.rewind(then.progress.step, content)
        where = (self._snapshots.exp_dir, content, f"step-{state.progress.step}")
        moved = self._ranks.on_rank_zero(lambda: patiently(lambda: exp_dir.set_aside(*where)))
        return then.progress, self._schedule.rates(base_lr), *moved


@torch.no_grad()
def _load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    """A module that was added later keeps its weights, as far as they are finite."""
    added = set(model.load_state_dict(weights, strict=False).missing_keys)
    for name, parameter in model.named_parameters():
        if name in added:
            parameter.nan_to_num_(0.0, 0.0, 0.0)
