"""Give ``loss_fn`` the batch's own memory, and copy a tensor only when it is about to be changed.

A copy of every batch would unpin it and keep a GPU waiting. torch's own copy-on-write storage
takes neither pinned memory nor the shared memory that a DataLoader's workers send.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .batch import map_tensors

_MAY_WRITE = re.compile(
    r".*[^_]_(\..*)?|__i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)__"
    r"|__(set|setitem|array|dlpack|reduce_ex|deepcopy)__|numpy|.*storage"
)
"""torch's names for what changes its first argument, or lets that memory out of torch's sight."""
_MOST_ROWS = 4096
"""A number for each cut, such as the lengths, is quicker to copy than to watch."""


class Lender:
    """TorchScript and native code write unseen. So the first batch is lent as it is, against a
    spare copy, and a ``loss_fn`` that has changed it gets copies from then on."""

    def __init__(self) -> None:
        self.copies = False
        self._is_first = True

    @contextlib.contextmanager
    def lending(self, batch: Any) -> Iterator[Any]:
        """Yields the batch in containers of its own. Changes to that leave ``batch`` as it is."""
        loans: list[_Loan] = []
        copies = self.copies or _has_compiled()

        def lend(tensor: Tensor) -> Tensor:
            plain = type(tensor) is Tensor and tensor.layout == torch.strided
            plain = plain and not (tensor.requires_grad or tensor.is_inference())
            if copies or not (plain and tensor.numel() and tensor.is_contiguous()):
                return tensor.clone()
            if tensor.dim() < 2 and tensor.numel() <= _MOST_ROWS and not tensor.is_pinned():
                return tensor.clone()
            loans.append(_Loan(tensor, with_spare=self._is_first))
            return tensor.detach() if self._is_first else loans[-1].cover(tensor.detach())

        try:
            yield map_tensors(batch, lend)
        finally:
            self._is_first = False
            for loan in loans:
                self.copies |= loan.end()


def _has_compiled() -> bool:
    """``torch.compile`` cannot trace a lent tensor, and may be given any part of the batch."""
    return any(getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).values())


class _Loan:
    """One tensor, and all the views that have been taken of it."""

    def __init__(self, tensor: Tensor, with_spare: bool) -> None:
        self._tensor, self._version = tensor, tensor._version
        self._spare = tensor.clone() if with_spare else None
        start = tensor.data_ptr()
        self._memory = range(start, start + tensor.numel() * tensor.element_size())
        self._views: list[Tensor] = []

    def holds(self, tensor: Tensor) -> bool:
        return tensor.device == self._tensor.device and tensor.data_ptr() in self._memory

    def cover(self, view: Any) -> Tensor:
        view.loan, view.__class__ = self, Lent
        self._views.append(view)
        return view

    def move_to_a_copy(self) -> None:
        views, copy = self._uncover(), self._tensor.clone().view(-1)
        for view in views:
            offset = (view.data_ptr() - self._memory.start) // view.element_size()
            view.data = copy.view(view.dtype).as_strided(view.shape, view.stride(), offset)

    def end(self) -> bool:
        """Returns whether the tensor was written to unseen."""
        changed = bool(self._uncover()) and self._tensor._version != self._version
        if self._spare is not None:
            if changed := not torch.equal(self._tensor, self._spare):
                self._tensor.copy_(self._spare)
        elif changed:
            logging.warning(
                "Stability guard: compiled or native code has changed this batch in place, so a "
                "retry or an audit of it sees that change. Later batches are copied first."
            )
        return changed

    def _uncover(self) -> list[Tensor]:
        views, self._views = self._views, []
        for view in views:
            view.__class__ = Tensor
            del vars(view)["loan"]
        return views


class Lent(Tensor):
    """A view of a batch's tensor, for one pass. What is computed from it is a plain tensor."""

    loan: _Loan

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("inplace") or _may_write(getattr(func, "__name__", "")):
            _move(args[:1] or [*kwargs.values()])
        if "out" in kwargs:
            _move([kwargs["out"]])
        result = Tensor.__torch_function__(func, (), args, kwargs)
        for value in result if isinstance(result, (list, tuple)) else [result]:
            if type(value) is Tensor and value.layout == torch.strided:
                for loan in _loans([*args, *kwargs.values()]):
                    if loan.holds(value):
                        loan.cover(value)
                        break
        return result


@functools.cache
def _may_write(name: str) -> bool:
    return bool(_MAY_WRITE.fullmatch(name))


def _move(values: Sequence[Any]) -> None:
    for loan in set(_loans(values)):
        loan.move_to_a_copy()


def _loans(values: Sequence[Any]) -> Iterator[_Loan]:
    for value in values:
        if type(value) is Lent:
            yield value.loan
        elif isinstance(value, (list, tuple)):
            yield from _loans(value)
