"""Whether the loss has left its best level for good."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from statistics import median
from typing import NamedTuple

from .crashes import LOWER_THE_RATE
from .findings import DEGRADING, FAILED, WARNING, Finding
from .series import BatchLine, Reading, Series
from .validation import target_set

_WINDOW_STEPS = 1000
_FEWEST_LINES = 5

# Rises over the best level, as ratios.
_LEFT_ITS_BEST = 1.02
_WITH_ANOTHER_SIGN = 1.05
_ALONE = 1.15
_SUDDEN = 1.5
_BEYOND_REPAIR = 10.0  # over where the run began


class _Best(NamedTuple):
    level: float
    window: Sequence[BatchLine]
    swing: float
    """The rise that this run has come back from at least twice, as a ratio."""


def find_decay(series: Series) -> Finding | None:
    """A rise of the total that a rise of one of its terms bears out.

    With fixed weights a sum cannot rise by more than its terms do. If it does, the recipe has
    changed the weights, as many do in their warm-up.
    """
    total = _find_rise(series, series.points, "The loss")
    terms = next((p.terms for p in reversed(series.points) if p.terms), None)
    if total is None or total.severity != DEGRADING or not terms:
        return total
    rises = [
        _find_rise(series, [_as_total(point, name) for point in series.points], name)
        for name in terms
    ]
    first = min(filter(None, rises), key=_onset_step, default=None)
    if first and _onset_step(first) > _onset_step(total) + _WINDOW_STEPS:
        return replace(first, kind=total.kind, severity=DEGRADING)  # the total rose earlier by plan
    return first and total


def _as_total(point: BatchLine, term: str) -> BatchLine:
    return point._replace(loss=point.terms.get(term), tot_loss=point.terms.get(term))


def _onset_step(finding: Finding) -> int:
    return finding.onset.step if finding.onset else 0


def _find_rise(series: Series, lines: list[BatchLine], name: str) -> Finding | None:
    """A slow rise over a window of steps, or a large one over the last few lines."""
    points = _evenly([p for p in lines if p.tot_loss and 0 < p.tot_loss < math.inf])
    if len(points) < _FEWEST_LINES + 2:
        return None
    spacing = max(1.0, (points[-1].step - points[0].step) / (len(points) - 1))
    size = max(_FEWEST_LINES, round(_WINDOW_STEPS / spacing))
    slow = len(points) >= 2 * size
    best = _best(points[:-_FEWEST_LINES], size if slow else _FEWEST_LINES)
    noise = _noise(best.window)
    floor = max(best.swing**1.25, noise**4)

    kind = signs = None
    latest = points[-_FEWEST_LINES:]
    if slow:
        recent = points[-size:]
        rise = sorted(_levels(recent))[size // 4] / best.level
        lasting = recent[0].step - best.window[-1].step >= _WINDOW_STEPS
        signs = _other_signs(series, best.window, recent)
        needed = max(floor, _WITH_ANOTHER_SIGN if signs else _ALONE)
        if _validation_improves(target_set(series), recent[0].step - 2 * _WINDOW_STEPS, best):
            needed = max(needed, _SUDDEN)  # harder data or more augmentation, not a worse model
        if lasting and rise > needed and median(_levels(latest)) > best.level * needed**0.5:
            kind = "slow_decay"
    # One huge batch lifts tot_loss for hundreds of steps, so the batches must be high too.
    high = [p for p in latest if p.loss and p.tot_loss and not p.loss < 0.7 * p.tot_loss]
    if not kind and len(high) > 3 and min(_levels(latest)) > best.level * max(floor, _SUDDEN):
        kind = "loss_jump"
    if kind is None or (not signs and _tiny(points, latest, best)):
        return None

    if not signs and (earlier := _same_rise_an_epoch_ago(points, best)):
        message = (
            f"The loss is up from {best.level:.4g} to {median(_levels(latest)):.4g}, but it rose at"
            " the same batches of the epoch before, and came back. That is the order of the data,"
            " not decay."
        )
        advice = "Shuffle the whole manifest, for the sampler's buffer mixes only a part of it."
        return Finding("data_order", WARNING, message, advice, (earlier.line, points[-1].line))

    well = best.level * max(_LEFT_ITS_BEST, noise**2, best.swing)
    onset = next(p for p in reversed(points) if (p.tot_loss or 0.0) <= well or p is best.window[0])
    now = median(_levels(latest))
    dead = now > _BEYOND_REPAIR * max(_levels(points[:_FEWEST_LINES]))
    message = (
        f"{name} has risen from {best.level:.4g} to {now:.4g} ({now / best.level - 1:+,.0%})"
        f" and has not come back in {points[-1].step - onset.step:,} steps."
    )
    lowest = min(best.window, key=lambda p: p.tot_loss or 0.0)
    return Finding(
        "diverged" if dead else kind,
        FAILED if dead else DEGRADING,
        " ".join([message, *(signs or [])]),
        LOWER_THE_RATE,
        (lowest.line, points[-1].line),
        onset,
    )


def _same_rise_an_epoch_ago(points: list[BatchLine], best: _Best) -> BatchLine | None:
    """The line at this batch of the last epoch, if the loss was as high there and came back."""
    now = points[-1]
    then = [p for p in points if (p.epoch, p.batch) <= (now.epoch - 1, now.batch)]
    since = points[len(then) :]
    if min(len(then), len(since)) < _FEWEST_LINES + 2:
        return None
    # A young model's descent soon hides a rise, so take the highest point of that stretch.
    ends = range(_FEWEST_LINES, len(then) + 1)
    levels = [median(_levels(then[end - _FEWEST_LINES : end])) for end in ends]
    stretch = sum(point.step > best.window[-1].step for point in points)
    rises = [level / lowest for level, lowest in zip(levels, accumulate(levels, min))]
    level = median(_levels(points[-_FEWEST_LINES:]))
    rose_then = max(rises[-stretch:]) > min(_ALONE, (level / best.level) ** 0.5)
    came_back = _best(since, _FEWEST_LINES).level < best.level * _WITH_ANOTHER_SIGN
    no_worse = level < levels[-1] * _WITH_ANOTHER_SIGN
    return then[-1] if rose_then and came_back and no_worse else None


def _evenly(points: list[BatchLine]) -> list[BatchLine]:
    """Lines at about even steps, and no denser than icefall's usual 50 in a long run."""
    if not points:
        return []
    span = points[-1].step - points[0].step
    gap = 0.9 * max(span / len(points), min(50, span / 100))
    kept = [points[-1]]
    for point in points[-2::-1]:
        if kept[-1].step - point.step >= gap:
            kept.append(point)
    return kept[::-1]


