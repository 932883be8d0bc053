"""A checkpoint's content, copied to the host so that training can go on while it is written."""

from __future__ import annotations

import io
import mmap
import pickle
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 64
"""Bytes, as torch's own allocator has it."""


class Staging:
    """Keeps its memory from one copy to the next, since new pages cost more than the copying.

    >>> weight, staging = torch.ones(2), Staging()
    >>> copy = staging.copy({"model": {"weight": weight}})
    >>> _ = weight.zero_()
    >>> copy, staging.bytes
    ({'model': {'weight': tensor([1., 1.])}}, 8)
    """

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self.bytes = 0
        """The size of the last copy's tensors."""

    def copy(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """A deep copy, which is good until the next one."""
        data = io.BytesIO()
        pickler = _Pickler(data)
        pickler.dump(content)
        sizes = [t.numel() * t.element_size() if fits(t, t) else 0 for t in pickler.tensors]
        starts = [0, *accumulate(-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes)]
        self.bytes = sum(sizes)
        if self._memory is None or len(self._memory) < starts[-1]:
            self.release()
            # Unlike the heap, this goes back to the system, and a forked loader never doubles it.
            self._memory = mmap.mmap(-1, max(starts[-1], 1))
        copies = [
            self._like(tensor, start).copy_(tensor) if size else tensor.to("cpu", copy=True)
            for tensor, start, size in zip(pickler.tensors, starts, sizes)
        ]
        return _Unpickler(data.getvalue(), copies).load()

    def release(self) -> None:
        """Give the memory back, once the last copy is dropped."""
        self._memory = None

    def _like(self, t: Tensor, start: int) -> Tensor:
        flat = torch.frombuffer(self._memory, dtype=t.dtype, count=t.numel(), offset=start)
        return flat.as_strided(t.shape, torch.empty_like(t, device="meta").stride())


def fits(target: Any, like: Tensor) -> bool:
    """Whether ``target`` is a tensor that can take the values of one like this, unchanged."""
    if not (torch.is_tensor(target) and target.layout == like.layout == torch.strided):
        return False
    return (target.shape, target.dtype) == (like.shape, like.dtype) and not like.is_quantized


class _Pickler(pickle.Pickler):
    """Leaves the tensors out, and lists them."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value.detach())
        return len(self.tensors) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, tensors: list[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._tensors = tensors

    def persistent_load(self, place: Any) -> Tensor:
        return self._tensors[place]
