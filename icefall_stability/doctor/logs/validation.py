"""What the validation loss says."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import median

from ..terminal import count
from .crashes import CHECK_DATA
from .findings import DEGRADING, FAILED, NOTE, WARNING, Finding
from .series import BatchLine, Reading, Series, finite
from .timeline import Timeline

_UNTRAINED_LOSS = 1.0  # per frame: under it, a model has learnt something, whatever the log says
_RUINED = 1.5  # times a trained model's first losses: more than overfitting or new weights explain
_OVERFITTING = 1.1  # times the best, in each of the last three readings
_ALL_LOST = 2.0  # times the first, in each of the last two readings
_NO_CHANGE = 0.02  # a smaller rise or fall is noise
_FEWEST_READINGS = 6


def target_set(series: Series) -> list[Reading]:
    """The finite losses of the dev set that training has helped most; the others may forget.

    If it has helped none, the last set: that is where icefall's scripts put the new data.
    """
    sets = [values for values in map(finite, series.dev_sets().values()) if values]

    def gain(values: list[Reading]) -> float:
        return max(_NO_CHANGE, *(-_change(values[0], value) for value in values))

    return max(reversed(sets), key=gain, default=[])


def _change(then: Reading, now: Reading) -> float:
    """As a share. It goes by the loss's terms, since their weights change during the warm-up."""
    before = sum(then.terms.values())
    if before > 0 and then.terms.keys() == now.terms.keys():
        return sum(now.terms.values()) / before - 1
    return now.value / then.value - 1


def find_no_gain(timeline: Timeline) -> Finding | None:
    """Validation that ends above where it began.

    For a new model that is failure. A trained one may merely overfit, so its training loss must
    have risen too.
    """
    values = target_set(timeline)
    recent = finite(timeline.since_rollback.validations)
    if len(values) < 2 or not recent or not timeline.points or not _above(values[-1], values[0]):
        return None
    first, last = values[0], values[-1]
    message = f"{_title(last)} ends at {last.value:.4g}, above its first {first.value:.4g}"
    if first.value >= _UNTRAINED_LOSS and timeline.from_scratch:
        message += ": the model is no better than untrained."
    elif last.value > _RUINED * first.value and _training_rose(timeline):
        message += ", and the training loss has risen too: training has ruined the model."
    else:
        return None
    ended = timeline.last.finished or timeline.last.verdict
    settled = ended or (len(values) > 2 and _above(values[-2], first))
    advice = f"Lower the rate. If it learns at no rate, check the tokens. {CHECK_DATA}."
    severity = FAILED if settled else WARNING  # one reading in mid-run may yet pass
    onset = _line_at(timeline, min(values, key=lambda v: v.value))
    return Finding("no_gain", severity, message, advice, (first.line, last.line), onset)


def _title(reading: Reading) -> str:
    return f"Validation on {reading.name}" if reading.name else "Validation"


def _line_at(series: Series, reading: Reading) -> BatchLine | None:
    later = (point for point in series.points if point.step >= reading.step)
    return next(later, series.points[-1] if series.points else None)


def _above(now: Reading, then: Reading) -> bool:
    """In the total, and in one of its terms: the total alone also rises with their weights."""
    terms = [now.terms[name] > value for name, value in then.terms.items() if name in now.terms]
    return now.value > then.value and (any(terms) or not terms)


def _training_rose(series: Series) -> bool:
    losses = [p.tot_loss for p in series.points if p.tot_loss]
    return len(losses) > 1 and median(losses[1:][-5:]) > _RUINED * losses[0]


def find_in_validation(series: Series) -> Iterator[Finding]:
    """For a model that is otherwise well."""
    latest = [values[-1] for values in series.dev_sets().values()]
    if bad := [reading for reading in latest if not 0 < abs(reading.value) < math.inf]:
        yield Finding(
            "non_finite_validation",
            WARNING,
            f"{_title(bad[0])} ends on a loss that is not finite. The log cannot tell whether a"
            " dev cut is bad or a NaN batch has ruined BatchNorm's statistics.",
            "Run check-data on the dev manifest, and the doctor on the exp dir.",
            (bad[0].line,),
        )
        return
    values = target_set(series)
    if len(values) < 3:
        return
    best, last = min(values, key=lambda v: v.value), values[-1]
    enough, recent = len(values) >= _FEWEST_READINGS, max(4, len(values) // 4)
    all_lost = all(v.value > _ALL_LOST * values[0].value for v in values[-2:])
    all_lost = all_lost and _above(last, values[0])
    if all_lost or (enough and min(v.value for v in values[-3:]) > _OVERFITTING * best.value):
        yield Finding(
            "overfitting",
            DEGRADING if all_lost else WARNING,
            f"{_title(last)} has risen from {best.value:.4g} to {last.value:.4g} while the training"
            " loss has not: the model is probably overfitting.",
            "Decode with earlier checkpoints, or add data or augmentation.",
            (best.line, last.line),
            _line_at(series, best),
        )
    elif enough and best.value > (1 - _NO_CHANGE) * min(v.value for v in values[:-recent]):
        message = f"{_title(last)} has gained under 2% in its last {count(recent, 'reading')}."
        yield Finding("plateau", NOTE, message)


def compare_dev_sets(timeline: Timeline) -> Finding | None:
    """What a fine-tuning with several dev sets has gained, and what it has forgotten."""
    sets = [values for values in map(finite, timeline.dev_sets().values()) if len(values) > 1]
    if len(sets) < 2:
        return None
    said, forgotten = [], []
    for first, *_, last in sets:
        change = _change(first, last)
        verb = "gained" if change < -_NO_CHANGE else "forgot" if change > _NO_CHANGE else "held"
        measure = " in the sum of its terms" if first.terms else ""
        said.append(
            f"It {verb} on {last.name}: the loss went from {first.value:.4g} to {last.value:.4g}"
            f" ({change:+.0%}{measure})."
        )
        if 1 + change > _OVERFITTING:
            forgotten += [first.line, last.line]
    message = f"The fine-tuning has {len(sets)} dev sets. {' '.join(said)}"
    if not forgotten:
        return Finding("fine_tuning", NOTE, message)
    advice = (
        "If the old data matters, mix it in (icefall's `--use-mux 1`), lower the rate, or decode"
        " with an earlier checkpoint."
    )
    return Finding("forgetting", WARNING, message, advice, tuple(forgotten[:2]))