def _levels(points: Sequence[BatchLine]) -> list[float]:
    return [p.tot_loss or 0.0 for p in points]


def _best(points: Sequence[BatchLine], size: int) -> _Best:
    """The window with the lowest median."""
    size, levels = min(size, len(points)), _levels(points)
    best, at, peak, swings = math.inf, 0, 0.0, [1.0, 1.0]
    for i in range(len(points) - size + 1):
        level = sorted(levels[i : i + size])[size // 2]
        if level <= best * _LEFT_ITS_BEST:
            swings.append(max(1.0, peak / best))
            peak = 0.0
        else:
            peak = max(peak, level)
        if level < best:
            best, at = level, i
    return _Best(best, points[at : at + size], sorted(swings)[-2])


def _noise(points: Sequence[BatchLine]) -> float:
    """The usual ratio between neighbouring lines, apart from the trend."""
    changes = [math.log(b) - math.log(a) for a, b in zip(_levels(points), _levels(points[1:]))]
    trend = median(changes)
    return math.exp(min(0.5, median(abs(change - trend) for change in changes)))


def _tiny(points: Sequence[BatchLine], latest: Sequence[BatchLine], best: _Best) -> bool:
    """Near zero, as when a small corpus is learnt by heart, the loss doubles for no reason."""
    now = median(_levels(latest))
    return now < 5 * best.level and now < min(0.05, max(_levels(points[:_FEWEST_LINES])) / 20)


def _validation_improves(validations: Sequence[Reading], since: int, best: _Best) -> bool:
    if len(validations) < 2 or validations[-1].step < max(since, best.window[-1].step):
        return False
    earlier = [v for v in validations[:-1] if v.step > 0]
    return bool(earlier) and validations[-1].value < min(v.value for v in earlier)


def _other_signs(series: Series, then: Sequence[BatchLine], now: Sequence[BatchLine]) -> list[str]:
    signs = []
    scales = [[p.scale for p in window if p.scale] for window in (then, now)]
    if all(scales) and median(scales[1]) <= median(scales[0]) / 4:
        signs.append(
            f"The gradient scale fell from {median(scales[0]):g} to {median(scales[1]):.2g}."
        )
    validations = target_set(series)
    split = bisect_left([v.step for v in validations], then[-1].step)
    if 0 < split < len(validations):
        before, after = min(v.value for v in validations[:split]), validations[-1].value
        if after > before * _WITH_ANOTHER_SIGN:
            signs.append(f"Validation rose from {before:.4g} to {after:.4g}.")
    return signs
