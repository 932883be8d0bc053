"""What a guarded step returns."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


class NoInfo(dict):
    """The info of a step without any. It adds and logs as an empty ``MetricsTracker`` does."""

    def __missing__(self, key: str) -> int:
        return 0

    def __add__(self, other: Any) -> Any:
        return other

    __radd__ = __add__

    def __format__(self, spec: str) -> str:
        return format(math.nan, spec) if spec else str(self)

    def __str__(self) -> str:
        return "over 0.00 frames. "

    def write_summary(self, *args: Any, **kwargs: Any) -> None:
        """There is nothing to write to TensorBoard."""


def add_info(total: Any, info: Any) -> Any:
    """Sum the infos of two parts of a batch: with ``+``, or by key for a plain dict."""
    if total is None or info is None:
        return info if total is None else total
    if isinstance(info, Mapping) and not hasattr(info, "__add__"):
        return {key: add_info(total.get(key), info.get(key)) for key in {**total, **info}}
    return total + info if hasattr(total, "__add__") else info


@dataclass(frozen=True)
class Step:
    """The outcome of :meth:`Guard.step`. All but ``info`` is the same on every rank.

    >>> import tempfile, torch
    >>> from icefall_stability import Guard
    >>> def loss_fn(model, x):
    ...     return model(x).square(), {"frames": 100}
    >>> model = torch.nn.Linear(2, 1)
    >>> with tempfile.TemporaryDirectory() as exp_dir:
    ...     guard = Guard(model, torch.optim.Adam(model.parameters()), exp_dir=exp_dir)
    ...     good = guard.step(torch.ones(2), loss_fn)
    ...     bad = guard.step(torch.full([2], math.nan), loss_fn)
    >>> good.applied, good.info
    (True, {'frames': 100})
    >>> bad.applied, f"loss[{bad.info}]"
    (False, 'loss[over 0.00 frames. ]')
    """

    applied: bool = False
    """The weights were updated."""

    counted: bool = False
    """This batch's gradient was accepted: applied, or held for accumulation."""

    rolled_back: bool = False
    """The run went back to a snapshot. Save a checkpoint now if you want exact resume."""

    reason: str | None = None
    """Why the batch did not count: ``overflow``, ``spike``, ``non_finite``, ``precision``,
    ``error``, ``empty``, ``device``, ``divergence``, or ``audit`` for the one batch that a run
    gets if it is resumed with no step left."""

    loss: float = math.nan
    """The loss of the cuts that were used, summed over ranks; NaN on a rejected step."""

    info: Any = field(default_factory=NoInfo)
    """This rank's info from ``loss_fn``. On a rejected step it is empty, and adds as zero."""

    _norm: Any = field(default=math.nan, repr=False)

    @property
    def grad_norm(self) -> float:
        """The update's gradient norm before clipping. On several ranks this reads the device."""
        return float(self._norm)
