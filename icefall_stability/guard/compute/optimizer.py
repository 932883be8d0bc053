"""From accepted gradients to new weights: accumulate, reduce, unscale, clip, step."""

from __future__ import annotations

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed import RankGroup
from ..config import GuardConfig
from .reducer import Reducer
from .tensors import norms, total_norm

_SURELY_UNDER = 0.99
"""Share of the clipping limit under which no rounding can make torch's clipper act."""
_LARGE_SCALE = 2.0**32
"""A norm overflows at 2**64, long before the gradients do. Under bf16 the scale gets that far."""
_CLIP_BY_KNOWN_NORM: Any = getattr(nn.utils, "clip_grads_with_norm_", None)
"""From torch 2.6 on."""


class Optimizer:
    """Owns the gradients, the scaler and the optimizer's step, in the stock loop's arithmetic."""

    def __init__(
        self, model: nn.Module, optimizer: Any, scaler: Any, ranks: RankGroup, config: GuardConfig
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self.scaler = scaler
        self._ranks = ranks
        self._config = config
        self.device = optimizer.param_groups[0]["params"][0].device
        self.scaling = scaler is not None and scaler.is_enabled()
        own_clipper = optimizer.param_groups[0].get("clipping_scale")  # ScaledAdam's
        self.clips = bool(config.clip_norm or config.clip_running or own_clipper)
        self.scale_back_off = scaler.get_backoff_factor() if self.scaling else 1.0
        self.last_scale: float | None = None
        """The gradient scale, as it was last read from the device."""
        self.reducer = Reducer(ranks, self.device)
        self.last_norm: float | Tensor = math.nan
        """The last update's gradient norm before clipping. It may still be on the device."""
        self.parameters: list[Tensor] = []
        self.refresh()
        self.drop_held()

    def refresh(self) -> bool:
        """List the optimizer's parameters in the model's order. Returns whether any are new."""
        groups = self._optimizer.param_groups
        changed = sum(len(group["params"]) for group in groups) != len(self.parameters)
        if changed:
            order: dict[Tensor, int] = {p: at for at, p in enumerate(self._model.parameters())}
            trained = (p for group in groups for p in group["params"])
            self.parameters = sorted(trained, key=lambda p: order.get(p, len(order)))
            tables = (m for m in self._model.modules() if getattr(m, "sparse", None) is True)
            self._sparse = [p for table in tables for p in table.parameters(recurse=False)]
            kinds = {(p.dtype, p.device) for p in self.parameters}
            self._norm_is_torchs = kinds == {(torch.float32, self.device)}
        return changed

    def signature(self) -> str:
        """A checksum of the trained parameters' shapes."""
        return f"{zlib.crc32(str([tuple(p.shape) for p in self.parameters]).encode()):08x}"

    def moments(self) -> list[Tensor]:
        """The optimizer's state, as far as it is numbers on the device."""
        values = (
            value
            for state in self._optimizer.state.values()
            if isinstance(state, dict)
            for value in state.values()
        )
        return [
            t
            for t in values
            if torch.is_tensor(t) and t.is_floating_point() and t.device == self.device
        ]

    def scaled(self, value: Tensor) -> Tensor:
        """The value times the gradient scale."""
        return self.scaler.scale(value) if self.scaling else value

    def begin_step(self, completes_update: bool) -> None:
        """Before a batch's pass. All ranks must call."""
        self.reducer.begin(completes_update, self._sums, self._divisor(self.held + 1))

    def gradient_norm(self, scale: Tensor) -> Tensor:
        """The unscaled norm, left on the device."""
        grads = self._grads()
        if not (self.scaling and grads):
            return total_norm(grads, self.device)
        if self.last_scale is None:
            self.last_scale = self.scaler.get_scale()
        if self.last_scale > _LARGE_SCALE:
            grads, scale = [*torch._foreach_div(grads, self.last_scale)], scale / self.last_scale
        return torch.linalg.vector_norm(norms(grads, self.device) / scale)

    def zero_grad(self) -> None:
        """As the stock loop does: to None, or on torch 1.13 to zeros."""
        self.reducer.void()
        self._optimizer.zero_grad()

    def scale_gradient(self, factor: float) -> None:
        """Multiply the present batch's gradient."""
        self.reducer.void()
        for grad in self._grads():
            grad.mul_(factor)

    def shrink_scale(self) -> None:
        """Have the scaler see an overflow, also on ranks whose own gradient was finite."""
        first = next(p for p in self.parameters if p.requires_grad)
        first.grad = torch.full_like(first, math.inf)
        self.scaler.unscale_(self._optimizer)
        self.scaler.update()
        self.zero_grad()

    def drop_held(self) -> None:
        """Forget the accumulated gradient."""
        self.held = 0
        self._sums: dict[Tensor, Tensor] = {}
        self._used: set[Tensor] = set()
        self._held_scale = 1.0

    def hold(self, used: Sequence[bool], scale: float, alone: bool) -> None:
        """Accept the present gradient. ``used`` marks the parameters that have one on any rank."""
        self._rescale_held(scale)
        self.held += 1
        self._used.update(p for p, flag in zip(self.parameters, used) if flag)
        if alone:
            return
        for p in self.parameters:
            if p.grad is not None:
                self._sums[p] = self._sums[p].add_(p.grad) if p in self._sums else p.grad
                p.grad = None

    def apply(self, norm: float, limit: float, lr_factor: float) -> float | None:
        """Update the weights with what is held. All ranks must call.

        Args:
          norm: The last batch's gradient norm, which on one rank need not be measured again.
          limit: The norm to clip to.
          lr_factor: Multiplies the rate for this update alone.

        Returns:
          The norm before clipping, if ``clip_running`` needs it.
        """
        config, accumulated = self._config, self.held > 1 or bool(self._sums)
        if accumulated:
            if self.scaling and not self.reducer.intact:
                self._rescale_held(self.scaler.get_scale())
            divisor = self._divisor(self.held)
            for p, total in self._sums.items():
                p.grad = total.div_(divisor) if divisor != 1 else total
        if self._ranks.world_size > 1:
            self.reducer.average(self.parameters, [p for p in self.parameters if p in self._used])
            for p in self._sparse:  # it was averaged as a dense one, which SparseAdam refuses
                p.grad = None if p.grad is None else p.grad.to_sparse(1)
        scale, may_overflow = self._held_scale, self.held > 1 and self._held_scale > _LARGE_SCALE
        may_overflow = may_overflow or (config.watch_only and self.scaling)
        self.drop_held()
        if self.scaling:
            self.scaler.unscale_(self._optimizer)

        measured: float | Tensor = norm
        if accumulated or self._ranks.world_size > 1 or config.watch_only:
            measured = total_norm(self._grads(), self.device)
        if limit < math.inf and (torch.is_tensor(measured) or measured > _SURELY_UNDER * limit):
            self._clip(measured, limit, scale)

        try:
            with self._rates_times(lr_factor):
                if may_overflow:  # in their sum, though each gradient was finite
                    self.scaler.step(self._optimizer)
                else:  # scaler.step() would read the device again to learn what is known
                    self._optimizer.step()
        finally:
            if self.scaling:
                self.scaler.update()
            self.zero_grad()
            self.reducer.take_back()
        self.last_norm = measured
        value = float(measured) if config.clip_running else math.nan
        return value if math.isfinite(value) else None

    def _grads(self) -> list[Tensor]:
        return [grad for p in self.parameters if (grad := p.grad) is not None]

    def _divisor(self, batches: int) -> int:
        averages = self._config.loss_reduction == "mean" and self._config.accumulate > 1
        return batches if averages else 1

    def _clip(self, norm: float | Tensor, limit: float, scale: float) -> None:
        """By the norm that is known, where torch would measure the very same bits."""
        exact = torch.is_tensor(norm) or math.frexp(scale)[0] == 0.5  # a power of two
        if _CLIP_BY_KNOWN_NORM and self._norm_is_torchs and exact:
            if not torch.is_tensor(norm):
                norm = torch.full((), norm, dtype=torch.float32, device=self.device)
            _CLIP_BY_KNOWN_NORM(self.parameters, limit, norm)
        else:
            nn.utils.clip_grad_norm_(self.parameters, limit)

    def _rescale_held(self, scale: float) -> None:
        if scale != self._held_scale:  # the scale may change between the batches of one update
            if self.held:
                self.reducer.void()
            for total in self._sums.values():
                total.mul_(scale / self._held_scale)
            self._held_scale = scale

    @contextlib.contextmanager
    def _rates_times(self, factor: float) -> Iterator[None]:
        groups = self._optimizer.param_groups if factor != 1 else []
        rates = [group["lr"] for group in groups]
        for group, rate in zip(groups, rates):
            group["lr"] = rate * factor
        try:
            yield
        finally:
            for group, rate in zip(groups, rates):
                group["lr"] = rate
