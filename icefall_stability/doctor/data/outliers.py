"""Faults that show only beside the other cuts of a manifest."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .problems import WARNING, Problem

_FEWEST_FOR_OUTLIERS = 5
_FEWEST_FOR_ORDER = 20
_RATE_FACTOR, _RATE_DEVIATIONS = 2.0, 3.5  # from the median: natural speech stays within either
_SHORT_SECONDS, _LONG_SECONDS = 1.0, 10.0  # a cut between these is never an outlier


def is_duration(value: Any) -> bool:
    """A number of seconds from a microsecond to 115 days. Sums and ratios of these stay finite."""
    return isinstance(value, (int, float)) and 1e-6 <= value <= 1e7


class Measures(NamedTuple):
    """What is compared between cuts."""

    duration: float
    rate: float
    """Characters a second; 0 where there are none."""
    speaker: str | None

    @classmethod
    def of(cls, cut: Any, texts: Sequence[str] = ()) -> Measures | None:
        """None unless the cut has a duration."""
        try:
            if not is_duration(cut.duration):
                return None
        except (TypeError, ValueError, OverflowError):  # a mix of no tracks, or of broken ones
            return None
        if not texts:
            return cls(cut.duration, 0.0, None)
        speech, characters = cut.supervisions, sum(len(text.strip()) for text in texts)
        speaker = str(speech[0].speaker or speech[0].recording_id)
        return cls(cut.duration, characters / sum(s.duration for s in speech), speaker)


class Corpus:
    """A few numbers for each cut of one manifest."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.ids: list[str] = []
        self.lines: list[int] = []
        self.durations: list[float] = []
        self._rates: list[float] = []
        self._speakers: Counter[Any] = Counter()
        self._last_speaker: Any = None
        self._speaker_changes = 0

    def add(self, cut_id: str, line: int, measures: Measures) -> None:
        self.ids.append(cut_id)
        self.lines.append(line)
        self.durations.append(measures.duration)
        self._rates.append(measures.rate)
        if measures.speaker is not None:
            self._speakers[measures.speaker] += 1
            self._speaker_changes += measures.speaker != self._last_speaker
            self._last_speaker = measures.speaker

    def problems(self) -> Iterator[Problem]:
        """Outliers, and the lack of shuffling."""
        yield from self._speaking_rates()
        yield from self._duration_outliers()
        order = self._order()
        if order:
            yield Problem(None, "unshuffled", WARNING, order, self.file, None)

    def _at(self, index: int, kind: str, message: str) -> Problem:
        return Problem(self.ids[index], kind, WARNING, message, self.file, self.lines[index])

    def _speaking_rates(self) -> Iterator[Problem]:
        rates = sorted(filter(None, self._rates))
        if len(rates) < _FEWEST_FOR_OUTLIERS:
            return
        lower, median, upper = _quartiles(rates)
        deviation = math.log(upper / lower) / 1.349  # of the log rate, were it normal
        factor = max(_RATE_FACTOR, math.exp(_RATE_DEVIATIONS * deviation))
        slowest, fastest = median / factor, median * factor
        for i, rate in enumerate(self._rates):
            if rate and not slowest <= rate <= fastest:
                side = "fast" if rate > median else "slow"
                message = f"too {side}: {rate:.1f} characters a second; the median is {median:.1f}"
                yield self._at(i, "speaking_rate", message)

    def _duration_outliers(self) -> Iterator[Problem]:
        if len(self.durations) < _FEWEST_FOR_OUTLIERS:
            return
        _, median, upper = _quartiles(sorted(self.durations))
        shortest, longest = min(_SHORT_SECONDS, median / 5), max(_LONG_SECONDS, 4 * upper)
        for i, seconds in enumerate(self.durations):
            if not shortest <= seconds <= longest:
                side = "long" if seconds > median else "short"
                message = f"too {side}: {seconds:g} s; the median is {median:.3g} s"
                yield self._at(i, "duration_outlier", message)

    def _order(self) -> str | None:
        if len(self.ids) < _FEWEST_FOR_ORDER:
            return None
        spoken = sum(self._speakers.values())
        if spoken >= _FEWEST_FOR_ORDER:
            by_chance = spoken - sum(n * n for n in self._speakers.values()) / spoken
            if self._speaker_changes < by_chance / 2:
                share = 1 - self._speaker_changes / spoken
                return f"{share:.0%} of the cuts follow one of the same speaker or recording"
        rises = sum(map(operator.lt, self.durations, self.durations[1:]))
        falls = sum(map(operator.gt, self.durations, self.durations[1:]))
        if rises + falls >= _FEWEST_FOR_ORDER - 1 and min(rises, falls) < (rises + falls) / 50:
            return "the cuts are sorted by duration"
        unlabelled = len(self._speakers) == spoken >= 5 * _FEWEST_FOR_ORDER
        if unlabelled and sum(map(operator.lt, self.ids, self.ids[1:])) > 0.95 * len(self.ids):
            return "the cuts are sorted by ID"
        return None


def _quartiles(ordered: Sequence[float]) -> tuple[float, float, float]:
    last = len(ordered) - 1
    return ordered[-(-last // 4)], ordered[last // 2], ordered[3 * last // 4]
