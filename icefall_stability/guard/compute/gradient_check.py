"""Compare a batch's gradient in some precision with its gradient in fp32, on one rank."""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from ..data.batch import CutBatch
from ..rules.evidence import RankReport
from ..rules.overflow import Precision
from .forward import Forward, LossFn
from .precision import has_bf16, widened
from .tensors import leaving_no_trace

TOLERANCE = 0.05
"""Of the relative error. Rounding to bf16 costs Zipformer about 0.03, and the DoubleSwish of
icefall's older recipes makes it 0.13 to 0.28."""
_NEGLIGIBLE = 0.2
"""Of the median tensor's gradient. A smaller one is measured against this, since it may be only
rounding, as that of attention's weights is while they are uniform."""

_DRAW_BY_TYPE = ("rand", "rand_like", "randn", "randn_like", "native_dropout")
"""From one seed, these operators give other numbers in half precision than in fp32."""


def gradient_error(
    forward: Forward, batch: CutBatch, rows: Sequence[int], loss_fn: LossFn, precision: Precision
) -> float | None:
    """The relative error in that precision; infinity if it fails, and None if fp32 does too.

    Rounding now and then tips a threshold inside the model, while a faulty kernel is wrong on any
    cuts. So this is the least error of the batch's two halves and the whole. It leaves no trace.
    """
    errors = []
    in_force, too_big = forward.precision, list(forward.newly_too_big)
    generators = forward.buffers.generators
    for seed, part in enumerate(filter(None, (rows[::2], rows[1::2], rows))):
        forward.undo()
        random.seed(seed)
        torch.manual_seed(seed)
        forward.buffers.mark()
        forward.precision = Precision(fp32_blocks=("",))
        if exact := _gradient(forward, batch, part, loss_fn):
            forward.precision = precision
            found = _gradient(forward, batch, part, loss_fn)
            errors.append(_relative_error(found, exact) if found else math.inf)
            if errors[-1] <= TOLERANCE:
                break
    forward.precision, forward.newly_too_big = in_force, too_big
    forward.buffers.generators = generators
    forward.undo()
    return min(errors, default=None)


def recheck_bf16(
    forward: Forward, batch: CutBatch, rows: Sequence[int], loss_fn: LossFn, report: RankReport
) -> None:
    """Try the run's choice of bf16 on this rank's device. Until it passes, it is not used here."""
    report.bf16_error = math.inf
    if has_bf16(forward.device):
        report.bf16_error = gradient_error(forward, batch, rows, loss_fn, forward.precision)
    if agrees(report.bf16_error):
        report.bf16_checked_on = forward.platform
    else:
        forward.precision = replace(forward.precision, bf16=False)


def agrees(error: float | None) -> bool:
    return error is not None and error <= TOLERANCE


def _gradient(
    forward: Forward, batch: CutBatch, rows: Sequence[int], loss_fn: LossFn
) -> list[Tensor] | None:
    """On the host, since the device may have no memory to spare. None if the pass fails."""
    with leaving_no_trace(forward.model, forward.device), _DrawingInFp32():
        for module in forward.model.modules():
            if isinstance(module, (nn.RNNBase, nn.MultiheadAttention)):
                module.dropout = 0.0  # their fused kernels draw their own masks
        result = forward.run(batch, rows, loss_fn, backward=True)
    works = result.error is None and bool(forward.measure(result).isfinite().all())
    gradient = [_on_host(p) for p in forward.optimizer.parameters] if works else None
    forward.undo()
    return gradient


class _DrawingInFp32(TorchDispatchMode):
    """Gives passes in different precisions the same dropout masks and the same random rounding."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket.__name__ not in _DRAW_BY_TYPE:
            return func(*args, **kwargs)
        dtype = kwargs.get("dtype") or getattr(args[0], "dtype", None)
        if dtype not in (torch.float16, torch.bfloat16):
            return func(*args, **kwargs)
        if "dtype" in kwargs:
            kwargs = {**kwargs, "dtype": torch.float32}
        drawn = func(*widened(args), **kwargs)
        return drawn.to(dtype) if torch.is_tensor(drawn) else (drawn[0].to(dtype), drawn[1])


def _on_host(parameter: Tensor) -> Tensor:
    if parameter.grad is None:
        return torch.zeros(parameter.shape)
    return parameter.grad.to("cpu", torch.float32, copy=True).to_dense()


def _relative_error(found: Sequence[Tensor], exact: Sequence[Tensor]) -> float:
    """The root mean square over the weights, of each tensor's own relative error.

    Adam scales each gradient by its own size, so a small one counts as much as a large one. Vectors
    are left out: the gradient of a bias before a normalisation is only rounding.
    """
    pairs = [(ours, right) for ours, right in zip(found, exact) if right.any()]
    pairs = [(ours, right) for ours, right in pairs if right.dim() > 1] or pairs
    sizes = [_rms(right) for _, right in pairs]
    floor = _NEGLIGIBLE * statistics.median_low(sizes or [0.0])
    squares = count = 0.0
    for (ours, right), size in zip(pairs, sizes):
        squares += right.numel() * min(_rms(ours - right) / max(size, floor), 1) ** 2
        count += right.numel()
    return math.sqrt(squares / max(count, 1))


def _rms(tensor: Tensor) -> float:
    return float(tensor.double().square().mean().sqrt())
