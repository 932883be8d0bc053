"""The parts of one training run, as the guard's modules share them."""

from __future__ import annotations

import logging
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from ..checkpoint.io import unwrap
from ..err import InputError, as_mapping, rate_key
from .config import GuardConfig
from .incidents import Incidents
from .passes import Passes
from .quarantine import FILENAME, Quarantine
from .ranks import Ranks
from .rates import Rates
from .state import Ledger, State
from .store import Store
from .update import Updater


class Run:
    """The user's objects, the guard's state, and its files."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        scheduler: Any,
        scaler: Any,
        exp_dir: Path,
        params: Any,
        model_avg: nn.Module | None,
        amp_dtype: torch.dtype | None,
        config: GuardConfig,
    ) -> None:
        self.model = unwrap(model)
        _check_optimizer(optimizer, config)
        group = getattr(model, "process_group", None) if model is not self.model else None
        self.ranks = Ranks(optimizer.param_groups[0]["params"][0].device, group)
        _check_model(self.model, self.ranks.world_size)
        self.scaler = scaler
        self.model_avg = model_avg
        self.config = config
        self.params = cast(MutableMapping[str, Any], as_mapping(params))
        self.rates = Rates(optimizer, scheduler)
        self.updater = Updater(self.model, optimizer, scaler, self.ranks, config)
        self.passes = Passes(self.model, self.updater, amp_dtype, config.loss_reduction == "mean")
        self.store = Store(exp_dir)
        leader = self.ranks.rank == 0
        self.quarantine = Quarantine(self.store.folder / FILENAME if leader else None)
        self._incidents = Incidents(self.store.folder / "incidents.jsonl" if leader else None)

        self.rate_key = rate_key(self.params)
        self.asked_lr = self.params[self.rate_key] if self.rate_key else self.rates.guess_base_lr()
        if not self.asked_lr > 0:
            raise InputError(f"The learning rate is {self.asked_lr}; give a positive one.")
        self.state = State(Ledger(self.asked_lr, self.asked_lr, self.asked_lr))
        self.state.anchor = self.rates.stock_anchor(self.asked_lr, {}, None)
        self.last_counter: int | None = None
        """``batch_idx_train`` as last seen. If the script does not raise it, the guard counts."""
        self.state.progress.step = self.params.get("batch_idx_train", 0)

    def record(self, kind: str, message: str, **details: Any) -> None:
        """An incident at the present step."""
        step = details.pop("step", self.state.progress.step)
        self._incidents.record(kind, message, step, self.params.get("cur_epoch"), **details)

    def publish(self) -> dict[str, Any]:
        """Bring ``params["stability"]`` up to date: the recipe may save it at any time."""
        self.params["stability"] = self.state.dump(self.quarantine.notes)
        return self.params["stability"]

    def snapshot_is_gone(self) -> bool:
        """Whether the newest snapshot is missing. Only rank 0 can tell."""
        taken = self.state.snapshots
        return not (taken and self.store.exists(self.store.path(self.state.ledger.run, taken[-1])))

    def note_rates(self) -> None:
        """Remember where the rates stand, to compare after a restart."""
        state, rates = self.state, self.rates
        state.anchor = rates.undecayed() / state.ledger.base_lr
        state.last_lr = rates.current() / state.ledger.base_lr
        state.had_moments = bool(rates.optimizer.state)


def _check_optimizer(optimizer: Any, config: GuardConfig) -> None:
    if isinstance(optimizer, (list, tuple, dict)):
        raise InputError(
            "The guard takes one optimizer, since one decision covers the whole step. Merge "
            "them into parameter groups, or (for a GAN) use check_grad_scale without the guard."
        )
    kind = type(optimizer).__name__
    if not isinstance(optimizer, torch.optim.Optimizer) or kind in (
        "ZeroRedundancyOptimizer",
        "LBFGS",
    ):
        raise InputError(
            f"The guard cannot snapshot and step a {kind}. Pass a torch.optim.Optimizer whose "
            "state is whole on each rank, and its schedule as `scheduler`."
        )
    clips = config.clip_norm or config.clip_running
    if clips and optimizer.param_groups[0].get("clipping_scale"):
        logging.warning(f"{kind} clips by itself; clip_norm and clip_running add a second clipper.")


def _check_model(model: nn.Module, world_size: int) -> None:
    for name, module in model.named_modules():
        kinds = {cls.__name__ for cls in type(module).__mro__}
        if kinds & {"FullyShardedDataParallel", "FSDPModule"}:
            fix = "Use DistributedDataParallel, or check_grad_scale without the guard"
        elif world_size > 1 and "SyncBatchNorm" in kinds:
            fix = "Use plain BatchNorm, or check_grad_scale without the guard"
        else:
            continue
        raise InputError(
            f"The forward pass of {name or 'the model'} ({type(module).__name__}) is a collective, "
            f"so a rank that retries a batch alone would hang the others. {fix}."
        )
