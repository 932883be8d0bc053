"""Rehearse failures: put a fault into a training step, at a chosen rank and step.

It works the same in a stock loop and in a guarded one::

    for step, batch in enumerate(train_dl, start=1):
        guard.step(*inject(faults, step, batch, loss_fn))

Count ``step`` yourself: a rollback rewinds ``batch_idx_train``, and the fault would strike again.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from signal import SIGKILL
from typing import Any, Callable

import torch.distributed as dist
from torch import Tensor, nn

from .err import InputError

__all__ = [
    "DeadLayer",
    "Fault",
    "Glitch",
    "GradientSpike",
    "InfLoss",
    "Kill",
    "LossError",
    "NanInput",
    "NanWeight",
    "OutOfMemory",
    "inject",
]

_LossFn = Callable[[nn.Module, Any], Any]


@dataclass(frozen=True)
class Fault:
    """When a fault strikes. Subclass it and override :meth:`apply` for one of your own.

    >>> class Silence(Fault):
    ...     def apply(self, batch, loss_fn):
    ...         return 0 * batch, loss_fn
    >>> [inject([Silence(step=2)], step, 7, None)[0] for step in (1, 2, 3)]
    [7, 0, 7]
    """

    step: int | None = None
    """None: at every step."""

    rank: int | None = None
    """None: on every rank."""

    def strikes(self, step: int, rank: int) -> bool:
        """Whether it is due."""
        return self.step in (None, step) and self.rank in (None, rank)

    def apply(self, batch: Any, loss_fn: _LossFn) -> tuple[Any, _LossFn]:
        """The batch and the loss function with the fault in them."""
        return batch, loss_fn


def inject(faults: Iterable[Fault], step: int, batch: Any, loss_fn: _LossFn) -> tuple[Any, _LossFn]:
    """The batch and the loss function for this step, with the faults that are due on this rank.

    >>> from torch import ones
    >>> batch = {"inputs": ones(2, 3), "supervisions": {}}
    >>> inject([NanInput(step=5)], 5, batch, None)[0]["inputs"].isnan().any(dim=1)
    tensor([ True, False])
    """
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    for fault in faults:
        if fault.strikes(step, rank):
            batch, loss_fn = fault.apply(batch, loss_fn)
    return batch, loss_fn


@dataclass(frozen=True)
class _CutFault(Fault):
    cut_id: str | None = None
    """None: the batch's first cut."""

    def _on_cut(self, batch: Any, loss_fn: _LossFn, spoil: Callable[[Tensor], Tensor]) -> _LossFn:
        if "cut" not in batch["supervisions"]:
            raise InputError(f"{type(self).__name__} needs a dataset with return_cuts=True.")
        victim = self.cut_id or next(iter(_cut_ids(batch)), None)
        return _with_loss(loss_fn, lambda x, part: spoil(x) if victim in _cut_ids(part) else x)


@dataclass(frozen=True)
class NanInput(_CutFault):
    """One cut's features hold a NaN.

    >>> from torch import ones
    >>> batch, _ = NanInput().apply({"inputs": ones(2, 3)}, None)
    >>> batch["inputs"]
    tensor([[nan, 1., 1.],
            [1., 1., 1.]])
    """

    def apply(self, batch: Any, loss_fn: _LossFn) -> tuple[Any, _LossFn]:
        inputs, rows = batch["inputs"].clone(), [0][: len(batch["inputs"])]
        if self.cut_id is not None:
            owners = batch["supervisions"]["sequence_idx"].tolist()
            rows = [row for row, name in zip(owners, _cut_ids(batch)) if name == self.cut_id]
        for row in rows:
            inputs[row, 0] = math.nan
        return {**batch, "inputs": inputs}, loss_fn


