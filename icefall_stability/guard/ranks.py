"""Agreement between ranks. Every method is a collective, and free on a single rank."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from typing import Any, Callable, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")

_BUCKET_BYTES = 25 * 2**20
_BUCKETS_IN_FLIGHT = 4


class Ranks:
    """The process group, or just this process."""

    def __init__(self, device: torch.device, group: Any = None) -> None:
        active = dist.is_available() and dist.is_initialized()
        self.device = device
        self.rank = dist.get_rank(group) if active else 0
        self.world_size = dist.get_world_size(group) if active else 1
        self._group = group
        self._leader = dist.get_global_rank(group, 0) if active and group is not None else 0

    def exchange(
        self, measured: Tensor, known: Sequence[float], flags: Callable[[], list[bool]] = list
    ) -> tuple[list[list[float]], list[bool] | None]:
        """Every rank's numbers, in one read of the device.

        Args:
          measured: Numbers on the device.
          known: Numbers that the host has already.
          flags: Makes marks that are combined with "or". Not called on a single rank.
        """
        if self.world_size == 1:
            return [[*measured.tolist(), *known]], None
        width = len(measured) + len(known)
        table, own = width * self.world_size, width * self.rank
        values = [0.0] * table + [*flags()]
        values[own + len(measured) : own + width] = known
        shared = torch.tensor(values, dtype=torch.float64).to(self.device, non_blocking=True)
        shared[own : own + len(measured)] = measured
        dist.all_reduce(shared, group=self._group)
        values = shared.tolist()
        rows = [values[at : at + width] for at in range(0, table, width)]
        return rows, [value > 0 for value in values[table:]]

    def gather(self, value: T) -> list[T]:
        """Every rank's object."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            with self._on_device():
                dist.all_gather_object(values, value, group=self._group)
        return values

    def from_leader(self, make: Callable[[], T]) -> T:
        """Call ``make`` on rank 0; all ranks get its result, or all raise its error."""
        if self.world_size == 1:
            return make()
        outcome: tuple[Any, Exception | None] = (None, None)
        if self.rank == 0:
            try:
                outcome = (make(), None)
            except Exception as error:
                outcome = (None, error)
        # In pieces, since NCCL passes them through GPU memory and a snapshot is large.
        data, received = pickle.dumps(outcome), bytearray()
        while True:
            piece = [data[len(received) : len(received) + _BUCKET_BYTES]]
            with self._on_device():
                dist.broadcast_object_list(piece, src=self._leader, group=self._group)
            received += piece[0]
            if len(piece[0]) < _BUCKET_BYTES:
                break
        result, failure = outcome if self.rank == 0 else pickle.loads(received)
        if failure is not None:
            raise failure
        return result

    @torch.no_grad()
    def copy_from_leader(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite the tensors with rank 0's."""
        if self.world_size == 1:
            return
        for bucket in _buckets(tensors):
            flat = torch.cat([t.reshape(-1) for t in bucket])
            dist.broadcast(flat, src=self._leader, group=self._group)
            if self.rank != 0:
                _scatter(flat, bucket)

    @torch.no_grad()
    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Leave in ``.grad`` what DistributedDataParallel would; a missing gradient is zero."""
        if self.world_size == 1:
            return
        gradients = []
        for p in parameters:
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
            gradients.append(p.grad)
        flying: list[tuple[Any, Tensor, list[Tensor]]] = []

        def land() -> None:
            work, flat, bucket = flying.pop(0)
            work.wait()
            _scatter(flat, bucket)

        for bucket in _buckets(gradients):
            flat = torch.cat([g.reshape(-1) for g in bucket]).mul_(1 / self.world_size)
            flying.append((dist.all_reduce(flat, group=self._group, async_op=True), flat, bucket))
            if len(flying) == _BUCKETS_IN_FLIGHT:
                land()
        while flying:
            land()

    def _on_device(self) -> Any:
        # NCCL sends objects through the current device.
        cuda = self.device.type == "cuda"
        return torch.cuda.device(self.device) if cuda else contextlib.nullcontext()


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    kinds: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor)
    for alike in kinds.values():
        bucket, size = [], 0
        for tensor in alike:
            bucket.append(tensor)
            size += tensor.numel() * tensor.element_size()
            if size >= _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
        if bucket:
            yield bucket


def _scatter(flat: Tensor, bucket: Sequence[Tensor]) -> None:
    for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket])):
        tensor.copy_(part.view_as(tensor))
