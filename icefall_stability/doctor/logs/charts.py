"""The run's numbers as one SVG figure. It holds no text from the log."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .timeline import Timeline

Curve = Sequence[tuple[int, float]]
_STEP, _VALUE = itemgetter(0), itemgetter(1)

_MOST_POINTS = 900  # in a curve: one for each pixel
_LARGEST = 1e100  # matplotlib's own arithmetic overflows on far larger values
_OPENING = 0.2  # of the run: the steep descent and the warm-up, which must not set the axis
_LOG_AXIS_RATIO = 20
# Tones that can be read on light and on dark paper.
_GREY, _BLUE, _RED = "#7a8590", "#2f81d7", "#e0443b"
_STYLES: dict[str, dict[str, Any]] = {
    "one batch": {"color": _BLUE, "alpha": 0.3, "linewidth": 0.8},
    "validation": {"color": "#14a08c", "marker": "o", "markersize": 3},
    "restart": {"color": _GREY, "linestyle": "--"},
    "onset": {"color": _RED, "linestyle": "--"},
    "rollback": {"color": "#9a6be8"},
    "quarantine": {"color": "#d08a10", "ymax": 0.12, "linewidth": 2.5},
}
_THEME: Any = {
    **dict.fromkeys(["text.color", "axes.edgecolor", "xtick.color", "ytick.color"], _GREY),
    **{"axes.spines.top": False, "axes.spines.right": False, "axes.titlelocation": "left"},
    **{"axes.grid": True, "grid.color": _GREY, "grid.alpha": 0.2, "lines.linewidth": 1.2},
    **{"axes.titleweight": "bold", "font.size": 8, "svg.fonttype": "none", "svg.hashsalt": ""},
}


class Mark(NamedTuple):
    kind: str
    step: int
    text: str


def draw(timeline: Timeline, marks: Sequence[Mark]) -> dict[str, str]:
    """The figure's ``svg`` and its ``title``, or nothing if the log has no numbers."""

    def column(name: str) -> list[tuple[int, float]]:
        return [(p.step, getattr(p, name)) for p in timeline.points if getattr(p, name) is not None]

    validation, scales, norms = (
        [(reading.step, reading.value) for reading in readings]
        for readings in (timeline.validations, timeline.small_scales, timeline.norms)
    )
    losses = {"one batch": column("loss"), "tot_loss": column("tot_loss"), "validation": validation}
    charts = {
        "Loss": losses,
        "Learning rate": {"": column("lr")},
        "Gradient scale": {"": sorted(column("scale") + scales, key=_STEP)},
        "Gradient norm": {"": norms},
    }
    charts = {title: curves for title, curves in charts.items() if any(curves.values())}
    if not charts:
        return {}
    heights = [2.4 if title == "Loss" else 1.3 for title in charts]
    with matplotlib.rc_context(_THEME):
        figure = Figure(figsize=(10, sum(heights)), layout="constrained")
        rows = figure.subplots(
            len(charts), sharex=True, squeeze=False, gridspec_kw={"height_ratios": heights}
        )
        for (axes,), (title, curves) in zip(rows, charts.items()):
            axes.set_title(title)
            _plot(axes, curves, marks)
        handles, labels = rows[0, 0].get_legend_handles_labels()
        keys = dict(zip(labels, handles))
        figure.legend(keys.values(), keys, ncol=len(keys) or 1, frameon=False, borderaxespad=0)
        svg = io.StringIO()
        no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(svg, format="svg", transparent=True, metadata=no_metadata)
    return {"title": ", ".join(charts), "svg": "<svg" + svg.getvalue().partition("<svg")[2]}


def _plot(axes: Any, curves: dict[str, list[tuple[int, float]]], marks: Sequence[Mark]) -> None:
    finite = {name: [p for p in curve if abs(p[1]) < _LARGEST] for name, curve in curves.items()}
    for name, curve in finite.items():
        if curve:
            style = _STYLES.get(name, {"color": _BLUE, "marker": "." if len(curve) < 4 else ""})
            axes.plot(*zip(*_extremes(curve)), label=name, **style)
    if bad := [p for curve in curves.values() for p in curve if not math.isfinite(p[1])]:
        steps, top = [step for step, _ in _extremes(bad)], axes.get_xaxis_transform()
        axes.plot(steps, [0.96] * len(steps), "x", color=_RED, transform=top, label="NaN or inf")
    for mark in marks:
        axes.axvline(mark.step, label=mark.kind, **_STYLES[mark.kind])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    if points := sorted(point for curve in finite.values() for point in curve):
        values = [value for _, value in points]
        later = values[int(_OPENING * len(values)) :]
        low, high = min(values), min(max(values), 2 * max(later))
        if low > 0 and high > _LOG_AXIS_RATIO * min(later):
            axes.set_yscale("log")
        elif 0 < low < high < max(values):  # so that a late rise of a tenth can be seen
            axes.set_ylim(low - (high - low) / 20, high)


def _extremes(curve: Curve) -> Curve:
    """The lowest and the highest point of each stretch, so that spikes stay."""
    size = math.ceil(2 * len(curve) / _MOST_POINTS)
    stretches = (sorted(curve[i : i + size], key=_VALUE) for i in range(0, len(curve), size))
    return [point for s in stretches for point in sorted({s[0], s[-1]})]
