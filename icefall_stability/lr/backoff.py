"""Lower ``base_lr`` on a live optimizer and scheduler, whatever their classes."""

from __future__ import annotations

import math
from typing import Any

LADDER_FLOOR = 0.02
LADDER_TOP = 0.05
_LADDER_STEP = 0.005
_ROUNDING = 1e-9

# Every place where icefall's and torch's schedulers keep a rate.
_GROUP_RATES = ("lr", "base_lr", "initial_lr", "max_lr", "min_lr", "swa_lr")
_SCHEDULER_RATES = ("base_lrs", "max_lrs", "min_lrs", "_last_lr", "eta_min")


def next_base_lr(base_lr: float) -> float | None:
    """The next ``base_lr`` that icefall advises for ScaledAdam, or None where its advice ends.

    That advice, the "ladder", is for training from scratch: 0.005 lower each time, down to 0.02.
    A rate above it halves until it reaches the top rung, 0.05.

    >>> [next_base_lr(lr) for lr in (0.045, 0.025, 0.022, 0.08)]
    [0.04, 0.02, 0.02, 0.05]

    None does not mean that no lower rate can help. At 0.02 or under, as in fine-tuning,
    :func:`back_off_base_lr` halves the rate, and the grad-scale error and the doctor advise that.

    >>> next_base_lr(0.02), next_base_lr(0.0045)
    (None, None)
    """
    _check_rate(base_lr)
    if base_lr <= LADDER_FLOOR + _ROUNDING:
        return None
    if base_lr > LADDER_TOP + _LADDER_STEP + _ROUNDING:
        return max(base_lr / 2, LADDER_TOP)
    return max(round(base_lr - _LADDER_STEP, 9), LADDER_FLOOR)


def advised_base_lr(base_lr: float) -> float:
    """The rate to restart with: the next rung, or half where the ladder has ended.

    >>> [advised_base_lr(lr) for lr in (0.045, 0.02, 0.0045)]
    [0.04, 0.01, 0.00225]
    """
    return next_base_lr(base_lr) or base_lr / 2


def is_scaled_adam(optimizer: Any) -> bool:
    """By its name, or by a setting that only it has."""
    return any("ScaledAdam" in cls.__name__ for cls in type(optimizer).__mro__) or any(
        "scalar_lr_scale" in group for group in optimizer.param_groups
    )


def on_ladder(base_lr: float, scaled_adam: bool) -> bool:
    """Whether icefall's advice of 0.005 a step applies: ScaledAdam, above 0.02, up to 0.05."""
    within = LADDER_FLOOR + _ROUNDING < base_lr <= LADDER_TOP + _ROUNDING
    return within and scaled_adam


def lowered(base_lr: float, scaled_adam: bool, factor: float) -> float:
    """One back-off: a rung of the ladder where that applies, else ``factor`` times the rate."""
    rung = next_base_lr(base_lr) if on_ladder(base_lr, scaled_adam) else None
    return rung or float(f"{base_lr * factor:.12g}")


def back_off_base_lr(
    base_lr: float, optimizer: Any, scheduler: Any = None, *, factor: float = 0.5
) -> float:
    """Lower the rate of a live run, so that the scheduler's next step keeps it lower.

    ScaledAdam above 0.02 and up to 0.05 takes icefall's step of 0.005, as :func:`next_base_lr`
    gives it. Any other rate or optimizer is halved. Use it when the model is running away; it
    does not help a healthy model that has outgrown fp16.

    Args:
      base_lr: The rate in force.
      optimizer: Its groups keep their ratios.
      scheduler: Eden, one of torch's schedulers, or None.
      factor: What the rate is multiplied by where icefall's step does not apply.

    Returns:
      The new ``base_lr``.

    >>> import torch
    >>> optimizer = torch.optim.Adam(torch.nn.Linear(1, 1).parameters(), lr=0.0045)
    >>> scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    >>> back_off_base_lr(0.0045, optimizer, scheduler)
    0.00225
    >>> optimizer.step()
    >>> scheduler.step()  # this would have undone a change to the optimizer alone
    >>> optimizer.param_groups[0]["lr"]
    0.00225
    """
    _check_rate(base_lr)
    if not 0 < factor < 1:
        raise ValueError(f"factor is {factor}; give a number between 0 and 1, such as 0.5.")
    new = lowered(base_lr, is_scaled_adam(optimizer), factor)
    rescale_rates(optimizer, scheduler, old=base_lr, new=new)
    return new


def rescale_rates(optimizer: Any, scheduler: Any, *, old: float, new: float) -> None:
    """Multiply every rate that the optimizer and the scheduler hold by ``new / old``."""
    rescale_groups(optimizer.param_groups, old=old, new=new)
    rescale_scheduler(scheduler, old=old, new=new)


def rescale_groups(groups: list[dict[str, Any]], *, old: float, new: float) -> None:
    """Like :func:`rescale_rates`, for an optimizer's groups alone."""
    for group in groups:
        for key in _GROUP_RATES:
            if key in group:
                group[key] = _rescaled(group[key], old, new)


def rescale_scheduler(scheduler: Any, *, old: float, new: float) -> None:
    """Like :func:`rescale_rates`, for a scheduler (and those it chains) alone."""
    for key in _SCHEDULER_RATES:
        if key in getattr(scheduler, "__dict__", ()):
            setattr(scheduler, key, _rescaled(getattr(scheduler, key), old, new))
    for inner in getattr(scheduler, "_schedulers", ()):
        rescale_scheduler(inner, old=old, new=new)


def _rescaled(value: Any, old: float, new: float) -> Any:
    if isinstance(value, (list, tuple)):
        return [_rescaled(item, old, new) for item in value]
    # Dividing first turns a rate equal to `old` into exactly `new`.
    return value if old == new else value / old * new


def _check_rate(base_lr: float) -> None:
    if not (math.isfinite(base_lr) and base_lr > 0):
        raise ValueError(f"base_lr is {base_lr}; give a positive number, such as 0.045.")
