"""Forward and backward on one rank, in as many pieces as memory requires."""

from __future__ import annotations

import contextlib
import gc
import math
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable, Protocol

import torch
from torch import Tensor, nn

from ...events import CutFault
from ..policy.thresholds import LIMITS
from ..step import add_info
from .batch import CutBatch
from .screen import Screen
from .tensors import BuffersAndRng, first_non_finite, total_norm

LossFn = Callable[[nn.Module, Any], Any]

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can'?t allocate memory|cannot allocate memory|not enough memory|bad_alloc"
    r"|_ALLOC_FAILED|ALLOCATION_FAILED|CUFFT_INTERNAL_ERROR|CUDNN_STATUS_NOT_SUPPORTED"
    r"|unable to find a valid cuDNN algorithm|unable to find an engine|cudaErrorMemoryAllocation"
    r"|failed to allocate|posix_memalign|could not create a primitive$",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this is a failed allocation, in any of torch's, cuDNN's or k2's wordings."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, (RuntimeError, OSError)) and bool(_OUT_OF_MEMORY.search(str(error)))


class Gradients(Protocol):
    """What a pass needs of whoever owns the gradients and the scaler."""

    device: torch.device
    parameters: list[Tensor]
    scaling: bool
    scale_back_off: float

    def scaled(self, value: Tensor) -> Tensor: ...

    def zero_grad(self) -> None: ...


@dataclass
class Pass:
    """What came of running the loss on some rows."""

    rows: Sequence[int]
    loss: Tensor | None = None
    info: Any = None
    error: Exception | None = None


class Forward:
    """Runs ``loss_fn`` on the bare module. Nothing here is a collective."""

    def __init__(
        self, model: nn.Module, gradients: Gradients, amp_dtype: torch.dtype | None, mean: bool
    ) -> None:
        self.model = model
        self.gradients = gradients
        self.device = gradients.device
        self.amp_dtype = None if amp_dtype == torch.float32 else amp_dtype
        self.mean = mean
        self.buffers = BuffersAndRng(model, self.device)
        self.screen = Screen()
        self.too_big: list[tuple[int, int]] = []
        """(rows, longest row) of pieces that ran out of memory; like ones are split at once."""
        self._one = torch.ones((), device=self.device)

    def begin(self, too_big: Sequence[tuple[int, int]]) -> None:
        """Mark the point that each retry of a new batch starts from."""
        self.too_big = list(too_big)
        self.buffers.mark()

    def run(
        self,
        batch: CutBatch,
        rows: Sequence[int],
        loss_fn: LossFn,
        *,
        backward: bool,
        amp: bool = True,
    ) -> Pass:
        """The loss of these rows, with its gradient left in ``.grad``. Errors are returned."""
        pieces = self._presplit(batch, rows) if rows else []
        while True:
            result = Pass(rows)
            for piece in pieces:
                try:
                    self._run_piece(batch, piece, loss_fn, result, backward, amp)
                except Exception as error:
                    # The traceback's frames hold the activations.
                    traceback.clear_frames(error.__traceback__)
                    result = Pass(rows, error=error)
                    break
            if result.error is None or not is_out_of_memory(result.error):
                return result
            self.undo(backward)
            gc.collect()
            torch.cuda.empty_cache()
            if len(piece) == 1:
                return result
            self.too_big.append(_size(batch, piece))
            pieces = [part for old in pieces for part in self._presplit(batch, old)]

    def undo(self, backward: bool = True) -> None:
        """Take back the last pass."""
        if backward:
            self.gradients.zero_grad()
        self.buffers.restore()

    def measure(self, result: Pass, backward: bool = True) -> Tensor:
        """Loss, scaled gradient norm, buffer norm and scale, on the device and not yet read."""
        loss = result.loss if result.loss is not None else torch.zeros((), device=self.device)
        parameters = self.gradients.parameters if backward else []
        gradients = [grad for p in parameters if (grad := p.grad) is not None]
        return torch.stack(
            [
                loss,
                total_norm(gradients, self.device),
                total_norm([t for _, t in self.buffers.watched()], self.device),
                self.gradients.scaled(self._one),
            ]
        )

    def flaw(self, raised: bool, loss: float, norm: float, buffers: float) -> CutFault | None:
        """What is wrong with a measured pass. Under a scaler, overflow is routine."""
        if raised:
            return CutFault.ERROR
        if not math.isfinite(loss):
            return CutFault.NON_FINITE_LOSS
        if not math.isfinite(buffers):
            return CutFault.NON_FINITE_BUFFER
        return (
            None if math.isfinite(norm) or self.gradients.scaling else CutFault.NON_FINITE_GRADIENT
        )

    def first_bad_gradient(self) -> str | None:
        """The parameter nearest the loss whose gradient is not finite."""
        named = reversed(list(self.model.named_parameters()))
        name = first_non_finite((name, p.grad) for name, p in named)
        return name and f"the gradient of {name}"

    def _run_piece(
        self,
        batch: CutBatch,
        piece: Sequence[int],
        loss_fn: LossFn,
        result: Pass,
        backward: bool,
        amp: bool,
    ) -> None:
        autocast: Any = contextlib.nullcontext()
        if self.amp_dtype is not None:
            autocast = torch.autocast(self.device.type, dtype=self.amp_dtype, enabled=amp)
        with autocast:
            out = loss_fn(self.model, batch.take(piece))
        loss, info = out if isinstance(out, tuple) and len(out) == 2 else (out, None)
        if not torch.is_tensor(loss) or loss.numel() != 1:
            got = f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss)
            raise TypeError(f"loss_fn must return one number as a tensor, or (that, info): {got}.")
        if self.mean and len(piece) < len(result.rows):
            loss = loss * (len(piece) / len(result.rows))
        if backward:
            self.gradients.scaled(loss).backward()
        value = loss.detach().reshape(()).to(self.device, torch.float32)
        result.loss = value if result.loss is None else result.loss + value
        result.info = add_info(result.info, info)

    def _presplit(self, batch: CutBatch, rows: Sequence[int]) -> list[Sequence[int]]:
        if len(rows) > 1 and self.too_big:
            count, longest = _size(batch, rows)
            for n, length in self.too_big:
                alike = max(length, longest) <= LIMITS.like_duration * min(length, longest)
                if alike and count * longest >= LIMITS.like_size * n * length:
                    half = count // 2
                    return self._presplit(batch, rows[:half]) + self._presplit(batch, rows[half:])
        return [rows]


def _size(batch: CutBatch, rows: Sequence[int]) -> tuple[int, int]:
    return len(rows), max(batch.lengths[row] for row in rows)
