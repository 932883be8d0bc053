"""What the guard reads and writes in the training script's ``params``."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

from ..checkpoint.io import PARTS
from ..err import as_mapping, rate_key

_REWOUND = ("best_train_loss", "best_train_epoch", "best_valid_loss", "best_valid_epoch")
_PLAIN = (bool, int, float, str, PurePath, type(None))


class Script:
    """A view of icefall's ``params``, which may lack any entry."""

    def __init__(self, params: Any) -> None:
        self.params: Any = as_mapping(params)
        self.lr_key = rate_key(self.params)
        self.batch_idx_train: int | None = None
        """For this step; None if the script does not raise it, and the guard counts."""
        self._last_seen: int | None = None

    def next_step(self, last_step: int, holds: bool) -> int:
        """The number of the step that begins. A script that accumulates may count only updates."""
        counter = self.params.get("batch_idx_train")
        self.batch_idx_train = counter if counter != self._last_seen else None
        self._last_seen = counter
        stays = holds and counter is not None
        return self.batch_idx_train or last_step + (not stays)

    @property
    def epoch(self) -> int | None:
        return self.params.get("cur_epoch")

    def epochs_left(self) -> int | None:
        """After the present one, if the script counts from 1."""
        planned = self.params.get("num_epochs")
        return None if planned is None or self.epoch is None else planned - self.epoch

    def is_due(self, period_key: str, step: int) -> bool:
        """Whether icefall saves, or averages, after this step."""
        period = self.params.get(period_key)
        return bool(period) and step % period == 0

    def plain_entries(self) -> dict[str, Any]:
        """Those that a snapshot holds."""
        return {k: v for k, v in self.params.items() if isinstance(v, _PLAIN) and k not in PARTS}

    def rewind(self, step: int, snapshot: Mapping[str, Any]) -> None:
        """Put back the count of batches, and the best losses."""
        if self.params.get("batch_idx_train"):
            self._last_seen = self.params["batch_idx_train"] = step
            self.batch_idx_train = self.batch_idx_train and step
        self.params.update({k: snapshot[k] for k in _REWOUND if k in self.params and k in snapshot})

    @staticmethod
    def command() -> list[str]:
        """The words that start this process."""
        script = Path(sys.argv[0])
        if script.name == "__main__.py":
            return ["python", "-m", script.parent.name, *sys.argv[1:]]
        return ["python", *sys.argv] if script.suffix == ".py" else sys.argv
