"""Read an audit's losses: which snapshot is the best, and how far others are from it."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .health import Health
from .retention import Snapshot
from .thresholds import LIMITS


class Losses(NamedTuple):
    """Of one set of weights."""

    values: Sequence[float]
    """For each batch of each rank; infinite where it failed."""
    hearing: tuple[float, float] | None = None
    """If it was tested: one batch's loss, and its loss with other audio."""

    @property
    def deaf(self) -> bool:
        return self.hearing is not None and self.hearing[0] == self.hearing[1]


class Comparison:
    """Batches on which all weights fail say nothing, and are left out."""

    def __init__(
        self,
        frames: Sequence[float],
        present: Losses,
        snapshots: Mapping[Snapshot, Losses],
        health: Health,
    ) -> None:
        self._health = health
        self._frames = frames
        self.present = present
        self.snapshots = snapshots
        everyone = [present, *snapshots.values()]
        self._batches = [
            n for n in range(len(frames)) if any(math.isfinite(w.values[n]) for w in everyone)
        ]
        hearing = [self._mean(w.values) for w in everyone if not w.deaf]
        self._deaf_above = LIMITS.deaf_loss_share * min(hearing, default=math.inf)
        usable = [s for s, losses in snapshots.items() if math.isfinite(self._score(losses))]
        self.best: Snapshot | None = min(
            usable, key=lambda s: (self._score(snapshots[s]), -s.updates), default=None
        )
        self.deaf = self._is_deaf(present)

    def ratio(self, losses: Losses) -> float:
        """Their loss over the best's. One batch alone never makes the case against them."""
        if self.best is None:
            return 1.0
        if not math.isfinite(self._score(losses)):
            return math.inf
        reference, batches = self.snapshots[self.best].values, self._batches
        if len(batches) > 2:
            batches = sorted(batches, key=lambda n: losses.values[n] - reference[n])[:-1]
        return self._health.ratio(*(self._mean(v, batches) for v in (losses.values, reference)))

    def best_is_untrained(self) -> bool:
        """Whether nothing has beaten the start, and that makes next to no use of its input."""
        best = self.best
        return best is not None and not best.updates and self._hardly_hears(self.snapshots[best])

    def ignores_audio(self) -> bool:
        """Whether the model knows no more than how often each token comes.
        A dead CTC model's loss is far under an untrained one's, so no comparison shows this."""
        unsolved = (
            self._mean(self.present.values) > LIMITS.deaf_loss_share * self._health.highest_loss
        )
        return unsolved and self._hardly_hears(self.present)

    def has_always_ignored_audio(self) -> bool:
        return self.ignores_audio() and all(map(self._hardly_hears, self.snapshots.values()))

    def loss(self, losses: Losses) -> float:
        """Their loss a frame on the median batch."""
        each = [losses.values[n] / max(self._frames[n], 1) for n in self._batches]
        return statistics.median_low(each or [0.0])

    def _hardly_hears(self, losses: Losses) -> bool:
        hearing = losses.hearing
        change = abs(self._health.ratio(*hearing[::-1]) - 1) if hearing else math.inf
        return change < LIMITS.trained_hearing

    def _is_deaf(self, losses: Losses) -> bool:
        """Ignoring the input is death only where other weights use it, and the task is unsolved."""
        return losses.deaf and self._mean(losses.values) > self._deaf_above

    def _score(self, losses: Losses) -> float:
        return math.inf if self._is_deaf(losses) else self._mean(losses.values)

    def _mean(self, values: Sequence[float], batches: Sequence[int] = ()) -> float:
        batches = batches or self._batches
        frames = sum(self._frames[n] for n in batches)
        return sum(values[n] for n in batches) / frames if frames else math.inf
