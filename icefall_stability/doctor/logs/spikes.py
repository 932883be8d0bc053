"""Single high losses, and the pattern that they come in."""

from __future__ import annotations

import math
from collections import Counter
from statistics import median

from ..terminal import count
from .crashes import CHECK_DATA
from .findings import NOTE, WARNING, Finding
from .series import BatchLine, Series

_NEIGHBOURS = 5
_SMALLEST_SPIKE = 1.5  # times the neighbours
_DEVIATIONS = 5.0


def find_spikes(series: Series, interval: int) -> Finding | None:
    points = [p for p in series.points if p.loss and 0 < p.loss < math.inf]
    spikes = _spikes(points)
    if not spikes:
        return None
    evidence = tuple(dict.fromkeys([spikes[0].line, spikes[-1].line]))

    later_epochs = {p.epoch for p in points if p.batch <= interval} - {points[0].epoch}
    opening = [p for p in spikes if p.batch <= interval]
    epochs = {p.epoch for p in opening}
    if len(epochs) >= max(2, len(later_epochs) / 2) and len(opening) >= len(spikes) / 2:
        return Finding(
            "epoch_start_spikes",
            WARNING,
            f"The loss spikes at the start of {count(len(epochs), 'epoch')}, so each epoch"
            " probably opens with the same odd batches.",
            "Shuffle the manifest, and use a sampler without tail batches"
            " (StableBucketingSampler) or gradient clipping.",
            (opening[0].line, opening[-1].line),
        )
    period = _period(spikes, interval)
    if period:
        return Finding(
            "periodic_spikes",
            WARNING,
            f"The loss spikes about every {period:,} steps ({count(len(spikes), 'time')}), which"
            " points to the order of the data, not to the rate.",
            "Shuffle the manifest across its parts, and look for a job that runs at this period.",
            evidence,
        )
    message = f"{count(len(spikes), 'passing spike')} in the loss, with no pattern."
    return Finding("spikes", NOTE, message, f"{CHECK_DATA}." if len(spikes) > 4 else "", evidence)


def _spikes(points: list[BatchLine]) -> list[BatchLine]:
    """High against both sides, so that neither a steep descent nor a new level counts."""
    logs = [math.log(p.loss or 1.0) for p in points]
    if len(logs) < 2 * _NEIGHBOURS:
        return []
    deviation = median(abs(b - a) for a, b in zip(logs, logs[1:])) / 0.954  # were they normal
    limit = max(math.log(_SMALLEST_SPIKE), _DEVIATIONS * deviation)
    found: list[int] = []
    previous = -2
    for i in range(2, len(logs) - 1):
        before, after = logs[max(0, i - _NEIGHBOURS) : i], logs[i + 1 : i + 1 + _NEIGHBOURS]
        if logs[i] - min(before) > limit and logs[i] - max(median(before), median(after)) > limit:
            if i != previous + 1:  # neighbouring lines are one spike
                found.append(i)
            previous = i
    return [points[i] for i in found]


def _period(spikes: list[BatchLine], interval: int) -> int | None:
    gaps = [b.step - a.step for a, b in zip(spikes, spikes[1:])]
    if len(gaps) < 3:
        return None
    period = Counter(gaps).most_common(1)[0][0]
    slack = min(interval, period / 10)
    regular = sum(abs(gap - period) <= slack for gap in gaps)
    return period if regular >= max(3, 0.6 * len(gaps)) else None
