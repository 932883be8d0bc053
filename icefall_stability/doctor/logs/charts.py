"""One line chart as SVG. The page's style sheet gives it its colours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 960, 58, 20, 8, 22
_COLUMNS = 450


class Curve(NamedTuple):
    name: str
    """Its class in the style sheet."""
    points: Sequence[tuple[int, float]]


class Mark(NamedTuple):
    kind: str
    step: int
    tooltip: str


def draw(
    title: str, curves: Sequence[Curve], marks: Sequence[Mark], steps: tuple[int, int], height: int
) -> str:
    """An empty string if there is nothing finite to draw."""
    finite = [Curve(c.name, [p for p in c.points if abs(p[1]) < 1e300]) for c in curves]
    if not any(curve.points for curve in finite):
        return ""
    first, last = steps[0], max(steps[1], steps[0] + 1)
    low, high = _range([point for curve in finite for point in curve.points], first, last)
    # A warm-up begins near zero: only a wide range later on calls for a logarithmic axis.
    later = [v for curve in finite for s, v in curve.points if s > first + (last - first) / 5]
    log = low > 0 and high / min(later or [low]) > 20
    if log:
        low = max(low, high / 1e8)
    scale = (lambda value: math.log10(max(value, low))) if log else float
    floor = height - _BOTTOM

    def x(step: float) -> float:
        return round(_LEFT + (step - first) / (last - first) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(value: float) -> float:
        share = (scale(value) - scale(low)) / (scale(high) - scale(low))
        return round(floor - 4 - min(share, 50.0) * (floor - _TOP - 8), 1)

    parts = []
    for tick in _log_ticks(low, high) if log else _ticks(low, high, 4):
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_WIDTH - _RIGHT}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{tick:.4g}</text>')
    for tick in _ticks(first, last, min(9, last - first)):
        parts.append(
            f'<text x="{x(tick)}" y="{height - 5}" text-anchor="middle">{tick:,.0f}</text>'
        )
    parts.append(f'<path class="axis" d="M{_LEFT} {floor}H{_WIDTH - _RIGHT}"/>')
    for curve in finite:
        points = [(x(step), y(value), step, value) for step, value in _reduce(curve.points)]
        path = " ".join(f"{px},{py}" for px, py, *_ in points)
        parts.append(f'<polyline class="{curve.name}" points="{path}"/>')
        if len(points) <= (120 if curve.name == "validation" else 3):
            parts += [
                f'<circle class="{curve.name}" cx="{px}" cy="{py}" r="2.5">'
                f"<title>{value:.4g} at step {step:,}</title></circle>"
                for px, py, step, value in points
            ]
    not_finite = {round(x(s)) for c in curves for s, value in c.points if not math.isfinite(value)}
    parts += [f'<path class="nan" d="M{px - 3} {_TOP}l6 6m0-6l-6 6"/>' for px in sorted(not_finite)]
    for (kind, px), mark in {(m.kind, round(x(m.step))): m for m in marks}.items():
        top = floor - 14 if kind == "quarantine" else _TOP
        parts.append(
            f'<g class="mark {kind}"><title>{escape(mark.tooltip)}</title>'
            f'<path d="M{px} {top}V{floor}"/><path class="target" d="M{px} {top}V{floor}"/></g>'
        )
    label = escape(title) + (", logarithmic" if log else "")
    opening = f'<svg viewBox="0 0 {_WIDTH} {height}" role="img" aria-label="{label}">'
    return opening + "".join(parts) + "</svg>"


def _range(points: list[tuple[int, float]], first: int, last: int) -> tuple[float, float]:
    """The opening descent may leave the top, so that a later rise of a tenth can be seen."""
    values = [value for _, value in points]
    later = [value for step, value in points if step > first + (last - first) / 5] or values
    low, high = min(values), max(values)
    if min(later) > 0:
        most = sorted(values)[int(0.98 * len(values))]
        high = min(high, max(1.6 * max(later), most if most < 4 * max(later) else 0.0))
    if high - low <= 1e-9 * abs(high):
        return low - (abs(low) or 1) / 10, high + (abs(high) or 1) / 10
    return low, high


def _reduce(points: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    """At most the lowest and the highest point of each column, so that spikes stay."""
    size = math.ceil(len(points) / _COLUMNS)
    if size <= 2:
        return list(points)
    columns = (points[i : i + size] for i in range(0, len(points), size))
    return [p for c in columns for p in sorted({min(c, key=_value), max(c, key=_value)})]


def _value(point: tuple[int, float]) -> float:
    return point[1]


def _ticks(low: float, high: float, about: int) -> list[float]:
    """
    >>> _ticks(0, 12400, 6)
    [0, 2000, 4000, 6000, 8000, 10000, 12000]
    """
    rough = (high - low) / about
    power = 10 ** math.floor(math.log10(rough))
    gap = min((m * power for m in (1, 2, 5, 10)), key=lambda g: abs(math.log(g / rough)))
    return [i * gap for i in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 1)
    multiples = (1, 3) if high / low < 300 else (1,)
    ticks = [m * 10.0**p for p in powers for m in multiples if low <= m * 10.0**p <= high]
    return ticks[:: math.ceil(len(ticks) / 5)]
