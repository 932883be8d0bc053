"""What the validation loss says."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from statistics import median

from ..terminal import count
from .crashes import CHECK_DATA
from .findings import FAILED, NOTE, WARNING, Finding
from .series import RankLog, Reading, Series
from .timeline import Timeline

_BEGINS_TRAINED = re.compile(r"finetune|pretrained|init_ckpt|^checkpoint$|^start_batch$")
_UNTRAINED_LOSS = 1.0  # per frame: under it, a model has learnt something, whatever the log says
_RUINED = 1.5  # times a trained model's first losses: more than overfitting or new weights explain
_OVERFITTING = 1.1  # times the best, in each of the last three readings
_PLATEAU = 0.98  # times the best before the last quarter of the readings
_FEWEST_READINGS = 6


def find_no_gain(timeline: Timeline) -> Finding | None:
    """Validation that ends above where it began.

    For a new model that is failure. A trained one may merely overfit, so its training loss must
    have risen too.
    """
    values = _finite(timeline.validations)
    recent = _finite(timeline.since_rollback.validations)
    if len(values) < 2 or not recent or not timeline.points or not _above(recent[-1], values[0]):
        return None
    first, last = values[0], recent[-1]
    message = f"Validation ends at {last.value:.4g}, above the {first.value:.4g} at which it began"
    if first.value >= _UNTRAINED_LOSS and _from_scratch(timeline.origin):
        message += ": the model is no better than untrained."
    elif last.value > _RUINED * first.value and _training_rose(timeline):
        message += ", and the training loss has risen too: training has ruined the model."
    else:
        return None
    best = min(values, key=lambda v: v.value)
    onset = next((p for p in timeline.points if p.step >= best.step), timeline.points[-1])
    ended = timeline.last.finished or timeline.last.verdict
    settled = ended or (len(values) > 2 and _above(values[-2], first))
    advice = f"Lower the rate. If it learns at no rate, check the tokens. {CHECK_DATA}."
    severity = FAILED if settled else WARNING  # one reading in mid-run may yet pass
    return Finding("no_gain", severity, message, advice, (first.line, last.line), onset)


def _finite(readings: list[Reading]) -> list[Reading]:
    return [reading for reading in readings if 0 < reading.value < math.inf]


def _above(now: Reading, then: Reading) -> bool:
    """In the total, and in one of its terms: the total alone also rises with their weights."""
    terms = [now.terms[name] > value for name, value in then.terms.items() if name in now.terms]
    return now.value > then.value and (any(terms) or not terms)


def _from_scratch(origin: RankLog) -> bool:
    loads = any(value for key, value in origin.params.items() if _BEGINS_TRAINED.search(key))
    opens_the_run = bool(origin.points) and origin.points[0].epoch <= 1
    return opens_the_run and not (loads or origin.pretrained)


def _training_rose(series: Series) -> bool:
    losses = [p.tot_loss for p in series.points if p.tot_loss]
    return len(losses) > 1 and median(losses[1:][-5:]) > _RUINED * losses[0]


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
    values = _finite(values)
    if len(values) < _FEWEST_READINGS:
        return
    best = min(values, key=lambda v: v.value)
    if min(v.value for v in values[-3:]) > _OVERFITTING * best.value:
        message = (
            f"Validation has risen from {best.value:.4g} to {values[-1].value:.4g} while the"
            " training loss has not: the model is probably overfitting."
        )
        advice = "Decode with earlier checkpoints, or add data or augmentation."
        yield Finding("overfitting", WARNING, message, advice, (best.line, values[-1].line))
        return
    recent = max(4, len(values) // 4)
    if best.value > _PLATEAU * min(v.value for v in values[:-recent]):
        message = f"Validation has gained under 2% in its last {count(recent, 'reading')}."
        yield Finding("plateau", NOTE, message)
