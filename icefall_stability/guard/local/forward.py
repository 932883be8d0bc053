"""Forward and backward on one rank, in as many pieces as memory requires."""

from __future__ import annotations

import contextlib
import gc
import math
import re
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Callable, Protocol

import torch
from torch import Tensor, nn

from ...events import CutFault
from ..config import GuardConfig
from ..policy.state import Precision
from ..policy.thresholds import LIMITS
from ..step import add_info
from .batch import CutBatch
from .loan import Lender
from .precision import has_bf16, running_in
from .screen import Screen
from .tensors import BuffersAndRng, backend, first_non_finite, total_norm

LossFn = Callable[[nn.Module, Any], Any]

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can'?t allocate memory|cannot allocate memory|not enough memory|bad_alloc"
    r"|_ALLOC_FAILED|ALLOCATION_FAILED|cudaErrorMemoryAllocation|OUT_OF_(DEVICE|HOST)_MEMORY"
    r"|failed to allocate|posix_memalign",
    re.IGNORECASE,
)
_PERHAPS_TOO_BIG = re.compile(
    r"CUDNN_STATUS_NOT_SUPPORTED|unable to find a valid cuDNN algorithm|unable to find an engine"
    r"|CUFFT_INTERNAL_ERROR|could not create a primitive$",
    re.IGNORECASE,
)
"""These are said of a workspace that did not fit, but also of a shape or a type that the library
does not take. They count as a lack of memory only if smaller pieces work."""


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether this is a failed allocation, in any of torch's, cuDNN's or k2's clear wordings."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    return isinstance(error, (RuntimeError, OSError)) and bool(_OUT_OF_MEMORY.search(str(error)))


class Sender(Protocol):
    """What a step needs of whoever sends the gradients to the other ranks."""

    intact: bool

    def sending(self) -> contextlib.AbstractContextManager[None]: ...

    def send_rest(self) -> None: ...

    def agree(self, intact_on_all: bool) -> None: ...

    def end_of_data(self) -> None: ...


