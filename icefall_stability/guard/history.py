"""What is normal for this run: pure functions of past gradient norms and losses."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

NORMS_KEPT = 256
_LEAST_ALIKE = 8
_MOST_ALIKE = 48
_LONG_RUN = 1000
_RECENT = 20


class Norm(NamedTuple):
    """One batch's gradient norm, and the batch's size in frames."""

    value: float
    frames: float
    frames_per_cut: float


def spike_limit(batch: Norm, past: Sequence[Sequence[float]], ratio: float) -> float:
    """The norm above which ``batch`` is a spike; infinite while too little is known.

    It must stand out from batches of like duration: from their median, and from their
    upper tail, so that harder data that keeps coming is not a spike.

    >>> past = [Norm(1.0, 4000, 200)] * 10 + [Norm(30.0, 4000, 1000)] * 10
    >>> spike_limit(Norm(0, 4000, 210), past, 10), spike_limit(Norm(0, 4000, 900), past, 10)
    (10.0, 300.0)
    """
    length = batch.frames_per_cut
    alike = [n for n in past if length <= 1.5 * n[2] and n[2] <= 1.5 * length]
    known = len(alike) >= _LEAST_ALIKE
    # A sum over more frames has a larger gradient; one over fewer is noisier, not smaller.
    norms = sorted(
        value * max(1.0, batch.frames / frames, 1.0 if known else length / per_cut)
        for value, frames, per_cut in (alike if known else past)[-_MOST_ALIKE:]
    )
    if len(norms) < _LEAST_ALIKE:
        return float("inf")
    limit = ratio * max(norms[len(norms) // 2], 0.7 * norms[-1 - len(norms) // 12])
    return (limit if known else 2 * limit) or float("inf")


def remembered(usual: Mapping[str, Sequence[float]], batch: Norm) -> dict[str, Sequence[float]]:
    """With one more batch: per octave of duration, a count and the long-run mean norm a frame."""
    count, mean = usual.get(_octave(batch), (0, 0.0))
    count, value = min(count + 1, _LONG_RUN), batch.value / batch.frames
    value = min(value, 10 * mean) if mean else value
    return {**usual, _octave(batch): (count, mean + (value - mean) / count)}


def spike_floor(usual: Mapping[str, Sequence[float]], batch: Norm) -> float:
    """Once a model fits most batches, any other stands out from the recent ones. Yet a gradient
    of the size that the optimizer has long been seeing does no harm."""
    return 4 * usual.get(_octave(batch), (0, 0.0))[1] * batch.frames


def _octave(batch: Norm) -> str:
    return str(int(batch.frames_per_cut).bit_length())


def above(value: float, reference: float, ratio: float) -> bool:
    """``value > ratio * reference``, also for a negative loss."""
    return value - reference > (ratio - 1) * abs(reference)


class Comparison(NamedTuple):
    """One batch's loss under the present weights and under a good snapshot's."""

    now: float
    then: float
    usual_level: float
    """The loss a frame around the time of that snapshot."""

    def model_got_worse(self, ratio: float) -> bool:
        return not math.isfinite(self.now) or above(self.now, self.then, ratio)

    def task_changed(self, level: float, ratio: float) -> bool:
        """Whether the old weights, too, do worse than they did. ``level`` is ``now`` a frame."""
        return above(level * self.then / (self.now or 1.0), self.usual_level, ratio)


class Trend(NamedTuple):
    """The loss a frame over the run."""

    start: float = 0.0
    """The lowest of the first three batches: one may be a spike, or the blow-up may be on."""
    recent: tuple[float, ...] = ()
    slow: float = 0.0
    """A running mean whose memory grows with the run."""
    best: float = 0.0
    """The lowest that ``slow`` has been."""
    good_until: int = 0
    """The last update before the loss left its best level."""
    jump: float = 0.0
    """The largest rise within ten batches since then."""
    warned: bool = False
    doubts: int = 0
    """How often since then the loss stayed wild, but was no worse than an untrained model's."""

    def after(self, level: float, updates: int) -> Trend:
        """With one more batch's loss."""
        recent = (*self.recent[1 - _RECENT :], level)
        if len(recent) <= 3:
            return Trend(min(recent), recent, min(recent), min(recent))
        memory = _memory(updates)
        slow = self.slow + (min(level, self.slow + 2 * abs(self.slow)) - self.slow) / memory
        best = min(self.best, slow)
        at_best = not self._risen(slow, 1.05) and not self.is_wild(level)
        if at_best:
            return Trend(self.start, recent, slow, best, max(self.good_until, updates - memory))
        half = len(recent) // 2
        jump = max(self.jump, statistics.median(recent[half:]) - statistics.median(recent[:half]))
        return self._replace(recent=recent, slow=slow, best=best, jump=jump)

    def is_wild(self, level: float) -> bool:
        """Whether a loss is far above the best level, and above where the run started."""
        return bool(self.recent) and level > self.start and above(level, self.best, 2.0)

    def blown_up(self) -> bool:
        """Whether the loss has stayed wild."""
        if len(self.recent) < _RECENT // 2 or not self.is_wild(self.recent[-1]):
            return False
        return self.is_wild(statistics.median_low(self.recent))

    def just_blew_up(self) -> bool:
        """Whether the last few losses were wild."""
        return all(map(self.is_wild, self.recent[-3:] or [0.0]))

    def drifting(self, updates: int) -> bool:
        """Whether the loss has long been well above its best, and nobody has been told."""
        long = updates - self.good_until > max(100, 4 * _memory(updates))
        return long and not self.warned and self._risen(self.slow, 1.25)

    def rose_suddenly(self) -> bool:
        """Whether most of the rise came at once, as when a recipe changes its loss's weights."""
        return self.jump > (statistics.median_low(self.recent) - self.best) / 2

    def doubted(self) -> Trend:
        """Look again when several more batches are in."""
        return self._replace(recent=self.recent[-3:], doubts=self.doubts + 1)

    def rebased(self, updates: int) -> Trend:
        """Accept the present level as normal: the data or the loss changed, not the model."""
        level = max(self.slow, statistics.median_high(self.recent))
        return Trend(max(self.start, level), self.recent, level, level, updates - _memory(updates))

    def _risen(self, level: float, ratio: float) -> bool:
        # Near a loss of zero any noise is a large ratio.
        return above(level, self.best, ratio) and level - self.best > (ratio - 1) * self.start / 50


def _memory(updates: int) -> int:
    return min(max(updates // 20, 10), 1000)
