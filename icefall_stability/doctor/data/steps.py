"""How many steps a run on these cuts will have."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from ..terminal import count
from .problems import WARNING, Fault

# Steps before the transducer loss has its full weight: warm_step in icefall's Zipformer recipes,
# and twice model_warm_step in its Conformer recipes.
_ZIPFORMER_WARM_UP, _CONFORMER_WARM_UP = 2_000, 6_000


class Steps(NamedTuple):
    """A run's length if its batches were full. Padding makes a real run somewhat longer."""

    max_duration: float
    world_size: int
    num_epochs: int
    per_epoch: int
    total: int
    warm_up: int

    def fault(self) -> Fault | None:
        if not 0 < self.total < self.warm_up:
            return None
        message = (
            f"the run ends after about {count(self.total, 'step')}, inside icefall's warm-up of"
            f" {self.warm_up:,}, which alone takes {math.ceil(self.warm_up / self.per_epoch):,}"
            " such epochs"
        )
        return Fault("short_run", WARNING, message)


def count_steps(
    durations: Iterable[float], max_duration: float, world_size: int, num_epochs: int, encoder: str
) -> Steps:
    """
    >>> count_steps([10.0] * 3600, 600, 4, 30, "zipformer")
    Steps(max_duration=600, world_size=4, num_epochs=30, per_epoch=15, total=450, warm_up=2000)
    """
    batches = sum(min(seconds, max_duration) for seconds in durations) / max_duration
    per_epoch = math.ceil(batches / world_size)
    warm_up = _CONFORMER_WARM_UP if encoder == "conformer" else _ZIPFORMER_WARM_UP
    return Steps(max_duration, world_size, num_epochs, per_epoch, per_epoch * num_epochs, warm_up)
