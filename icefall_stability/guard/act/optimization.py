"""From accepted gradients to new weights: accumulate, reduce, unscale, clip, step."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...distributed import RankGroup
from ..config import GuardConfig
from ..local.tensors import total_norm
from .reducer import average_gradients

_SURELY_UNDER = 0.99
"""Share of the clipping limit under which no rounding can make torch's clipper act."""


class Optimization:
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
        self.last_norm: float | Tensor = math.nan
        """Of the last update, before clipping; perhaps still on the device."""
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
        return changed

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
        """Times the gradient scale."""
        return self.scaler.scale(value) if self.scaling else value

    def zero_grad(self) -> None:
        """As the stock loop does: to None, or on torch 1.13 to zeros."""
        self._optimizer.zero_grad()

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
        self.held += 1
        self._used.update(p for p, flag in zip(self.parameters, used) if flag)
        if alone:
            return
        self._rescale_held(scale)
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
        config, accumulated = self._config, bool(self._sums)
        if accumulated:
            averages = config.loss_reduction == "mean" and config.accumulate > 1
            if self.scaling:
                self._rescale_held(self.scaler.get_scale())
            for p, total in self._sums.items():
                p.grad = total.div_(self.held) if averages else total
        if self._ranks.world_size > 1:
            average_gradients([p for p in self.parameters if p in self._used], self._ranks)
        self.drop_held()
        if self.scaling:
            self.scaler.unscale_(self._optimizer)

        measured: float | Tensor = norm
        if accumulated or self._ranks.world_size > 1:
            measured = total_norm(
                [p.grad for p in self.parameters if p.grad is not None], self.device
            )
        if limit < math.inf and (torch.is_tensor(measured) or measured > _SURELY_UNDER * limit):
            nn.utils.clip_grad_norm_(self.parameters, limit)

        try:
            # Not scaler.step(): it would read the device again to learn what is known.
            with self._rates_times(lr_factor):
                self._optimizer.step()
        finally:
            if self.scaling:
                self.scaler.update()
            self.zero_grad()
        self.last_norm = measured
        return float(measured) if config.clip_running else None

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
