"""Linear warm-up, then power annealing, and further annealing on a validation plateau."""

from __future__ import annotations

import math
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import _LRScheduler  # the only name for it in torch 1.13

_VERSION = 1


class WarmupAnneal(_LRScheduler):
    """With W warm-up steps, update u gets ``lr * u / W`` up to W, then ``lr * (u / W) ** power``.

    Call ``step()`` after each update (a ``Guard`` does), and :meth:`step_validation` after each
    validation. The rates do not depend on the run's length, so a run can be extended at any time.

    Args:
      optimizer: Its groups' rates are the peak rates.
      warmup_steps: W, in updates. 0 and 1 both start at the peak.
      warmup_epochs: W in epochs of ``steps_per_epoch`` updates, in place of ``warmup_steps``.
      power: 0 holds the peak rate, and -0.5 is the inverse square root.
      patience: Anneal after this many validations in a row with no new best; 0 never does.
      plateau_factor: What each such annealing multiplies the rate by.

    >>> import torch
    >>> optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1.0)
    >>> scheduler, rates = WarmupAnneal(optimizer, warmup_steps=2, power=-1), []
    >>> for _ in range(4):
    ...     rates.append(round(scheduler.get_last_lr()[0], 2))
    ...     optimizer.step()
    ...     scheduler.step()
    >>> rates
    [0.5, 1.0, 0.67, 0.5]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: float | None = None,
        *,
        warmup_epochs: float | None = None,
        steps_per_epoch: float | None = None,
        power: float = -0.5,
        patience: int = 0,
        plateau_factor: float = 0.75,
    ) -> None:
        if warmup_steps is None and warmup_epochs is not None and steps_per_epoch is not None:
            warmup_steps = warmup_epochs * steps_per_epoch
        elif warmup_steps is None or warmup_epochs is not None:
            raise ValueError("Give either warmup_steps, or warmup_epochs and steps_per_epoch.")
        if not 0 <= warmup_steps < math.inf:
            raise ValueError(f"The warm-up is {warmup_steps} steps; give 0 or more.")
        if not -math.inf < power <= 0:
            raise ValueError(f"power is {power}; give 0 or a negative number, such as -0.5.")
        if patience < 0:
            raise ValueError(f"patience is {patience}; give a count of validations, or 0.")
        if not 0 < plateau_factor < 1:
            raise ValueError(f"plateau_factor is {plateau_factor}; give one between 0 and 1.")
        self.warmup_steps = max(warmup_steps, 1)
        self.power = power
        self.patience = patience
        self.plateau_factor = plateau_factor
        self.best_loss = math.inf
        self.stale_validations = 0
        self.plateau_scale = 1.0
        super().__init__(optimizer)

    def get_lr(self) -> Any:
        """The groups' rates for the next update."""
        progress = (self.last_epoch + 1) / self.warmup_steps
        shape = progress if progress < 1 else progress**self.power
        return [base_lr * shape * self.plateau_scale for base_lr in self.base_lrs]

    def step_validation(self, loss: float) -> bool:
        """Note a validation loss, the same on every rank. Returns whether the rate was annealed.

        That is the moment to return to the best model, if you want to. A non-finite loss is
        never a new best.

        >>> import torch
        >>> optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=1.0)
        >>> scheduler = WarmupAnneal(optimizer, warmup_steps=0, patience=2)
        >>> [scheduler.step_validation(loss) for loss in (0.5, 0.6, 0.5)], scheduler.get_last_lr()
        ([False, False, True], [0.75])
        """
        if -math.inf < loss < self.best_loss:
            self.best_loss, self.stale_validations = float(loss), 0
            return False
        self.stale_validations += 1
        if not self.patience or self.stale_validations < self.patience:
            return False
        self.stale_validations = 0
        self.plateau_scale *= self.plateau_factor
        self._set_rates()
        return True

    def state_dict(self) -> dict[str, Any]:
        """The position and the peak rates. The constructor's settings are not part of it."""
        return {
            "version": _VERSION,
            "base_lrs": list(self.base_lrs),
            "last_epoch": self.last_epoch,
            "best_loss": self.best_loss,
            "stale_validations": self.stale_validations,
            "plateau_scale": self.plateau_scale,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Go on from :meth:`state_dict`, and put that position's rates into the optimizer."""
        if state_dict.get("version") != _VERSION:
            raise ValueError(
                f"This scheduler state has version {state_dict.get('version')}, not {_VERSION}."
                " It is another scheduler's, or it needs a newer icefall_stability."
            )
        self.base_lrs = list(state_dict["base_lrs"])
        self.last_epoch = state_dict["last_epoch"]
        self.best_loss = state_dict["best_loss"]
        self.stale_validations = state_dict["stale_validations"]
        self.plateau_scale = state_dict["plateau_scale"]
        self._set_rates()

    def _set_rates(self) -> None:
        self._last_lr = self.get_lr()
        for group, rate in zip(self.optimizer.param_groups, self._last_lr):
            group["lr"] = rate
