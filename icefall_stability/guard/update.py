"""From accepted gradients to new weights: accumulate, reduce, unscale, clip, step."""

from __future__ import annotations

import contextlib
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .config import GuardConfig
from .ranks import Ranks
from .tensors import first_non_finite, total_norm

_NORMS_BEFORE_CLIPPING = 5


class Updater:
    """Owns the gradients, the scaler and the optimizer's step, in the stock loop's arithmetic."""

    def __init__(
        self, model: nn.Module, optimizer: Any, scaler: Any, ranks: Ranks, config: GuardConfig
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._scaler = scaler
        self._ranks = ranks
        self._config = config
        self.device = ranks.device
        self.scaling = scaler is not None and scaler.is_enabled()
        own_clipper = optimizer.param_groups[0].get("clipping_scale")  # ScaledAdam's
        self.clips = bool(config.clip_norm or config.clip_running or own_clipper)
        self._one = torch.ones((), device=self.device)
        self.parameters: list[Tensor] = []
        self.refresh()
        self.drop_held()

    def refresh(self) -> None:
        """List the optimizer's parameters in the model's order; groups may be added later."""
        groups = self._optimizer.param_groups
        if sum(len(group["params"]) for group in groups) != len(self.parameters):
            order: dict[Tensor, int] = {p: at for at, p in enumerate(self._model.parameters())}
            trained = (p for group in groups for p in group["params"])
            self.parameters = sorted(trained, key=lambda p: order.get(p, len(order)))

    def gradients(self) -> list[Tensor]:
        """The gradients that exist."""
        return [grad for p in self.parameters if (grad := p.grad) is not None]

    def first_bad_gradient(self, model: nn.Module) -> str | None:
        """The parameter nearest the loss whose gradient is not finite."""
        name = first_non_finite((n, p.grad) for n, p in reversed(list(model.named_parameters())))
        return name and f"the gradient of {name}"

    def scale(self) -> Tensor:
        """The gradient scale, on the device."""
        return self._scaler.scale(self._one) if self.scaling else self._one

    def backward(self, loss: Tensor) -> None:
        """Add this loss's scaled gradient to ``.grad``."""
        (self._scaler.scale(loss) if self.scaling else loss).backward()

    def zero_grad(self) -> None:
        """As the stock loop does: to None, or on torch 1.13 to zeros."""
        self._optimizer.zero_grad()

    def shrink_scale(self) -> None:
        """Have the scaler see an overflow, also on ranks whose own gradient was finite."""
        first = next(p for p in self.parameters if p.requires_grad)
        first.grad = torch.full_like(first, math.inf)
        self._scaler.unscale_(self._optimizer)
        self._scaler.update()

    def drop_held(self) -> None:
        """Forget the accumulated gradient."""
        self.held = 0
        self._sums: dict[Tensor, Tensor] = {}
        self._used: set[Tensor] = set()
        self._held_scale = 1.0

    def hold(self, used: Sequence[bool] | None, scale: float) -> None:
        """Accept the present gradient. ``used`` marks the parameters that have one on any rank."""
        self.held += 1
        if used is not None:
            self._used.update(p for p, flag in zip(self.parameters, used) if flag)
        if self._config.accumulate == 1:
            return
        self._rescale_held(scale)
        for p in self.parameters:
            if p.grad is not None:
                self._sums[p] = self._sums[p].add_(p.grad) if p in self._sums else p.grad
                p.grad = None

    def apply(self, norm: float, past_norms: Sequence[float], lr_factor: float) -> float | Tensor:
        """Update the weights with what is held. All ranks must call.

        Args:
          norm: The last batch's gradient norm, which on one rank need not be measured again.
          past_norms: Norms of earlier updates, for ``clip_running``.
          lr_factor: Multiplies the rate for this update alone.

        Returns:
          The norm before clipping, perhaps still on the device.
        """
        config = self._config
        if config.accumulate > 1:
            if self.scaling:
                self._rescale_held(self._scaler.get_scale())
            for p, total in self._sums.items():
                p.grad = total.div_(self.held) if config.loss_reduction == "mean" else total
        self._ranks.average_gradients([p for p in self.parameters if p in self._used])
        self.drop_held()
        if self.scaling:
            self._scaler.unscale_(self._optimizer)

        limit = config.clip_norm or math.inf
        if config.clip_running and len(past_norms) >= _NORMS_BEFORE_CLIPPING:
            limit = min(limit, config.clip_running * statistics.median(past_norms) or limit)
        measured: float | Tensor = norm
        if config.accumulate > 1 or self._ranks.world_size > 1:
            measured = total_norm(self.gradients(), self.device)
        if limit < math.inf and (torch.is_tensor(measured) or measured > 0.99 * limit):
            nn.utils.clip_grad_norm_(self.parameters, limit)

        try:
            # Not scaler.step(): it would read the device again to learn what is known.
            with self._rates_times(lr_factor):
                self._optimizer.step()
        finally:
            if self.scaling:
                self._scaler.update()
            self.zero_grad()
        return measured

    def _rescale_held(self, scale: float) -> None:
        if scale != self._held_scale:  # the scale may change between the batches of one update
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
