"""Step the scheduler, and keep the rate in force whichever way it restores itself."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from ...lr.backoff import rescale_groups, rescale_rates, rescale_scheduler


@dataclass
class Rates:
    """How the optimizer was left, to compare with after a restart."""

    first_group_lr_ratio: float = 1.0
    """The first group's undecayed rate, divided by ``base_lr``."""
    last_lr_ratio: float = 0.0
    """The first group's rate after the last step, divided by ``base_lr``."""
    has_moments: bool = False


class Schedule:
    """The optimizer and its scheduler: Eden (by duck typing), one of torch's, or none."""

    def __init__(self, optimizer: Any, scheduler: Any, steps: bool = True) -> None:
        self._steps = steps
        self.optimizer = optimizer
        self.scheduler = scheduler
        self.eden = hasattr(scheduler, "step_batch")
        self._moved = False
        self._own_epoch: tuple[int | None, Any] = (None, None)
        """The script's epoch, and the one that it gave Eden for it."""

    def before_update(self, batch_idx_train: int | None) -> None:
        """Eden steps before the optimizer."""
        if self.eden and self._steps:
            self.scheduler.step_batch(*(() if batch_idx_train is None else (batch_idx_train,)))

    def after_update(self) -> None:
        """torch's schedulers step after it, but for the one that needs a validation loss."""
        by_itself = self.eden or isinstance(self.scheduler, (type(None), ReduceLROnPlateau))
        if self._steps and not by_itself:
            self.scheduler.step()

    def follow(self, script_epoch: int | None, epoch: int | None) -> None:
        """Put Eden where the script had it in that earlier epoch; with None, where it has it."""
        if not (script_epoch is not None and self._has_epochs()):
            return
        if self._own_epoch[0] != script_epoch:
            self._own_epoch = script_epoch, self.scheduler.epoch
        wanted = max(self._own_epoch[1] - (0 if epoch is None else script_epoch - epoch), 0)
        if wanted != self.scheduler.epoch and (epoch is not None or self._moved):
            self.scheduler.step_epoch(wanted)
        self._moved = epoch is not None

    def _has_epochs(self) -> bool:
        return (
            self.eden and hasattr(self.scheduler, "epoch") and hasattr(self.scheduler, "step_epoch")
        )

    def rates(self, base_lr: float) -> Rates:
        """Where the first group's rate stands."""
        now = float(self.optimizer.param_groups[0]["lr"])
        return Rates(
            first_group_lr_ratio=self.undecayed() / base_lr,
            last_lr_ratio=now / base_lr,
            has_moments=bool(self.optimizer.state),
        )

    def bare_lr(self) -> float | None:
        """The rate of a restored optimizer, if no schedule keeps an undecayed one."""
        scheduled = self._base_lrs() or _has_base_lr(self.optimizer.param_groups[0])
        return self.undecayed() if self.optimizer.state and not scheduled else None

    def lacking(self, checkpoint: Mapping[str, Any]) -> list[str]:
        """Which of the two a checkpoint cannot restore."""
        if "optimizer" not in checkpoint and self.optimizer.state:
            return []  # icefall's load_checkpoint takes out what it has loaded
        parts = {"optimizer": self.optimizer, "scheduler": self.scheduler}
        return [key for key, part in parts.items() if part is not None and not checkpoint.get(key)]

    def undecayed(self) -> float:
        """The first group's rate before the schedule acts on it."""
        group, base_lrs = self.optimizer.param_groups[0], self._base_lrs()
        return float(base_lrs[0]) if base_lrs and not _has_base_lr(group) else undecayed(group)

    def _base_lrs(self) -> Sequence[float]:
        first = getattr(self.scheduler, "_schedulers", [self.scheduler])[0]
        return getattr(first, "base_lrs", ())

    def guess_base_lr(self) -> float:
        """The rate of the group with the most weights, which no ``lr_scale`` has touched."""
        groups = self.optimizer.param_groups
        main = max(range(len(groups)), key=lambda i: sum(p.numel() for p in groups[i]["params"]))
        if self.eden and hasattr(self.scheduler, "base_lrs"):
            return float(self.scheduler.base_lrs[main])
        return float(groups[main].get("max_lr", undecayed(groups[main])))

    def first_group_lr_ratio(
        self, asked: float, checkpoint: Mapping[str, Any], key: str | None
    ) -> float:
        """The first group's share of ``base_lr`` in a run that has no state of ours."""
        groups: Sequence[Any] = (checkpoint.get("optimizer") or {}).get("param_groups", ())
        if groups and checkpoint.get(key or "") and not self.eden:
            return undecayed(groups[0]) / checkpoint[key or ""]
        base_lrs = self._base_lrs()
        stepped = getattr(self.scheduler, "batch" if self.eden else "last_epoch", 0) > 0
        restored = stepped and asked not in base_lrs
        first = base_lrs[0] if base_lrs and self.eden else self.undecayed()
        return first / (self.guess_base_lr() if restored else asked)

    def undecayed_in_scheduler(self) -> float:
        """The same rate as the scheduler has it. After a restore the two can differ."""
        return float((self._base_lrs() or [self.undecayed()])[0])

    def enforce(self, base_lr: float, in_optimizer: float, in_scheduler: float) -> None:
        """Bring both to ``base_lr`` from where they stand."""
        if not math.isclose(in_optimizer, base_lr):
            rescale_groups(self.optimizer.param_groups, old=in_optimizer, new=base_lr)
        if not math.isclose(in_scheduler, base_lr):
            rescale_scheduler(self.scheduler, old=in_scheduler, new=base_lr)

    def load(self, checkpoint: Mapping[str, Any]) -> None:
        """Load the optimizer and the scheduler. Groups that were added since are kept."""
        saved = checkpoint.get("optimizer") or {"state": {}, "param_groups": []}
        later = self.optimizer.state_dict()["param_groups"][len(saved["param_groups"]) :]
        self.optimizer.load_state_dict({**saved, "param_groups": saved["param_groups"] + later})
        added_since = bool(later and saved["param_groups"])
        if self.scheduler is not None and checkpoint.get("scheduler") and not added_since:
            self.scheduler.load_state_dict(checkpoint["scheduler"])

    @contextlib.contextmanager
    def going_back(self, *, now: float, then: float, new: float) -> Iterator[None]:
        """Around loading a snapshot whose ``base_lr`` was ``then``, to go on with ``new``."""
        epoch = getattr(self.scheduler, "epoch", None)
        # The rates that the snapshot does not restore must match those that it does.
        rescale_rates(self.optimizer, self.scheduler, old=now, new=then)
        yield
        rescale_rates(self.optimizer, self.scheduler, old=then, new=new)
        if self._has_epochs():
            self.scheduler.step_epoch(epoch)


def _has_base_lr(group: Mapping[str, Any]) -> bool:
    return "base_lr" in group or "initial_lr" in group


def undecayed(group: Mapping[str, Any]) -> float:
    """A group's rate before the schedule acts on it, as far as the group knows."""
    return float(group.get("base_lr", group.get("initial_lr", group["lr"])))