class Gradients(Protocol):
    """What a pass needs of whoever owns the gradients and the scaler."""

    device: torch.device
    parameters: list[Tensor]
    scaling: bool
    scale_back_off: float
    last_scale: float | None

    @property
    def reducer(self) -> Sender: ...

    def norms(self, scale: Tensor) -> Tensor: ...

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
        self,
        model: nn.Module,
        gradients: Gradients,
        amp_dtype: torch.dtype | None,
        config: GuardConfig,
        compiled: nn.Module | None = None,
    ) -> None:
        self.model = model
        self._called = model if compiled is None else compiled
        self.lender = Lender()
        self.gradients = gradients
        self.device = gradients.device
        self.amp_dtype = None if amp_dtype == torch.float32 else amp_dtype
        self.uses_half = self.amp_dtype is not None or gradients.scaling
        """A scaler without ``amp_dtype`` is the sign of an autocast inside ``loss_fn``."""
        self.may_change_precision = config.change_precision
        self.mean = config.loss_reduction == "mean"
        self.buffers = BuffersAndRng(model, self.device)
        self.screen = Screen()
        self.precision = Precision()
        self.too_big: list[tuple[int, int]] = []
        """(rows, longest row) of pieces that ran out of memory; like ones are split at once."""
        self.first_error: Exception | None = None
        """Of this step. On a device that it has killed, all later ones say less."""
        self._one = torch.ones((), device=self.device)
        self._zero = torch.zeros((), device=self.device)

    def begin(self, too_big: Sequence[tuple[int, int]], precision: Precision) -> None:
        """Mark the point that each retry of a new batch starts from."""
        self.too_big, self.precision, self.first_error = list(too_big), precision, None
        self.buffers.mark()

    def could_use_bf16(self) -> bool:
        in_bf16 = self.precision.bf16 or self.amp_dtype == torch.bfloat16
        return not in_bf16 and has_bf16(self.device)

    def run(
        self,
        batch: CutBatch,
        rows: Sequence[int],
        loss_fn: LossFn,
        *,
        backward: bool,
        autocast: bool = True,
        fp32: bool = False,
        first_try: bool = False,
        splits: bool = True,
    ) -> Pass:
        """The loss of these rows, with its gradient left in ``.grad``. Errors are returned.

        Args:
          autocast: Whether to apply ``amp_dtype``.
          fp32: Also override an autocast that is inside ``loss_fn``.
          first_try: This is the pass of a healthy step. The batch is lent, not copied, and the
            gradient is sent to the other ranks as it comes.
          splits: Whether to go on in pieces after running out of memory.
        """
        # Only a training pass in the run's own precision says what will fit next time.
        too_big = self.too_big if backward and not fp32 else list(self.too_big)
        pieces, known = _split(batch, rows, too_big) if rows else [], len(too_big)
        while True:
            result = Pass(rows)
            for piece in pieces:
                try:
                    with contextlib.ExitStack() as stack:
                        if first_try and len(piece) == len(batch):
                            part = stack.enter_context(self.lender.lending(batch.batch))
                        else:
                            part = batch.take(piece)
                        with self._precision(autocast, fp32):
                            out = loss_fn(self._called, part)
                        if first_try and piece is pieces[-1]:
                            stack.enter_context(self.gradients.reducer.sending())
                        self._add(out, len(piece), result, backward)
                except Exception as error:
                    # The traceback's frames hold the activations.
                    traceback.clear_frames(error.__traceback__)
                    result = Pass(rows, error=error)
                    self.first_error = self.first_error or error
                    break
                finally:
                    out = part = None
            surely = is_out_of_memory(result.error)
            perhaps = isinstance(result.error, RuntimeError) and not surely
            if not splits or not (
                surely or (perhaps and _PERHAPS_TOO_BIG.search(str(result.error)))
            ):
                return result
            self.undo(backward)
            gc.collect()
            if hasattr(backend(self.device), "empty_cache"):
                backend(self.device).empty_cache()
            if len(piece) == 1:
                if not surely:
                    del too_big[known:]
                return result
            too_big.append(_size(batch, piece))
            pieces = [part for old in pieces for part in _split(batch, old, too_big)]

    def undo(self, backward: bool = True) -> None:
        """Take back the last pass."""
        if backward:
            self.gradients.zero_grad()
        self.buffers.restore()

    def measure(self, result: Pass, backward: bool = True) -> Tensor:
        """On the device and not yet read: the loss, the unscaled gradient norm, the buffers' norm,
        the scale, and the norm of the first gradient."""
        scale = self.gradients.scaled(self._one)
        each = self.gradients.norms(scale) if backward else self._zero[None]
        buffers = [t for _, t in self.buffers.watched()]
        return torch.stack(
            [
                self._zero if result.loss is None else result.loss,
                torch.linalg.vector_norm(each),
                total_norm(buffers, self.device) if buffers else self._zero,
                scale,
                each[0],
            ]
        )

    def flaw(
        self, raised: bool, loss: float, norm: float, buffers: float, scale: float
    ) -> CutFault | None:
        """What is wrong with a measured pass. An overflow is routine at a scaler's usual scales."""
        if raised:
            return CutFault.ERROR
        if not math.isfinite(loss):
            return CutFault.NON_FINITE_LOSS
        if not math.isfinite(buffers):
            return CutFault.NON_FINITE_BUFFER
        routine = self.gradients.scaling and scale > LIMITS.small_scale
        return None if math.isfinite(norm) or routine else CutFault.NON_FINITE_GRADIENT

    def flaw_of(self, result: Pass, backward: bool = True) -> CutFault | None:
        """Measure and judge, which reads the device."""
        return self.flaw(result.error is not None, *self.measure(result, backward).tolist()[:4])

    def device_is_dead(self) -> bool:
        """As after a device-side assert, when even the simplest call fails."""
        try:
            float(self._one + self._one)
        except RuntimeError as error:
            return not is_out_of_memory(error)
        return False

    def first_bad_gradient(self) -> str | None:
        """The parameter nearest the loss whose gradient is not finite."""
        named = reversed(list(self.model.named_parameters()))
        name = first_non_finite((name, p.grad) for name, p in named)
        return name and f"the gradient of {name}"

    @contextlib.contextmanager
    def _precision(self, autocast: bool, fp32: bool) -> Iterator[None]:
        bf16, blocks = self.precision.bf16, ("",) if fp32 else self.precision.fp32_blocks
        with contextlib.ExitStack() as stack:
            if self.amp_dtype is not None:
                dtype, enabled = torch.bfloat16 if bf16 else self.amp_dtype, autocast and not fp32
                stack.enter_context(torch.autocast(self.device.type, dtype, enabled))
            for name in blocks:
                block = self.model.get_submodule(name)
                stack.enter_context(running_in(block, torch.float32, self.device))
            if bf16 and self.amp_dtype is None:
                stack.enter_context(running_in(self.model, torch.bfloat16, self.device))
            yield

    def _add(self, out: Any, cuts: int, result: Pass, backward: bool) -> None:
        loss, info = out if isinstance(out, tuple) and len(out) == 2 else (out, None)
        if not torch.is_tensor(loss) or loss.numel() != 1:
            got = f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss)
            raise TypeError(f"loss_fn must return one number as a tensor, or (that, info): {got}.")
        if self.mean and cuts < len(result.rows):
            loss = loss * (cuts / len(result.rows))
        if backward:
            self.gradients.scaled(loss).backward()
        value = loss.detach().reshape(()).to(self.device, torch.float32)
        result.loss = value if result.loss is None else result.loss + value
        result.info = add_info(result.info, info)


def _split(
    batch: CutBatch, rows: Sequence[int], too_big: Sequence[tuple[int, int]]
) -> list[Sequence[int]]:
    if len(rows) > 1 and too_big:
        count, longest = _size(batch, rows)
        for n, length in too_big:
            alike = max(length, longest) <= LIMITS.like_duration * min(length, longest)
            if alike and count * longest >= LIMITS.like_size * n * length:
                halves = rows[: count // 2], rows[count // 2 :]
                return [piece for half in halves for piece in _split(batch, half, too_big)]
    return [rows]


def _size(batch: CutBatch, rows: Sequence[int]) -> tuple[int, int]:
    return len(rows), max(batch.lengths[row] for row in rows)
