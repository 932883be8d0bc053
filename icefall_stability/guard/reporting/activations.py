"""Each module's largest activation and share of the gradient, sampled now and then."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..compute.tensors import norms
from ..state import State

_SAMPLE_EVERY = 50
"""Steps. A sampled one takes about a tenth longer."""
_SAMPLE_IN_TROUBLE = 10
_FIRST_SAMPLE = 2
"""The first step is left to ``torch.compile``."""
_MOST_SAMPLES = 200
_GROWN = 4.0
"""A factor that batches of different cuts do not make by themselves."""
_STILL_RISING = 1.1


class Measurement(NamedTuple):
    step: int
    activations: Mapping[str, float]
    gradient_shares: Mapping[str, float]


class Growth(NamedTuple):
    module: str
    since_step: int
    before: float
    now: float


@contextlib.contextmanager
def measuring(model: nn.Module) -> Iterator[list[tuple[str, Tensor]]]:
    """Yields a list that gets each module's largest output, in order and still on the device."""
    found: list[tuple[str, Tensor]] = []
    is_compiling = getattr(getattr(torch, "compiler", None), "is_compiling", bool)

    def hook_for(name: str) -> Any:
        def hook(module: nn.Module, inputs: Any, output: Any) -> None:
            first = output[0] if isinstance(output, (list, tuple)) and output else output
            first = first.data if isinstance(first, nn.utils.rnn.PackedSequence) else first
            plain = type(first) is Tensor and first.is_floating_point() and not first.is_sparse
            if plain and not is_compiling() and first.numel():
                found.append((name, first.detach().abs().amax()))

        return hook

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            computes = module._parameters or not module._modules
            if computes and not isinstance(module, torch.jit.ScriptModule):
                stack.callback(module.register_forward_hook(hook_for(name)).remove)
        yield found


def read(values: list[Tensor], device: torch.device) -> list[float]:
    """In one read of the device."""
    return torch.stack([v.to(device, torch.float32) for v in values]).tolist() if values else []


class ActivationHistory:
    """Rank 0 keeps it, in memory. The gaps widen into the past."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device = model, device
        self._steps = 0
        self.samples: list[Measurement] = []

    def is_due(self, state: State) -> bool:
        """Asked once in each step."""
        self._steps += 1
        in_trouble = state.suspicion or state.progress.alarms.norm_has_grown()
        gap = _SAMPLE_IN_TROUBLE if in_trouble else _SAMPLE_EVERY
        just_failed = any(state.counts.failures[-1:]) and not state.counts.outage
        just_overflowed = state.progress.step in state.overflows.steps
        return self._steps % gap == _FIRST_SAMPLE or just_failed or just_overflowed

    @contextlib.contextmanager
    def sampling(self, step: int) -> Iterator[None]:
        """Around the passes of a step, which leave its gradient in place."""
        with measuring(self._model) as outputs:
            yield
        grads = {n: p.grad for n, p in self._model.named_parameters() if p.grad is not None}
        each = norms(list(grads.values()), self._device)
        numbers = read([*(value for _, value in outputs), *each.unbind()], self._device)
        activations: dict[str, float] = {}
        for (name, _), value in zip(outputs, numbers):
            if not math.isnan(value):  # and a retry in fp32 says more than an overflow
                values = (value, activations.get(name, value))
                activations[name] = max(values, key=lambda v: (math.isfinite(v), v))
        squares: dict[str, float] = {}
        for name, norm in zip(grads, numbers[len(outputs) :]):
            module = name.rpartition(".")[0]
            squares[module] = squares.get(module, 0.0) + norm * norm
        total = sum(squares.values())
        shares = {name: s / total for name, s in squares.items()} if 0 < total < math.inf else {}
        kept = [sample for sample in self.samples if sample.step < step]
        if len(kept) >= _MOST_SAMPLES:
            kept = kept[: _MOST_SAMPLES // 2 : 2] + kept[_MOST_SAMPLES // 2 :]
        self.samples = [*kept, Measurement(step, activations, shares)]

    def grown(self, since: int) -> list[Growth]:
        """The modules whose output has grown severalfold, the most grown first.

        Args:
          since: A step. Of the samples before it, only the last counts.
        """
        found, early = [], sum(sample.step <= since for sample in self.samples)
        samples = self.samples[max(early - 1, 0) :]
        for module in dict.fromkeys(name for s in samples for name in s.activations):
            series = [(s.step, s.activations.get(module, 0.0)) for s in samples]
            series = [(step, value) for step, value in series if 0 < value < math.inf]
            low = [at for at, (_, value) in enumerate(series) if value * _GROWN <= series[-1][1]]
            if low:
                at = low[-1]
                while at and series[at - 1][1] * _STILL_RISING < series[at][1]:
                    at -= 1
                found.append(Growth(module, *series[at], series[-1][1]))
        return sorted(found, key=lambda growth: growth.before / growth.now)
