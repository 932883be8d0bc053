"""Forward and backward on one rank, in as many pieces as memory requires."""

from __future__ import annotations

import contextlib
import gc
import math
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ...events import CutFault
from ..config import GuardConfig
from ..data.batch import CutBatch
from ..outcome import add_info
from ..rules.overflow import Precision
from .loan import Lender
from .optimizer import Optimizer
from .precision import has_bf16, platform, running_in
from .reduction import measure_reduction, share
from .tensors import BuffersAndRng, backend, first_non_finite, in_mode, leaving_no_trace, total_norm

SMALL_SCALE = 1 / 16
"""An overflow at this gradient scale or under is looked into, since icefall starts at 1."""
LIKE_DURATION = 1.5
"""Batches whose longest cuts are within this ratio need memory in the same way."""
LIKE_SIZE = 0.9
"""A like batch is split at once from this share of a padded size that did not fit."""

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


def _may_be_too_big(error: Exception) -> bool:
    perhaps = isinstance(error, RuntimeError) and _PERHAPS_TOO_BIG.search(str(error))
    return bool(perhaps) or is_out_of_memory(error)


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
        optimizer: Optimizer,
        amp_dtype: torch.dtype | None,
        config: GuardConfig,
        compiled: nn.Module | None = None,
    ) -> None:
        self.model = model
        self._called = model if compiled is None else compiled
        self._lender = Lender()
        self.optimizer = optimizer
        self.device = optimizer.device
        self.amp_dtype = None if amp_dtype == torch.float32 else amp_dtype
        self.uses_half = self.amp_dtype is not None or optimizer.scaling
        """A scaler without ``amp_dtype`` is the sign of an autocast inside ``loss_fn``."""
        self.may_change_precision = config.change_precision
        self.loss_is_mean = config.loss_reduction == "mean"
        self.reduction: str | None = None
        """What the loss is measured to be, at the first split. It overrules the setting there."""
        self.platform = platform(self.device)
        self.buffers = BuffersAndRng(model, self.device)
        self.precision = Precision()
        self._too_big: Sequence[tuple[int, int]] = ()
        """(rows, longest row) of pieces that ran out of memory. Like ones are split at once."""
        self.newly_too_big: list[tuple[int, int]] = []
        """Those that this step has added."""
        self.first_error: Exception | None = None
        """The step's first error. On a device that it has killed, all later ones say less."""
        self.first_try_error: Exception | None = None
        """The error that would have ended the stock loop in this step."""
        self.extra_passes = 0
        """Those of audits and searches, which the watchdog takes for signs of life."""
        self._one = torch.ones((), device=self.device)
        self._zero = torch.zeros((), device=self.device)

    def begin_step(self, too_big: Sequence[tuple[int, int]], precision: Precision) -> None:
        """Mark the point that each retry of a new batch starts from."""
        self._too_big, self.newly_too_big, self.precision = too_big, [], precision
        self.first_error = self.first_try_error = None
        self.buffers.mark()

    def could_use_bf16(self) -> bool:
        in_bf16 = self.precision.bf16 or self.amp_dtype == torch.bfloat16
        return not (in_bf16 or self.precision.bf16_failed) and has_bf16(self.device)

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
        too_big = [*self._too_big, *self.newly_too_big]
        pieces, known = _split(batch, rows, too_big) if rows else [], len(too_big)
        while True:
            result = Pass(rows)
            if pieces[1:] and not self.reduction:
                loss_of = partial(self._quiet_loss, batch, loss_fn, autocast, fp32)
                self.reduction = measure_reduction(batch, rows, loss_of)
            for piece in pieces:
                self.extra_passes += not first_try
                lends = first_try and len(piece) == len(batch)
                try:
                    part = self._lender.lend(batch.batch) if lends else batch.take(piece)
                    out = self._call(loss_fn, part, autocast, fp32)
                    if first_try and piece is pieces[-1]:
                        self.optimizer.reducer.start_sending()
                    self._add(out, batch, piece, result, backward)
                except Exception as error:
                    traceback.clear_frames(error.__traceback__)  # they hold the activations
                    result = Pass(rows, error=error)
                    self.first_error = self.first_error or error
                    if first_try:
                        self.first_try_error = self.first_try_error or error
                    break
                finally:
                    out = part = None
                    self.optimizer.reducer.listening = False
                    self._lender.check()
            if result.error is None or not (splits and _may_be_too_big(result.error)):
                break
            self.undo(backward)
            gc.collect()
            if hasattr(backend(self.device), "empty_cache"):
                backend(self.device).empty_cache()
            if len(piece) == 1:
                if not is_out_of_memory(result.error):  # splitting was no cure, so it was not that
                    del too_big[known:]
                break
            too_big.append(_size(batch, piece))
            pieces = [part for old in pieces for part in _split(batch, old, too_big)]
        if backward and not fp32:  # only such a pass says what will fit next time
            self.newly_too_big += too_big[known:]
        return result

    def undo(self, backward: bool = True) -> None:
        """Take back the last pass."""
        if backward:
            self.optimizer.zero_grad()
        self.buffers.restore()

    def measure(self, result: Pass, backward: bool = True) -> Tensor:
        """The loss, the unscaled gradient norm, the buffers' norm and the scale, on the device."""
        scale = self.optimizer.scaled(self._one)
        buffers = [t for _, t in self.buffers.watched()]
        return torch.stack(
            [
                self._zero if result.loss is None else result.loss,
                self.optimizer.gradient_norm(scale) if backward else self._zero,
                total_norm(buffers, self.device) if buffers else self._zero,
                scale,
            ]
        )

    def pass_fault(
        self, raised: float, loss: float, norm: float, buffers: float, scale: float
    ) -> CutFault | None:
        """What is wrong with a measured pass. An overflow is routine at a scaler's usual scales."""
        if raised:
            return CutFault.ERROR
        if not math.isfinite(loss):
            return CutFault.NON_FINITE_LOSS
        if not math.isfinite(buffers):
            return CutFault.NON_FINITE_BUFFER
        routine = self.optimizer.scaling and scale > SMALL_SCALE
        return None if math.isfinite(norm) or routine else CutFault.NON_FINITE_GRADIENT

    def fault_of(self, result: Pass, backward: bool = True) -> CutFault | None:
        """Measure a pass and judge it. This reads the device."""
        loss, norm, buffers, scale = self.measure(result, backward).tolist()
        return self.pass_fault(result.error is not None, loss, norm, buffers, scale)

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

    def _call(self, loss_fn: LossFn, batch: Any, autocast: bool, fp32: bool) -> Any:
        """Call ``loss_fn`` in the precision that is in force."""
        bf16, blocks = self.precision.bf16, ("",) if fp32 else self.precision.fp32_blocks
        if self.amp_dtype is None and not (bf16 or blocks):
            return loss_fn(self._called, batch)
        with contextlib.ExitStack() as stack:
            if self.amp_dtype is not None:
                dtype, enabled = torch.bfloat16 if bf16 else self.amp_dtype, autocast and not fp32
                stack.enter_context(torch.autocast(self.device.type, dtype, enabled))
            for name in blocks:
                block = self.model.get_submodule(name)
                stack.enter_context(running_in(block, torch.float32, self.device))
            if bf16 and self.amp_dtype is None:
                stack.enter_context(running_in(self.model, torch.bfloat16, self.device))
            return loss_fn(self._called, batch)

    def _quiet_loss(
        self, batch: CutBatch, loss_fn: LossFn, autocast: bool, fp32: bool, rows: Sequence[int]
    ) -> float:
        """Without dropout, and with no activation kept. NaN if it fails."""
        with contextlib.suppress(Exception), contextlib.ExitStack() as stack:
            stack.enter_context(leaving_no_trace(self.model, self.device))
            stack.enter_context(in_mode(self.model, training=False))
            stack.enter_context(saved_tensors_hooks(lambda tensor: None, lambda packed: packed))
            out = self._call(loss_fn, batch.take(rows), autocast, fp32)
            return (out[0] if isinstance(out, tuple) else out).item()
        return math.nan

    def _add(
        self, out: Any, batch: CutBatch, piece: Sequence[int], result: Pass, backward: bool
    ) -> None:
        loss, info = out if isinstance(out, tuple) and len(out) == 2 else (out, None)
        if not torch.is_tensor(loss) or loss.numel() != 1:
            got = f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss)
            raise TypeError(f"loss_fn must return one number as a tensor, or (that, info): {got}.")
        if piece is not result.rows:
            reduction = self.reduction or ("mean" if self.loss_is_mean else "sum")
            loss = loss * share(reduction, batch, piece, result.rows)
        if backward:
            self.optimizer.scaled(loss).backward()
        value = loss.detach().reshape(()).to(self.device, torch.float32)
        result.loss = value if result.loss is None else result.loss + value
        result.info = add_info(result.info, info)


def _split(
    batch: CutBatch, rows: Sequence[int], too_big: Sequence[tuple[int, int]]
) -> list[Sequence[int]]:
    if len(rows) > 1 and too_big:
        count, longest = _size(batch, rows)
        for n, length in too_big:
            alike = max(length, longest) <= LIKE_DURATION * min(length, longest)
            if alike and count * longest >= LIKE_SIZE * n * length:
                halves = rows[: count // 2], rows[count // 2 :]
                return [piece for half in halves for piece in _split(batch, half, too_big)]
    return [rows]


def _size(batch: CutBatch, rows: Sequence[int]) -> tuple[int, int]:
    return len(rows), max(batch.lengths[row] for row in rows)
