"""NaN and infinite losses: whether they passed, or the model is dead."""

from __future__ import annotations

import math
from collections import Counter
from itertools import takewhile

from ..terminal import count
from .crashes import CHECK_DATA
from .findings import FAILED, NOTE, WARNING, Finding
from .series import BatchLine, RankLog, Reading, Series


def _bad(point: BatchLine) -> bool:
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


def _is_dead(points: list[BatchLine], run: int, validations: list[Reading]) -> bool:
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


def find_dropped_losses(start: RankLog) -> Finding | None:
    """The recipe left these out of the losses that it logs."""
    if start.dropped_losses is None:
        return None
    message = "The script met cuts whose loss is NaN or infinite."
    return Finding("non_finite_loss", WARNING, message, f"{CHECK_DATA}.", (start.dropped_losses,))


def find_non_finite_module(series: Series) -> Finding | None:
    """Where ``--inf-check`` most often saw a non-finite value first."""
    outputs = [reading for reading in series.inf_checks if reading.value == "output"]
    readings = outputs or series.inf_checks
    if not readings:
        return None
    module, times = Counter(reading.name for reading in readings).most_common(1)[0]
    first = next(reading for reading in readings if reading.name == module)
    message = (
        f"--inf-check saw NaN or infinity first in the {first.value} of {module}"
        f" ({times:,} of {count(len(readings), 'time')}, from about step {first.step:,})."
    )
    if readings[0].name != module:  # once the weights are NaN, the first module always is too
        message += f" The very first time, it was in {readings[0].name}."
    if not outputs:
        message += " In fp16 that is normal now and then: the scaler skips such a step."
        return Finding("non_finite_module", NOTE, message, "", (first.line,))
    advice = (
        "If that is the model's first module, its input is bad: run `icefall-stability check-data"
        " --read-data`. A later one has overflowed: lower the rate, or train in bf16 or fp32."
    )
    return Finding("non_finite_module", WARNING, message, advice, (first.line,))


def find_late_nan(start: RankLog) -> Finding | None:
    """A model can die after the last batch line, and still log "Done!"."""
    if start.nan_activations is None:
        return None
    message = (
        "Activations were NaN after the last batch line, so the log cannot tell whether the model"
        " survived."
    )
    advice = "Run the doctor on the exp dir, where it reads the weights."
    return Finding("non_finite_activations", WARNING, message, advice, (start.nan_activations,))
