"""The run's numbers as SVG figures. They hold no text from the log or the records."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from .failures import FP16_LIMIT, Failure
from .series import Reading
from .timeline import Timeline

Curve = Sequence[tuple[int, float]]
_STEP, _VALUE = itemgetter(0), itemgetter(1)

_MOST_POINTS = 900  # in a curve: one for each pixel
_LARGEST = 1e100  # matplotlib's own arithmetic overflows on far larger values
_OPENING = 0.2  # of the run: the steep descent and the warm-up, which must not set the axis
_LOG_AXIS_RATIO = 20
# Tones that can be read on light and on dark paper.
_GREY, _BLUE, _RED = "#7a8590", "#2f81d7", "#e0443b"
_MODULE_TONES = (_BLUE, "#d08a10", "#14a08c", "#9a6be8", "#d6559e")
_DEV_TONES = {"validation": "#14a08c", "2nd dev set": "#d08a10", "3rd dev set": "#d6559e"}
_STYLES: dict[str, dict[str, Any]] = {
    "one batch": {"color": _BLUE, "alpha": 0.3, "linewidth": 0.8},
    **{name: {"color": tone, "marker": "o", "markersize": 3} for name, tone in _DEV_TONES.items()},
    "restart": {"color": _GREY, "linestyle": "--"},
    "onset": {"color": _RED, "linestyle": "--"},
    "rollback": {"color": "#9a6be8"},
    "rate_cut": {"color": "#9a6be8", "linestyle": ":"},
    "precision_change": {"color": "#d6559e", "linestyle": ":"},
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


def draw(timeline: Timeline, marks: Sequence[Mark]) -> dict[str, Any]:
    """The figure's ``svg``, its ``title`` and the dev sets' ``tones``; nothing without numbers."""

    def column(name: str) -> list[tuple[int, float]]:
        return [(p.step, getattr(p, name)) for p in timeline.points if getattr(p, name) is not None]

    scales, norms = _curve(timeline.small_scales), _curve(timeline.norms)
    losses = {"one batch": column("loss"), "tot_loss": column("tot_loss")}
    tones = {}
    for (name, readings), (label, tone) in zip(timeline.dev_sets().items(), _DEV_TONES.items()):
        losses[label], tones[name] = _curve(readings), tone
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
        return {"title": ", ".join(charts), "svg": _svg(figure), "tones": tones}


def _curve(readings: Sequence[Reading]) -> list[tuple[int, float]]:
    return [(reading.step, reading.value) for reading in readings]


def draw_headroom(failure: Failure) -> dict[str, Any]:
    """The ``svg`` of the modules that came nearest to fp16's limit, and their ``tones`` by name."""
    curves = {
        module: [(step, value) for step, value in samples if value > 0]
        for module, samples in failure.activations.items()
    }
    peaks = {
        module: max((value for _, value in curve if value < _LARGEST), default=0.0)
        for module, curve in curves.items()
        if curve
    }
    if not peaks:
        return {}
    # An overflow spreads to all later modules, so it is no reason to show one.
    named = [growth.module for growth in failure.grew[:2] if growth.module in peaks]
    shown = dict.fromkeys([*named, *sorted(peaks, key=peaks.__getitem__, reverse=True)])
    tones = dict(zip(shown, _MODULE_TONES))
    with matplotlib.rc_context({**_THEME, "svg.hashsalt": str(failure.folder)}):
        figure = Figure(figsize=(10, 2.4), layout="constrained")
        axes = figure.subplots()
        axes.set_title("Headroom: each module's largest output")
        axes.set_yscale("log")
        axes.axhline(FP16_LIMIT, color=_RED, label=f"fp16's limit, {FP16_LIMIT:,.0f}")
        axes.axvline(failure.step, color=_GREY, linestyle="--", label="the recorded step")
        for module, tone in tones.items():
            if finite := [p for p in curves[module] if 1 / _LARGEST < p[1] < _LARGEST]:
                axes.plot(*zip(*_extremes(finite)), color=tone, marker=".", markersize=4)
        if steps := sorted({s for curve in curves.values() for s, v in curve if v == math.inf}):
            axes.plot(steps, [FP16_LIMIT] * len(steps), "x", color=_RED, label="NaN or inf")
        _count_steps(axes)
        figure.legend(ncol=3, frameon=False, borderaxespad=0)
        return {"svg": _svg(figure), "tones": tones}


def _svg(figure: Figure) -> str:
    svg = io.StringIO()
    no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
    figure.savefig(svg, format="svg", transparent=True, metadata=no_metadata)
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _count_steps(axes: Any) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))
    axes.xaxis.set_major_formatter("{x:,.0f}")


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
        axes.axvline(mark.step, label=mark.kind.replace("_", " "), **_STYLES[mark.kind])
    _count_steps(axes)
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
