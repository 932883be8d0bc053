"""Whether the rate is what made a gradient scale collapse. The error and the doctor share this."""

from __future__ import annotations

import math
from collections.abc import Sequence

COLLAPSED_BELOW = 1.0e-05
"""The gradient scale under which icefall gives up."""
NORM_READINGS = 20
"""ScaledAdam takes its median gradient norm every 100 steps, so these span 2,000. Over a whole
run that finishes, it can rise 47-fold."""
FLAT, GROWN = 1.25, 2.0
"""The median norm over its recent lowest. It is about 1 where only the range ran out, and from
1.9 up in a runaway. Between these two limits it decides nothing."""
_FEWEST_READINGS = 4
"""The first three are taken by step 40, and show nothing but the opening descent."""
_AT_ONCE_STEPS = 300
_TINY_RATES = {"base_lr": 5e-3, "initial_lr": 5e-4, "lr": 5e-4}
"""About a tenth of icefall's default for that setting, which is what its fine-tuning uses."""


def collapsed_at_once(steps: float, key: str = "lr", rate: float = 0.0) -> bool:
    """Whether too few steps were taken, at too low a rate, to move the weights that far.

    >>> collapsed_at_once(100, "base_lr", 0.0045), collapsed_at_once(100, "base_lr", 0.045)
    (True, False)
    """
    return steps <= _AT_ONCE_STEPS and rate <= _TINY_RATES[key]


def norm_growth(medians: Sequence[float]) -> float | None:
    """The last median gradient norm over the lowest recent one; None with too few to tell.

    >>> norm_growth([900, 400, 100, 150, 700]), norm_growth([900, 400])
    (7.0, None)
    """
    recent = [median for median in medians if 0 < median < math.inf][-NORM_READINGS:]
    return recent[-1] / min(recent) if len(recent) >= _FEWEST_READINGS else None
