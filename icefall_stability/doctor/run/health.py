"""Non-finite losses, the gradient scale, and validation."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import takewhile
from statistics import median

from ..wording import count
from .crashes import CAUSES, CHECK_DATA, LOWER_THE_RATE
from .model import DEGRADING, FAILED, NOTE, WARNING, Event, Finding, Point, Series, Start

# icefall's own limits.
_SMALL_SCALE = 0.01
_COLLAPSED_SCALE = 1e-5


def _bad(point: Point) -> bool:
    return point.loss is not None and not math.isfinite(point.loss)


def find_non_finite(series: Series, guarded: bool) -> Finding | None:
    """A model whose loss is no longer finite, or batches that were not and passed."""
    points = [p for p in series.points if p.loss is not None]
    bad = [p for p in points if _bad(p)]
    if not bad:
        return None
    run = len(list(takewhile(_bad, reversed(points))))
    if run and not guarded and _is_dead(points, run, series.validations):
        first, last = points[-run], points[-1]
        good = points[-run - 1] if run < len(points) else None
        message = f"The model is dead: every loss logged since {first.place} is NaN or infinite."
        if good and good.tot_loss and last.tot_loss is not None and last.tot_loss < good.tot_loss:
            message += (
                f" tot_loss only seems to improve ({good.tot_loss:.4g} to {last.tot_loss:.4g}):"
                " it leaves such batches out, but counts their frames."
            )
        advice = f"{CHECK_DATA}: one bad cut can do this. If that finds nothing, lower the rate."
        evidence = (good.line, first.line) if good else (first.line,)
        return Finding("dead_model", FAILED, message, advice, evidence, good or first)
    outcome = (
        "The log ends on one, so it cannot tell yet whether the model survived."
        if run
        else "Finite losses followed, so the model survived."
    )
    message = f"{len(bad):,} of {len(points):,} logged losses are NaN or infinite. {outcome}"
    return Finding("non_finite_loss", WARNING, message, f"{CHECK_DATA}.", (bad[-1].line,))


def _is_dead(points: list[Point], run: int, validations: list[Event]) -> bool:
    first, last, before = points[-run], points[-1], points[:-run][-40:]
    later = [v.value for v in validations if v.step >= last.step]
    if later:  # the weights' own verdict; icefall logs 0 or nothing for a NaN
        if not 0 < abs(later[-1]) < math.inf:
            return True
        if run < 3:
            return False
    if last.tot_loss is None and last.batch >= 10 and "tot_loss[over" in last.line.text:
        return True  # not one finite batch in this epoch
    usual_share = sum(map(_bad, before)) / len(before) if before else 0.0
    if usual_share**run > 0.01:
        return False  # bad cuts keep this run's losses non-finite this often anyway
    if run > 2:
        return True
    if last.scale is None and math.isnan(last.loss or 0.0):
        return True  # without a scaler nothing keeps a NaN gradient from the weights
    if not before or before[-1].epoch != last.epoch or first.batch < 300:
        return run > 1
    return run > 1 or (last.tot_loss or math.inf) < 0.85 * (before[-1].tot_loss or 0.0)


def find_late_nan(start: Start) -> Finding | None:
    """A model can die after the last batch line, and still log "Done!"."""
    if start.nan_activations is None:
        return None
    message = (
        "Activations were NaN after the last batch line, so the log cannot tell whether the model"
        " survived."
    )
    advice = "Run the doctor on the exp dir, where it reads the weights."
    return Finding("non_finite_activations", WARNING, message, advice, (start.nan_activations,))


def find_small_scale(series: Series) -> Finding | None:
    """A scale that has collapsed, is staying small, or was small for a while."""
    readings = [Event(p.step, p.scale, p.line) for p in series.points if p.scale]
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


def find_in_validation(series: Series) -> Iterator[Finding]:
    """For a model that is otherwise well."""
    values = series.validations
    if values and not 0 < abs(values[-1].value) < math.inf:
        yield Finding(
            "non_finite_validation",
            WARNING,
            "The last validation loss is not finite. The log cannot tell whether a dev cut is bad"
            " or a NaN batch has ruined BatchNorm's statistics.",
            "Run check-data on the dev manifest, and the doctor on the exp dir.",
            (values[-1].line,),
        )
        return
    values = [v for v in values if 0 < v.value < math.inf]
    if len(values) < 6:
        return
    best = min(values, key=lambda v: v.value)
    if min(v.value for v in values[-3:]) > 1.1 * best.value:
        message = (
            f"Validation has risen from {best.value:.4g} to {values[-1].value:.4g} while the"
            " training loss has not: the model is probably overfitting."
        )
        advice = "Decode with earlier checkpoints, or add data or augmentation."
        yield Finding("overfitting", WARNING, message, advice, (best.line, values[-1].line))
        return
    recent = max(4, len(values) // 4)
    if best.value > 0.98 * min(v.value for v in values[:-recent]):
        message = f"Validation has gained under 2% in its last {count(recent, 'reading')}."
        yield Finding("plateau", NOTE, message)
