"""Step the scheduler, and keep the rate in force whichever way it restores itself."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..lr.backoff import rescale_groups, rescale_rates, rescale_scheduler


class Rates:
    """The optimizer and its scheduler: Eden (by duck typing), one of torch's, or none."""

    def __init__(self, optimizer: Any, scheduler: Any) -> None:
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.eden = hasattr(scheduler, "step_batch")

    def before_update(self, batch_idx_train: int | None) -> None:
        """Eden steps before the optimizer."""
        if self.eden:
            self.scheduler.step_batch(*(() if batch_idx_train is None else (batch_idx_train,)))

    def after_update(self) -> None:
        """torch's schedulers step after it, but for the one that needs a validation loss."""
        if not (self.eden or isinstance(self.scheduler, (type(None), ReduceLROnPlateau))):
            self.scheduler.step()

    def current(self) -> float:
        """The first group's rate now."""
        return float(self.optimizer.param_groups[0]["lr"])

    def undecayed(self) -> float:
        """The first group's rate before the schedule acts on it."""
        return undecayed(self.optimizer.param_groups[0])

    def guess_base_lr(self) -> float:
        """The rate of the group with the most weights, which no ``lr_scale`` has touched."""
        groups = self.optimizer.param_groups
        main = max(range(len(groups)), key=lambda i: sum(p.numel() for p in groups[i]["params"]))
        if self.eden and hasattr(self.scheduler, "base_lrs"):
            return float(self.scheduler.base_lrs[main])
        return float(groups[main].get("max_lr", undecayed(groups[main])))

    def stock_anchor(self, asked: float, checkpoint: Mapping[str, Any], key: str | None) -> float:
        """The first group's share of ``base_lr`` in a run that has no state of ours."""
        base_lrs = getattr(self.scheduler, "base_lrs", None)
        if self.eden and base_lrs:
            restored = getattr(self.scheduler, "batch", 0) > 0 and asked not in base_lrs
            return base_lrs[0] / (self.guess_base_lr() if restored else asked)
        groups: Sequence[Any] = (checkpoint.get("optimizer") or {}).get("param_groups", ())
        if groups and checkpoint.get(key or ""):
            return undecayed(groups[0]) / checkpoint[key or ""]
        return self.undecayed() / asked

    def enforce(self, base_lr: float, anchor: float) -> float:
        """Put ``base_lr`` in force. The optimizer and the scheduler may each have been restored
        or not, so each is measured by itself. Returns the rate that would have ruled."""
        if not anchor:  # the first group is frozen at a rate of zero
            return base_lr
        found = self.undecayed() / anchor
        ruling = found
        if not math.isclose(found, base_lr):
            rescale_groups(self.optimizer.param_groups, old=found, new=base_lr)
        chained = getattr(self.scheduler, "_schedulers", [self.scheduler])
        if getattr(chained[0], "base_lrs", None):
            found = float(chained[0].base_lrs[0]) / anchor
            ruling = found if self.eden else ruling
        if not math.isclose(found, base_lr):
            rescale_scheduler(self.scheduler, old=found, new=base_lr)
        return ruling

    def restore(self, snapshot: Mapping[str, Any], *, now: float, then: float, new: float) -> None:
        """Load a snapshot's optimizer and scheduler, with ``new`` for its rate ``then``."""
        scheduler = self.scheduler
        epoch = getattr(scheduler, "epoch", None)
        # Whatever rates the scheduler does not restore must match those that it does.
        rescale_scheduler(scheduler, old=now, new=then)
        saved = snapshot["optimizer"]
        later = self.optimizer.state_dict()["param_groups"][len(saved["param_groups"]) :]
        rescale_groups(later, old=now, new=then)  # added since the snapshot
        self.optimizer.load_state_dict({**saved, "param_groups": saved["param_groups"] + later})
        if scheduler is not None and not later:
            scheduler.load_state_dict(snapshot["scheduler"])
        rescale_rates(self.optimizer, scheduler, old=then, new=new)
        if self.eden and epoch is not None and hasattr(scheduler, "step_epoch"):
            scheduler.step_epoch(epoch)


def undecayed(group: Mapping[str, Any]) -> float:
    """A group's rate before the schedule acts on it, as far as the group knows."""
    return float(group.get("base_lr", group.get("initial_lr", group["lr"])))