@dataclass(frozen=True)
class InfLoss(_CutFault):
    """One cut makes the loss infinite, as one with more tokens than frames does.

    >>> from lhotse.testing.dummies import dummy_cut
    >>> from torch import ones
    >>> good, bad = ({"supervisions": {"cut": [dummy_cut(n)]}} for n in (0, 7))
    >>> _, loss_fn = InfLoss(cut_id=dummy_cut(7).id).apply(bad, lambda model, batch: ones(()))
    >>> loss_fn(None, good), loss_fn(None, bad)
    (tensor(1.), tensor(inf))
    """

    def apply(self, batch: Any, loss_fn: _LossFn) -> tuple[Any, _LossFn]:
        return batch, self._on_cut(batch, loss_fn, lambda loss: loss * math.inf)


@dataclass(frozen=True)
class LossError(_CutFault):
    """One cut makes the loss raise, as k2's length assertions do.

    >>> from lhotse.testing.dummies import dummy_cut
    >>> from torch import ones
    >>> good, bad = ({"supervisions": {"cut": [dummy_cut(n)]}} for n in (0, 7))
    >>> _, loss_fn = LossError(cut_id=dummy_cut(7).id).apply(bad, lambda model, batch: ones(()))
    >>> loss_fn(None, good)
    tensor(1.)
    >>> loss_fn(None, bad)
    Traceback (most recent call last):
    AssertionError: injected by icefall_stability.testing.LossError
    """

    def apply(self, batch: Any, loss_fn: _LossFn) -> tuple[Any, _LossFn]:
        def fail(loss: Tensor) -> Tensor:
            raise AssertionError("injected by icefall_stability.testing.LossError")

        return batch, self._on_cut(batch, loss_fn, fail)


@dataclass(frozen=True)
class GradientSpike(Fault):
    """The gradient is finite, and far too large.

    >>> from torch import ones
    >>> x = ones((), requires_grad=True)
    >>> _, loss_fn = GradientSpike(factor=100).apply(None, lambda model, batch: x * 1)
    >>> loss_fn(None, None).backward()
    >>> x.grad
    tensor(100.)
    """

    factor: float = 1e4

    def apply(self, batch: Any, loss_fn: _LossFn) -> tuple[Any, _LossFn]:
        return batch, _with_loss(loss_fn, lambda loss, part: loss * self.factor)


