"""Whether the fp16 gradient scale is falling."""

from __future__ import annotations

from itertools import takewhile
from statistics import median

from .crashes import CAUSES, LOWER_THE_RATE
from .findings import DEGRADING, FAILED, WARNING, Finding
from .series import Reading, Series

# icefall's own limits.
_SMALL_SCALE = 0.01
_COLLAPSED_SCALE = 1e-5


def find_small_scale(series: Series) -> Finding | None:
    """A scale that has collapsed, is staying small, or was small for a while."""
    readings = [Reading(p.step, p.scale, p.line) for p in series.points if p.scale is not None]
    readings = sorted(readings + series.small_scales, key=lambda reading: reading.step)
    small = [reading for reading in readings if reading.value < _SMALL_SCALE]
    if not small:
        return None
    last = readings[-1]
    # The recipe doubles a small scale now and then: only one near the usual is a recovery.
    usual = median([p.scale for p in series.points if p.scale] or [1.0])
    recovered = max(4 * _SMALL_SCALE, min(0.5, usual / 4))
    spell = list(takewhile(lambda reading: reading.value < recovered, reversed(readings)))[::-1]
    low = [reading for reading in spell if reading.value < _SMALL_SCALE]
    evidence = tuple(dict.fromkeys([(low or small)[0].line, small[-1].line]))
    onset = None
    if spell and series.points:
        earlier = [p for p in series.points if p.step <= spell[0].step and p.line != spell[0].line]
        onset = earlier[-1] if earlier else series.points[0]
    if last.value < _COLLAPSED_SCALE:
        message = f"{CAUSES['scale_collapse'].message} It ended at {last.value:.2g}."
        return Finding("scale_collapse", FAILED, message, LOWER_THE_RATE, evidence, onset)
    if low and last.value < 4 * _SMALL_SCALE and (len(low) > 2 or last.value < _SMALL_SCALE / 10):
        message = f"The gradient scale is down to {last.value:.2g}; icefall stops under 1e-05."
        return Finding("small_scale", DEGRADING, message, LOWER_THE_RATE, evidence, onset)
    message = (
        f"The gradient scale dipped to {min(r.value for r in small):.2g}; it is {last.value:g} now."
    )
    return Finding("scale_dip", WARNING, message, "If it recurs, lower the rate.", evidence)
