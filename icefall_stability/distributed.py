"""What ranks tell each other."""

from __future__ import annotations

import contextlib
import math
import os
import pickle
import socket
from collections.abc import Iterator, Sequence
from typing import Any, Callable, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

BUCKET_BYTES = 25 * 2**20
"""The most that is sent at once, since NCCL passes it through GPU memory. DDP's own default."""


class RankGroup:
    """The process group, or just this process.

    Its methods are collectives, which all ranks must call. On a single rank they cost nothing.

    Args:
      device: This rank's device. NCCL sends objects through it, or else through the current one.
      group: A process group other than the default one.

    >>> ranks = RankGroup()
    >>> ranks.gather(ranks.rank), ranks.on_rank_zero(lambda: "read once")
    ([0], 'read once')
    """

    def __init__(self, device: torch.device | None = None, group: Any = None) -> None:
        active = dist.is_available() and dist.is_initialized()
        self.rank: int = dist.get_rank(group) if active else 0
        self.world_size: int = dist.get_world_size(group) if active else 1
        self.process_group = group
        self._device = device or torch.device("cpu")

    def whereabouts(self) -> str:
        """This rank, with its host and device. This is no collective."""
        return f"rank {self.rank} (host {socket.gethostname()}, device {self._device})"

    def timeout(self) -> float:
        """The seconds for which a collective waits. This is no collective either."""
        if self.world_size == 1:
            return math.inf
        try:
            group: Any = self.process_group or dist.group.WORLD
            backend = group._get_backend(self._device) if hasattr(group, "_get_backend") else group
            return backend.options._timeout.total_seconds()
        except (AttributeError, RuntimeError):  # torch has no public way to ask
            return dist.default_pg_timeout.total_seconds()

    def gather(self, value: T) -> list[T]:
        """Every rank's object, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with self._on_device():
                dist.all_gather_object(values, value, group=self.process_group)
        return values

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Call ``work`` on rank 0. All ranks get its result, or all raise its error."""
        return self.on_rank(0, work)

    def on_rank(self, rank: int, work: Callable[[], T]) -> T:
        """:meth:`on_rank_zero` for any rank."""
        if self.world_size == 1:
            return work()
        outcome: tuple[Any, Exception | None] = (None, None)
        if self.rank == rank:
            try:
                outcome = (work(), None)
            except Exception as error:
                outcome = (None, error)
        data, received = pickle.dumps(outcome), bytearray()
        while True:
            piece = [data[len(received) : len(received) + BUCKET_BYTES]]
            with self._on_device():
                dist.broadcast_object_list(piece, src=self._global(rank), group=self.process_group)
            received += piece[0]
            if len(piece[0]) < BUCKET_BYTES:
                break
        result, failure = outcome if self.rank == rank else pickle.loads(received)
        if failure is not None:
            raise failure
        return result

    @torch.no_grad()
    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors with rank 0's, through a buffer of one bucket."""
        if self.world_size == 1:
            return
        for bucket in buckets(tensors):
            in_place = len(bucket) == 1 and bucket[0].is_contiguous()
            flat = bucket[0].view(-1) if in_place else torch.cat([t.reshape(-1) for t in bucket])
            for piece in flat.split(BUCKET_BYTES // flat.element_size()):
                sent = piece if piece.device.type != "cpu" else piece.to(self._device)
                dist.broadcast(sent, src=self._global(0), group=self.process_group)
                if self.rank != 0 and sent is not piece:
                    piece.copy_(sent)
            if self.rank != 0 and not in_place:
                scatter(flat, bucket)

    def exchange(self, measured: Tensor, known: Sequence[float] = ()) -> list[list[float]]:
        """Every rank's numbers, for one read of the device.

        Args:
          measured: Numbers on the device.
          known: Numbers that the host has already. They follow the others.
        """
        if self.world_size == 1:
            return [[*measured.tolist(), *known]]
        table = torch.zeros(self.world_size, len(measured) + len(known), dtype=torch.float64)
        table[self.rank, len(measured) :] = torch.tensor(known, dtype=torch.float64)
        table = table.to(measured.device, non_blocking=True)
        table[self.rank, : len(measured)] = measured
        dist.all_reduce(table, group=self.process_group)
        return table.tolist()

    def _global(self, rank: int) -> int:
        group = self.process_group
        return rank if group is None else dist.get_global_rank(group, rank)

    def _on_device(self) -> Any:
        select = getattr(getattr(torch, self._device.type, None), "device", None)
        return select(self._device) if select else contextlib.nullcontext()


def buckets(tensors: Sequence[Tensor], first_bytes: int = BUCKET_BYTES) -> Iterator[list[Tensor]]:
    """Runs of tensors of one type and device. Their size doubles up to about ``BUCKET_BYTES``."""
    kinds: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    for alike in kinds.values():
        bucket, size, limit = [], 0, first_bytes
        for tensor in alike:
            bucket.append(tensor)
            size += tensor.numel() * tensor.element_size()
            if size >= limit:
                yield bucket
                bucket, size, limit = [], 0, min(2 * limit, BUCKET_BYTES)
        if bucket:
            yield bucket


def own_gpu() -> torch.device | None:
    """This rank's GPU under NCCL, for a caller that has no tensor to go by.

    icefall's ``setup_dist(use_ddp_launch=True)`` does not call ``set_device``. Every rank's current
    device is then GPU 0, and NCCL refuses ranks that share one.
    """
    if not (dist.is_available() and dist.is_initialized() and dist.get_backend() == "nccl"):
        return None
    local_rank = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
    return torch.device("cuda", torch.cuda.current_device() or local_rank)


def scatter(flat: Tensor, bucket: Sequence[Tensor]) -> None:
    """Copy a concatenation back into its parts."""
    for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket])):
        tensor.copy_(part.view_as(tensor))