@dataclass(frozen=True)
class OutOfMemory(Fault):
    """An allocation fails for a batch of more than ``fits`` cuts.

    >>> from torch import ones
    >>> batch = {"inputs": ones(8, 3)}
    >>> OutOfMemory(fits=4).apply(batch, lambda model, batch: ones(()))[1](None, batch)
    Traceback (most recent call last):
    RuntimeError: CUDA out of memory...
    """

    fits: int | None = None
    """None: half of the batch."""

    in_backward: bool = False
    """Fail halfway through the backward pass, when some gradients are already in place."""

    def apply(self, batch: Any, loss_fn: _LossFn) -> tuple[Any, _LossFn]:
        fits = (len(batch["inputs"]) + 1) // 2 if self.fits is None else self.fits

        def fail(*_: Any) -> None:
            raise RuntimeError("CUDA out of memory (injected by icefall_stability.testing)")

        def faulty(model: nn.Module, part: Any) -> Any:
            if len(part["inputs"]) <= fits:
                return loss_fn(model, part)
            if not self.in_backward:
                loss_fn(model, part)
                fail()
            weights = [p for p in model.parameters() if p.requires_grad]

            def fail_once(grad: Tensor) -> None:
                hook.remove()
                fail()

            out = loss_fn(model, part)
            hook = weights[(len(weights) - 1) // 2].register_hook(fail_once)
            return out

        return batch, faulty


@dataclass(frozen=True)
class NanWeight(Fault):
    """The model's first parameter turns NaN.

    >>> from torch import ones
    >>> model = nn.Linear(1, 1)
    >>> _, loss_fn = NanWeight().apply(None, lambda model, batch: model(ones(1)))
    >>> loss_fn(model, None).isnan().item()
    True
    """

    def apply(self, batch: Any, loss_fn: _LossFn) -> tuple[Any, _LossFn]:
        return batch, _with_damage(loss_fn, lambda model: next(model.parameters()), math.nan)


@dataclass(frozen=True)
class DeadLayer(Fault):
    """A bias falls so low that the ReLU after it passes nothing. The loss stays finite.

    >>> from torch import ones
    >>> model = nn.Sequential(nn.Linear(1, 2), nn.ReLU())
    >>> _, loss_fn = DeadLayer().apply(None, lambda model, batch: model(ones(1)))
    >>> loss_fn(model, None).tolist()
    [0.0, 0.0]
    """

    bias: str | None = None
    """Its name in ``named_parameters()``. None: the model's first bias."""

    def apply(self, batch: Any, loss_fn: _LossFn) -> tuple[Any, _LossFn]:
        return batch, _with_damage(loss_fn, self._find, -100.0)

    def _find(self, model: nn.Module) -> Tensor:
        for name, parameter in model.named_parameters():
            if name == self.bias or (self.bias is None and name.endswith("bias")):
                return parameter
        raise InputError(
            f"DeadLayer finds no {self.bias or 'bias'} in the model. Give as its bias a name from"
            " model.named_parameters()."
        )


@dataclass(frozen=True)
class Glitch(Fault):
    """The device gets one pass wrong: its loss is NaN, and the same pass then works.

    >>> from torch import ones
    >>> _, loss_fn = Glitch().apply(None, lambda model, batch: ones(()))
    >>> loss_fn(None, None), loss_fn(None, None)
    (tensor(nan), tensor(1.))
    """

    def apply(self, batch: Any, loss_fn: _LossFn) -> tuple[Any, _LossFn]:
        factors = iter([math.nan])
        return batch, _with_loss(loss_fn, lambda loss, part: loss * next(factors, 1.0))


@dataclass(frozen=True)
class Kill(Fault):
    """This process gets SIGKILL, or another signal.

    >>> import multiprocessing, tempfile
    >>> with tempfile.TemporaryDirectory() as exp_dir:
    ...     faults = [Kill(step=40, marker=f"{exp_dir}/killed-at-40")]
    ...     for start in ("first", "second"):
    ...         run = multiprocessing.Process(target=inject, args=(faults, 40, None, None))
    ...         run.start()
    ...         run.join()
    ...         print(start, "start exits with", run.exitcode)
    first start exits with -9
    second start exits with 0
    """

    marker: str | Path | None = None
    """A file that records the kill, so that the restarted run gets past this step."""

    signal: int = SIGKILL
    """``signal.SIGTERM`` rehearses a pre-emption."""

    def apply(self, batch: Any, loss_fn: _LossFn) -> tuple[Any, _LossFn]:
        if self.marker is not None:
            if Path(self.marker).exists():
                return batch, loss_fn
            Path(self.marker).touch()
        os.kill(os.getpid(), self.signal)
        return batch, loss_fn


def _cut_ids(batch: Any) -> list[str]:
    return [cut.id for cut in batch["supervisions"]["cut"]]


def _with_loss(loss_fn: _LossFn, change: Callable[[Tensor, Any], Tensor]) -> _LossFn:
    def faulty(model: nn.Module, part: Any) -> Any:
        out = loss_fn(model, part)
        return (change(out[0], part), *out[1:]) if isinstance(out, tuple) else change(out, part)

    return faulty


def _with_damage(loss_fn: _LossFn, find: Callable[[nn.Module], Tensor], value: float) -> _LossFn:
    """Only the first call does it: a later one may be an audit of a snapshot."""
    due = [True]

    def faulty(model: nn.Module, part: Any) -> Any:
        if due and due.pop():
            find(model).data.fill_(value)
        return loss_fn(model, part)

    return faulty
