"""What the guard reads and writes in the training script's ``params``."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from ..checkpoint.io import PARTS
from ..err import as_mapping, rate_key

PLAIN = (bool, int, float, str, PurePath, type(None))
_REWOUND = ("best_train_loss", "best_train_epoch", "best_valid_loss", "best_valid_epoch")


class IcefallParams:
    """A view of icefall's ``params``. Any entry may be missing."""

    def __init__(self, params: Any) -> None:
        self.values: Any = as_mapping(params)
        self.lr_key = rate_key(self.values)
        self.batch_idx_train: int | None = None
        """For this step; None if the script does not raise it, and the guard counts."""
        self._last_seen: int | None = None

    def next_step(self, last_step: int, holds: bool) -> int:
        """The number of the step that begins. A script that accumulates may count only updates."""
        counter = self.values.get("batch_idx_train")
        self.batch_idx_train = counter if counter != self._last_seen else None
        self._last_seen = counter
        stays = holds and counter is not None
        return self.batch_idx_train or last_step + (not stays)

    @property
    def epoch(self) -> int | None:
        return self.values.get("cur_epoch")

    def epochs_left(self) -> int | None:
        """After the present one, if the script counts from 1."""
        planned = self.values.get("num_epochs")
        return None if planned is None or self.epoch is None else planned - self.epoch

    def is_last_epoch(self, epoch: int | None, first_epoch: int | None) -> bool:
        """Whether it is surely the last. A script that counts from 0 ends one sooner."""
        planned = self.values.get("num_epochs")
        return None not in (planned, epoch) and epoch >= planned - (first_epoch == 0)

    def is_due(self, period_key: str, step: int) -> bool:
        """Whether icefall saves, or averages, after this step."""
        period = self.values.get(period_key)
        return bool(period) and step % period == 0

    def may_save_after(self, step: int) -> bool:
        """Whether the weights go into a checkpoint or into the running average after this step."""
        return self.is_due("save_every_n", step) or self.is_due("average_period", step)

    def averages_after(self, step: int) -> bool:
        """Whether the running average is updated after this step, and not after the next."""
        return self.is_due("average_period", step) and not self.is_due("average_period", step + 1)

    def plain_entries(self, *more: type) -> dict[str, Any]:
        """Those that a snapshot holds, and those of further types."""
        kinds = (*PLAIN, *more)
        return {k: v for k, v in self.values.items() if isinstance(v, kinds) and k not in PARTS}

    def go_on_from(self, checkpoint: Mapping[str, Any], next_epoch: bool) -> None:
        """Set what icefall's ``load_checkpoint_if_available`` sets."""
        keys = (*_REWOUND, "batch_idx_train")
        self.values.update({key: checkpoint[key] for key in keys if key in checkpoint})
        if "cur_epoch" in checkpoint:
            self.values["start_epoch"] = checkpoint["cur_epoch"] + next_epoch

    def rewind(self, step: int, snapshot: Mapping[str, Any]) -> None:
        """Put back the count of batches, and the best losses."""
        if self.values.get("batch_idx_train"):
            self._last_seen = self.values["batch_idx_train"] = step
            self.batch_idx_train = self.batch_idx_train and step
        self.values.update({k: snapshot[k] for k in _REWOUND if k in self.values and k in snapshot})

    def start_flags(
        self, step: int, checkpoint: Mapping[str, Any], goes_on_by_itself: bool
    ) -> dict[str, str]:
        """The flags by which the script goes on from ``checkpoint-<step>.pt``, the latest."""
        if "start_batch" not in self.values and goes_on_by_itself:
            return {"--guard-continue": "1"}
        if "start_batch" not in self.values and "start_epoch" in self.values:
            return {"--start-epoch": str(checkpoint.get("cur_epoch", self.values["start_epoch"]))}
        return {"--start-batch": str(step)}

    @staticmethod
    def command() -> list[str]:
        """The words that start this process, under ``torchrun`` if it is."""
        script, *flags = sys.argv or [""]
        program = ["-m", Path(script).parent.name] if script.endswith("__main__.py") else [script]
        module = getattr(sys.modules["__main__"], "__spec__", None)
        if module is not None and module.origin == script:
            program = ["-m", module.name.removesuffix(".__main__")]
        needs_python = script.endswith(".py")
        if "TORCHELASTIC_RUN_ID" in os.environ:
            return [*_torchrun(os.environ), *["--no_python"] * (not needs_python), *program, *flags]
        return [*["python"] * needs_python, *program, *flags]


def _torchrun(environ: Mapping[str, str]) -> list[str]:
    """Spelt with underscores, which every torch takes."""
    variables = {"nproc_per_node": "LOCAL_WORLD_SIZE", "max_restarts": "TORCHELASTIC_MAX_RESTARTS"}
    if environ.get("WORLD_SIZE") != environ.get("LOCAL_WORLD_SIZE"):
        variables.update(nnodes="GROUP_WORLD_SIZE", node_rank="GROUP_RANK")
        variables.update(master_addr="MASTER_ADDR", master_port="MASTER_PORT")
    known = {flag: environ[name] for flag, name in variables.items() if name in environ}
    return ["torchrun", *(f"--{flag}={value}" for flag, value in known.items())]
