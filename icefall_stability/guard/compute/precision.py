"""Run parts of a model in another precision for one pass, without changing what it saves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import nn

from .tensors import backend

_FIRST_GPU_WITH_BF16 = 8
"""Compute capability: Ampere. Older ones emulate it, slowly."""


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= _FIRST_GPU_WITH_BF16
    return device.type == "cpu" or getattr(backend(device), "is_bf16_supported", bool)()


def platform(device: torch.device) -> str:
    """The kind of device and the version of torch, which between them choose the kernels."""
    kind = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{kind}, torch {torch.__version__}"


def enclosing(name: str) -> list[str]:
    """A module's name, and those of the modules around it.

    >>> enclosing("encoder.layers.0")
    ['encoder.layers.0', 'encoder.layers', 'encoder', '']
    """
    parts = name.split(".") if name else []
    return [".".join(parts[:n]) for n in range(len(parts), -1, -1)]


@contextlib.contextmanager
def running_in(block: nn.Module, dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """This also overrides an autocast that is inside ``loss_fn``.

    Recipes call a block's children directly as well, so whichever is entered first sets the type.
    """
    entered, fp32 = [False], dtype == torch.float32

    def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if entered[0]:
                return forward(*args, **kwargs)
            entered[0] = True
            try:
                # On a GPU without bf16, torch 1.13 refuses that type even with enabled=False.
                with torch.autocast(device.type, None if fp32 else dtype, enabled=not fp32):
                    return forward(*widened(args), **{k: widened(v) for k, v in kwargs.items()})
            finally:
                entered[0] = False

        return wrapped

    with contextlib.ExitStack() as stack:
        for module in block.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                own = vars(module)
                if "forward" in own:
                    stack.callback(own.__setitem__, "forward", own["forward"])
                else:
                    stack.callback(own.pop, "forward")
                own["forward"] = wrap(module.forward)
        yield


def widened(value: Any) -> Any:
    """With its half-precision tensors in fp32."""
    if type(value) in (list, tuple):
        return type(value)(map(widened, value))
    half = torch.is_tensor(value) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if half else value
