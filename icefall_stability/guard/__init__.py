"""The guard. Names load on first use, so that importing its rules needs no torch."""

from importlib import import_module
from typing import Any

__all__ = ["Guard", "GuardConfig", "Step", "read_quarantine"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("..", __name__), name)
