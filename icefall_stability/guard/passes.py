"""Forward and backward on one rank, in as many pieces as memory requires."""

from __future__ import annotations

import contextlib
import gc
import math
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor, nn

from .rows import Rows
from .step import add_info
from .tensors import Rewind, total_norm
from .update import Updater

LossFn = Callable[[nn.Module, Any], Any]

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can'?t allocate memory|cannot allocate memory|not enough memory|bad_alloc"
    r"|_ALLOC_FAILED|ALLOCATION_FAILED|CUFFT_INTERNAL_ERROR|CUDNN_STATUS_NOT_SUPPORTED"
    r"|unable to find a valid cuDNN algorithm|unable to find an engine|cudaErrorMemoryAllocation"
    r"|failed to allocate|posix_memalign|could not create a primitive$",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether this is a failed allocation, in any of torch's, cuDNN's or k2's wordings."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, (RuntimeError, OSError)) and bool(_OUT_OF_MEMORY.search(str(error)))


@dataclass
class Pass:
    """What came of running the loss on some rows."""

    rows: Sequence[int]
    loss: Tensor | None = None
    info: Any = None
    error: Exception | None = None


class Passes:
    """Runs ``loss_fn`` on the bare module. Nothing here is a collective."""

    def __init__(
        self, model: nn.Module, updater: Updater, amp_dtype: torch.dtype | None, mean: bool
    ) -> None:
        self.model = model
        self.updater = updater
        self.device = updater.device
        self.amp_dtype = None if amp_dtype == torch.float32 else amp_dtype
        self.mean = mean
        self.rewind = Rewind(model, self.device)
        self.too_big: list[tuple[int, int]] = []
        """(rows, longest row) of pieces that ran out of memory; like ones are split at once."""

    def run(
        self, batch: Rows, rows: Sequence[int], loss_fn: LossFn, *, backward: bool, amp: bool = True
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
            self.updater.zero_grad()
        self.rewind.restore()

    def measure(self, result: Pass, backward: bool = True) -> Tensor:
        """Loss, scaled gradient norm, buffer norm and scale, on the device and not yet read."""
        loss = result.loss if result.loss is not None else torch.zeros((), device=self.device)
        return torch.stack(
            [
                loss,
                total_norm(self.updater.gradients() if backward else [], self.device),
                total_norm([t for _, t in self.rewind.watched()], self.device),
                self.updater.scale(),
            ]
        )

    def flaw(self, raised: bool, loss: float, norm: float, buffers: float) -> str | None:
        """What is wrong with a measured pass. Under a scaler, overflow is routine."""
        if raised:
            return "error"
        if not math.isfinite(loss):
            return "non_finite_loss"
        if not math.isfinite(buffers):
            return "non_finite_buffer"
        return None if math.isfinite(norm) or self.updater.scaling else "non_finite_gradient"

    def _run_piece(
        self,
        batch: Rows,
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
            self.updater.backward(loss)
        value = loss.detach().reshape(()).to(self.device, torch.float32)
        result.loss = value if result.loss is None else result.loss + value
        result.info = add_info(result.info, info)

    def _presplit(self, batch: Rows, rows: Sequence[int]) -> list[Sequence[int]]:
        if len(rows) > 1 and self.too_big:
            count, longest = _size(batch, rows)
            for n, length in self.too_big:
                alike = length <= 1.5 * longest and longest <= 1.5 * length
                if alike and count * longest >= 0.9 * n * length:
                    half = count // 2
                    return self._presplit(batch, rows[:half]) + self._presplit(batch, rows[half:])
        return [rows]


def _size(batch: Rows, rows: Sequence[int]) -> tuple[int, int]:
    return len(rows), max(batch.lengths[row] for row in rows)
