"""Save the script's objects as a checkpoint's content, and put them back to one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...checkpoint.io import collect
from ..compute.optimizer import Optimizer
from ..compute.schedule import Schedule
from ..run import Run
from ..state import State
from . import replicas


class Restorer:
    """Rollbacks and restarts both go through here."""

    def __init__(
        self,
        *,
        run: Run,
        model: nn.Module,
        model_avg: nn.Module | None,
        optimizer: Optimizer,
        schedule: Schedule,
        extra_state: Mapping[str, Any],
    ) -> None:
        self._run = run
        self._model = model
        self._model_avg = model_avg
        self._optimizer = optimizer
        self._schedule = schedule
        self._extra_state = extra_state

    def collect(self, state: State, *more_types: type) -> dict[str, Any]:
        """A checkpoint in icefall's layout, with no sampler. Its tensors alias the live ones.

        Args:
          more_types: Entries of ``params`` of these types are kept too, beside the plain ones.
        """
        params = self._run.params.plain_entries(*more_types)
        params.update(batch_idx_train=state.progress.step, stability=state.as_dict())
        params.update({key: owner.state_dict() for key, owner in self._extra_state.items()})
        return collect(
            model=self._model,
            model_avg=self._model_avg,
            params=params,
            optimizer=self._schedule.optimizer,
            scheduler=self._schedule.scheduler,
            scaler=self._optimizer.scaler,
            sampler=None,
        )

    def spread(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """Rank 0's checkpoint on every rank. All ranks must call, the others with ``{}``.

        Large tensors go straight into the live ones, so :meth:`load` must follow.
        """
        ranks, live = self._run.ranks, self.collect(self._run.state)
        others_average = any(ranks.gather(self._model_avg is not None)[1:])  # not in icefall
        shared = {k: v for k, v in content.items() if k != "model_avg" or others_average}
        outlined = ranks.on_rank_zero(lambda: replicas.outline(shared))
        return {**content, **replicas.fill(outlined, shared or None, live, ranks)}

    def load(self, content: Mapping[str, Any]) -> list[str]:
        """Load the models, the optimizer, the scheduler and the scaler.

        Returns:
          The names of the checkpoint's weights for which the model has no place.
        """
        optimizer, unknown = self._optimizer, []
        optimizer.drop_held()
        optimizer.zero_grad()
        optimizer.last_scale = None
        for model, key in ((self._model, "model"), (self._model_avg, "model_avg")):
            if model is not None and content.get(key):
                unknown += _load_weights(model, content[key])
        if optimizer.scaling and content.get("grad_scaler"):
            optimizer.scaler.load_state_dict(content["grad_scaler"])
        self._schedule.load(content)
        return unknown

    def load_extra_state(self, content: Mapping[str, Any]) -> None:
        """For a restart. A rollback leaves the script's own state alone, as it does the loader."""
        for key, owner in self._extra_state.items():
            if key in content:
                owner.load_state_dict(content[key])


@torch.no_grad()
def _load_weights(model: nn.Module, weights: Mapping[str, Any]) -> list[str]:
    """A module that the checkpoint lacks, as it was frozen or added later, keeps its weights as
    far as they are finite."""
    result = model.load_state_dict(weights, strict=False)
    missing = set(result.missing_keys)
    for name, parameter in model.named_parameters():
        if name in missing:
            parameter.nan_to_num_(0.0, 0.0, 0.0)
    return list(result.unexpected_keys)
