"""Take a model out of its wrappers, and refuse what the guard cannot look after."""

from __future__ import annotations

import logging
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...err import InputError
from ..config import GuardConfig


def unwrapped(model: nn.Module) -> tuple[nn.Module, nn.Module | None, Any]:
    """The module inside DistributedDataParallel; that module compiled, if ``torch.compile`` was
    around the wrapper; and the wrapper's process group."""
    inner = getattr(model, "_orig_mod", model)
    if not isinstance(inner, DistributedDataParallel):
        return model, None, None
    compiled = None if inner is model else type(model)(inner.module, model.dynamo_ctx)
    return inner.module, compiled, inner.process_group


def check_optimizer(optimizer: Any, config: GuardConfig) -> None:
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


def check_model(model: nn.Module, world_size: int) -> None:
    for name, module in model.named_modules():
        kinds = {cls.__name__ for cls in type(module).__mro__}
        if kinds & {"FullyShardedDataParallel", "FSDPModule"}:
            fix = "Use DistributedDataParallel, or check_grad_scale without the guard"
        elif "DistributedDataParallel" in kinds and world_size > 1:
            fix = "Wrap the whole model in it, not a part"
        elif world_size > 1 and "SyncBatchNorm" in kinds:
            fix = "Use plain BatchNorm, or check_grad_scale without the guard"
        else:
            continue
        raise InputError(
            f"The forward pass of {name or 'the model'} ({type(module).__name__}) is a collective, "
            f"so a rank that retries a batch alone would hang the others. {fix}."
        )
