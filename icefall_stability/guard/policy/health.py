"""What is normal for this run: the trend of its loss."""

from __future__ import annotations

import statistics
from typing import NamedTuple

_RECENT = 20


def above(value: float, reference: float, ratio: float) -> bool:
    """``value > ratio * reference``, also for a negative loss."""
    return value - reference > (ratio - 1) * abs(reference)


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
