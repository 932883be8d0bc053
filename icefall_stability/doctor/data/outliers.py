"""Faults that show only beside the other cuts of a manifest."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from .manifest import CutFacts
from .problems import ERROR, WARNING, Problem

_FEWEST_FOR_OUTLIERS = 5
_FEWEST_FOR_ORDER = 20


class Corpus:
    """A few numbers for each cut of one manifest."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.ids: list[str] = []
        self.lines: list[int] = []
        self.durations: list[float] = []
        self._rates: list[float] = []  # characters a second; 0 where there are none
        self._layouts: list[tuple[int, float] | None] = []
        self._speakers: Counter[Any] = Counter()
        self._last_speaker: Any = None
        self._speaker_changes = 0

    def add(self, cut: CutFacts, line: int) -> None:
        """Note a cut whose duration is positive and finite."""
        self.ids.append(cut.id)
        self.lines.append(line)
        self.durations.append(cut.duration)
        features = cut.features
        self._layouts.append(
            features and (features["num_features"], features["frame_shift"]) or None
        )
        characters, seconds = 0, 0.0
        for speech in cut.speech:
            characters += len((speech.text or "").strip())
            seconds += speech.duration
        self._rates.append(characters / seconds if 0 < seconds < math.inf else 0.0)
        if cut.speech:
            speaker = cut.speech[0].speaker
            self._speakers[speaker] += 1
            self._speaker_changes += speaker != self._last_speaker
            self._last_speaker = speaker

    def problems(self) -> Iterator[Problem]:
        """Mismatched features, outliers, and the lack of shuffling."""
        yield from self._feature_mismatches()
        yield from self._speaking_rates()
        yield from self._duration_outliers()
        order = self._order()
        if order:
            yield Problem(None, "unshuffled", WARNING, order, self.file, None)

    def _at(self, index: int, kind: str, message: str, severity: str = WARNING) -> Problem:
        return Problem(self.ids[index], kind, severity, message, self.file, self.lines[index])

    def _feature_mismatches(self) -> Iterator[Problem]:
        counts = Counter(filter(None, self._layouts))
        if len(counts) < 2:
            return
        usual = counts.most_common(1)[0][0]
        for i, layout in enumerate(self._layouts):
            if layout and layout != usual:
                message = "{} features every {} s; most cuts have {} every {} s"
                yield self._at(i, "feature_mismatch", message.format(*layout, *usual), ERROR)

    def _speaking_rates(self) -> Iterator[Problem]:
        rates = sorted(filter(None, self._rates))
        if len(rates) < _FEWEST_FOR_OUTLIERS:
            return
        lower, median, upper = _quartiles(rates)
        deviation = math.log(upper / lower) / 1.349  # of the log rate, were it normal
        factor = max(2.0, math.exp(3.5 * deviation))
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
        shortest, longest = min(1.0, median / 5), max(10.0, 4 * upper)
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
