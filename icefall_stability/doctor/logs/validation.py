"""What the validation loss says."""

from __future__ import annotations

import math
from collections.abc import Iterator

from ..terminal import count
from .findings import NOTE, WARNING, Finding
from .series import Series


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
