"""Average gradients over the ranks."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...distributed import RankGroup, buckets, scatter

_BUCKETS_IN_FLIGHT = 4
"""Enough to keep the link busy, for 100 MB of device memory."""


@torch.no_grad()
def average_gradients(parameters: Sequence[Tensor], ranks: RankGroup) -> None:
    """Leave in ``.grad`` what DistributedDataParallel would; a missing gradient is zero."""
    gradients = []
    for p in parameters:
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        gradients.append(p.grad)
    flying: deque[tuple[Any, Tensor, list[Tensor]]] = deque()

    def land() -> None:
        work, flat, bucket = flying.popleft()
        work.wait()
        scatter(flat, bucket)

    for bucket in buckets(gradients):
        flat = torch.cat([g.reshape(-1) for g in bucket]).mul_(1 / ranks.world_size)
        work = dist.all_reduce(flat, group=ranks.process_group, async_op=True)
        flying.append((work, flat, bucket))
        if len(flying) == _BUCKETS_IN_FLIGHT:
            land()
    while flying:
        land()
