"""The user's objects, as a checkpoint holds them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn

from ...checkpoint.io import collect
from .. import state as stored
from ..policy.state import State
from ..script import Script
from .optimization import Optimization
from .schedules import Schedule


class TrainingState:
    """Collects the model, its average, the optimizer, the scheduler, the scaler and ``params``."""

    def __init__(
        self,
        model: nn.Module,
        model_avg: nn.Module | None,
        optimization: Optimization,
        schedule: Schedule,
        script: Script,
    ) -> None:
        self._model = model
        self._model_avg = model_avg
        self._optimization = optimization
        self._schedule = schedule
        self._script = script

    def collect(self, state: State) -> dict[str, Any]:
        """An icefall checkpoint without a sampler. Its tensors alias the live ones."""
        ours = {"batch_idx_train": state.progress.step, "stability": stored.dump(state)}
        parts = (self._schedule.optimizer, self._schedule.scheduler, self._optimization.scaler)
        params = {**self._script.plain_entries(), **ours}
        return collect(self._model, self._model_avg, params, *parts, sampler=None)

    def restore(self, snapshot: Mapping[str, Any], then: State, *, now: float, new: float) -> None:
        """Return to a snapshot whose state is ``then``, going from the rate ``now`` to ``new``."""
        optimization = self._optimization
        optimization.drop_held()
        optimization.zero_grad()
        self._model.load_state_dict(snapshot["model"])
        if self._model_avg is not None and "model_avg" in snapshot:
            self._model_avg.load_state_dict(snapshot["model_avg"])
        if optimization.scaling and snapshot["grad_scaler"]:
            optimization.scaler.load_state_dict(snapshot["grad_scaler"])
        self._schedule.restore(snapshot, now=now, then=then.history.base_lr, new=new)
        self._script.rewind(then.progress.step, snapshot)
