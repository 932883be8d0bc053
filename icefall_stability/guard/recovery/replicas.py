"""Bring a checkpoint from rank 0's host into every rank's own tensors, one tensor at a time."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from ...checkpoint.staging import fits
from ...distributed import RankGroup

_SMALL = 256
"""Elements: such a tensor travels with the numbers and the names, not in a message of its own."""


def outline(value: Any) -> Any:
    """The same containers, with only the shape and the type of each large tensor."""
    if type(value) is Tensor and value.numel() > _SMALL and fits(value, value):
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    if isinstance(value, dict):
        value = copy.copy(value)  # a state dict also has its modules' versions
        value.update({key: outline(item) for key, item in value.items()})
    return value


@torch.no_grad()
def fill(outlined: Any, source: Any, live: Any, ranks: RankGroup) -> Any:
    """Put values in the outline's place. All ranks must call.

    Args:
      source: What was outlined, on rank 0.
      live: This rank's present state, in the same layout. Its tensors are overwritten and used
        wherever they fit, so that neither the host nor the device needs room for a second set.
    """
    if isinstance(outlined, dict):
        filled, own = copy.copy(outlined), live if isinstance(live, dict) else {}
        for key, item in outlined.items():
            filled[key] = fill(item, source and source[key], own.get(key), ranks)
        return filled
    if not (torch.is_tensor(outlined) and outlined.is_meta):
        return outlined
    if fits(live, outlined):
        target = live if source is None else live.copy_(source)
    else:
        target = torch.empty_like(outlined, device="cpu") if source is None else source
    ranks.broadcast([target])
    return target
