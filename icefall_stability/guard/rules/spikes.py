"""When a finite gradient is too unusual to apply."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

WINDOW = 256
"""Recent norms that are kept: several batches of each of icefall's 30 buckets."""
HIGH_RANK = 3
"""The third highest of those is the high quantile. So what has come three times is data."""
HIGH_MULTIPLE = 10.0
"""A spike is at least so many times that quantile. A first batch of harder data stays under it."""
CLIPPED_MARGIN = 10.0
"""Factor on ``spike_ratio`` under a clipper, which makes lesser spikes harmless."""


class Spike(NamedTuple):
    limit: float
    """The norm that it exceeds."""
    usual: float
    """The median norm."""
    remembered: float
    """What it counts as among the recent norms. It is capped, so huge ones never become data."""


def find_spike(
    norm: float, recent: Sequence[float], highest_mean: float, ratio: float
) -> Spike | None:
    """A spike stands out from the median by ``ratio``, and from the high quantile too.

    Args:
      highest_mean: The highest level that the run's norms have had. Hard data gives a gradient
        like that of an untrained model, however small the usual one has become.

    >>> find_spike(50.0, [1.0] * 20, highest_mean=1.0, ratio=10).limit
    10.0
    >>> find_spike(50.0, [1.0] * 17 + [40.0] * 3, highest_mean=1.0, ratio=10) is None
    True
    """
    if not (recent and ratio * min(recent) < norm < math.inf):
        return None
    ordered = sorted(recent)
    usual = ordered[len(ordered) // 2]
    huge = max(ratio * ratio * usual, HIGH_MULTIPLE * highest_mean)
    if len(ordered) <= HIGH_RANK:  # too little is known for anything but a huge one
        limit = huge
    else:
        limit = max(ratio * usual, HIGH_MULTIPLE * ordered[-HIGH_RANK])
    remembered = min(norm, huge / HIGH_MULTIPLE)
    return Spike(limit, usual, remembered) if 0 < limit < norm else None
