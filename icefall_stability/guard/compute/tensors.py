"""A model's tensors: their norms, their finiteness, and undoing a forward pass."""

from __future__ import annotations

import contextlib
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...checkpoint.metadata import may_be_infinite


def backend(device: torch.device) -> Any:
    """``torch.cuda``, ``torch.xpu``, ``torch.mps`` and so on. Each has only some functions."""
    return getattr(torch, device.type, None)


def norms(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The 2-norm of each tensor, left on the device; a single zero if there is none."""
    if not tensors:
        return torch.zeros(1, device=device)
    with torch.no_grad():
        dense = [t.coalesce().values() if t.is_sparse else t for t in tensors]
        each = torch._foreach_norm([t.float() if t.dtype == torch.float16 else t for t in dense])
        return torch.stack([n if n.device == device else n.to(device) for n in each]).float()


def total_norm(tensors: Sequence[Tensor], device: torch.device) -> Tensor:
    """The 2-norm of all the tensors. It is finite only if they all are."""
    return torch.linalg.vector_norm(norms(tensors, device))


def first_non_finite(named: Iterable[tuple[str, Tensor | None]]) -> str | None:
    """The name of the first tensor whose norm is not finite."""
    tensors = {name: tensor for name, tensor in named if tensor is not None}
    if not tensors:
        return None
    each = norms(list(tensors.values()), next(iter(tensors.values())).device).tolist()
    return next((name for name, norm in zip(tensors, each) if not math.isfinite(norm)), None)


class BuffersAndRng:
    """Remembers buffers and random state, so that a forward pass can be taken back."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        self._has_generator = hasattr(backend(device), "get_rng_state")
        self._slots = [
            (module._buffers, key, f"{prefix}.{key}".lstrip("."))
            for prefix, module in model.named_modules()
            for key in module._buffers.keys()  # noqa: SIM118 (TorchScript's is no dict)
        ]
        self._watched = [
            (owner, key, name)
            for owner, key, name in self._slots
            if owner[key] is None
            or (
                owner[key].is_floating_point()
                and not (may_be_infinite(name) and first_non_finite([(name, owner[key])]))
            )
        ]
        self.mark()

    def watched(self) -> list[tuple[str, Tensor]]:
        """The buffers that must stay finite, with their names."""
        found = ((name, owner[key]) for owner, key, name in self._watched)
        return [(name, t) for name, t in found if t is not None and t.is_floating_point()]

    def all(self) -> list[Tensor]:
        """All buffers."""
        return [owner[key] for owner, key, _ in self._slots if owner[key] is not None]

    def mark(self) -> None:
        """Make this the point to return to."""
        live = (owner[key] for owner, key, _ in self._slots)
        self._saved = [(t, None if t is None else t.clone()) for t in live]
        on_device = (
            backend(self._device).get_rng_state(self._device) if self._has_generator else None
        )
        self.generators = (
            random.getstate(),
            np.random.get_state(),
            torch.get_rng_state(),
            on_device,
        )

    @torch.no_grad()
    def restore_buffers(self) -> None:
        """Return the buffers to the mark."""
        for (owner, key, _), (tensor, values) in zip(self._slots, self._saved):
            owner[key] = tensor if values is None else tensor.copy_(values)

    def restore(self) -> None:
        """Return buffers and random state to the mark: a retry then equals a first try."""
        self.restore_buffers()
        of_python, of_numpy, of_torch, on_device = self.generators
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_rng_state(of_torch)
        if self._has_generator and on_device is not None:
            backend(self._device).set_rng_state(on_device, self._device)


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Afterwards the buffers, the generators and the modules' plain numbers are as they were.

    Some of icefall's modules count their own forward passes, in either mode.
    """
    before = BuffersAndRng(model, device)
    numbers = [
        (module, {key: value for key, value in vars(module).items() if type(value) in (int, float)})
        for module in model.modules()
    ]
    try:
        yield
    finally:
        before.restore()
        for module, values in numbers:
            vars(module).update(values)


@contextlib.contextmanager
def in_mode(model: nn.Module, training: bool) -> Iterator[None]:
    """Running statistics are used in either mode. Modes are set through ``train()``, since a LoRA
    layer merges its weights in it."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.train(training)
        for module, _ in modes:
            if getattr(module, "track_running_stats", False):
                module.eval()
        yield
    finally:
        for module, was_training in modes:
            if module.training != was_training:
                module.train(was_training)


@contextlib.contextmanager
def shrunk(model: nn.Module) -> Iterator[None]:
    """Within this, the model has a quarter of its weights' values."""
    originals = [(p, p.data) for p in model.parameters() if p.is_floating_point()]
    try:
        for p, data in originals:
            p.data = data / 4
        yield
    finally:
        for p, data in originals:
            p.data = data


@contextlib.contextmanager
def watching_outputs(model: nn.Module) -> Iterator[list[str]]:
    """Yields a list that receives the name of the first module whose output is not finite."""
    found: list[str] = []

    def hook_for(name: str) -> Any:
        def hook(module: nn.Module, inputs: Any, output: Any) -> None:
            if not found and not _finite(output):
                found.append(name)

        return hook

    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.callback(module.register_forward_hook(hook_for(name)).remove)
        yield found


def _finite(output: Any) -> bool:
    if isinstance(output, (list, tuple)):
        return all(_finite(item) for item in output)
    return not torch.is_tensor(output) or bool(torch.isfinite(output).all())
