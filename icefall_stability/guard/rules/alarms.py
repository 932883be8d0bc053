"""Cheap signals from the training steps. They only ever ask for an audit.

The training loss mixes the model's health with the data and with the loss's own weights.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from .evidence import Gradient

MEMORY = 50
"""Batches in a running mean: enough to average over icefall's 30 buckets."""
JUMP_BATCHES = 3
"""So many high values in a row are a jump. Fewer are just hard batches."""
RISE = 2.0
"""A signal that rises by this factor has left its level. The buckets of one corpus do not."""
NEGLIGIBLE = 0.01
"""A value under this share of the highest is near zero, where any noise is a large ratio."""


@dataclass
class Signal:
    """One number of each step, such as the loss per frame."""

    count: int = 0
    mean: float = 0.0
    highest_mean: float = 0.0
    recent: tuple[float, ...] = ()
    low: float = math.inf
    """The lowest level since the last alarm."""

    def add(self, value: float) -> bool:
        """Returns whether the level has risen, be it by a jump or by a drift of the mean.

        >>> signal = Signal()
        >>> [n for n, value in enumerate([1] * 60 + [9] + [1] * 9 + [9] * 9) if signal.add(value)]
        [72]
        """
        self.count += 1
        self.recent = (*self.recent[1 - JUMP_BATCHES :], value)
        negligible = NEGLIGIBLE * self.highest_mean
        change = value - self.mean
        if self.count > 1:  # one outlier must not carry the mean away
            change = min(change, RISE * (abs(self.mean) + negligible))
        self.mean += change / min(self.count, MEMORY)
        self.highest_mean = max(self.highest_mean, abs(self.mean))

        level = max(self.mean, min(self.recent))
        has_risen = level - self.low > (RISE - 1) * (abs(self.low) + negligible)
        self.low = level if has_risen else min(level, self.low)
        return has_risen

    def has_jumped(self) -> bool:
        """Whether the latest values have left the running mean behind."""
        return min(self.recent) - self.mean > (RISE - 1) * abs(self.mean)


@dataclass
class Alarms:
    """Loss and gradient norm are per frame."""

    loss: Signal = field(default_factory=Signal)
    norm: Signal = field(default_factory=Signal)
    buffers: Signal = field(default_factory=Signal)
    """The norm of the running statistics."""
    lowest_norm: float = math.inf
    """The lowest mean norm since the loss jumped, or an audit found the weights at their best."""
    raised: bool = False

    def add(self, found: Gradient) -> None:
        if self.loss.add(found.loss_per_frame):
            self.raised = True
            if self.loss.has_jumped():  # an accident or other data, with norms of their own
                self.norm, self.lowest_norm = Signal(highest_mean=self.norm.highest_mean), math.inf
        self.raised |= self.norm.add(found.norm / found.frames)
        if found.buffers:
            self.raised |= self.buffers.add(found.buffers)
        if self.norm.count >= MEMORY:  # the first gradients depend on the initialisation
            self.lowest_norm = min(self.lowest_norm, self.norm.mean)

    def norm_has_grown(self) -> bool:
        """Healthy runs show this too, so it counts only together with a worse audit."""
        return self.norm.mean > RISE * self.lowest_norm

    def is_wild(self, loss: float) -> bool:
        """Whether a loss is far above any level that the run has had."""
        return self.loss.count > 0 and loss > RISE * self.loss.highest_mean
