"""When to take snapshots, and which to keep."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

FIRST_SNAPSHOT = 8
"""Updates. From here they double up to the first gap, since a young model learns fastest."""
SNAPSHOTS_PER_DOUBLING = 8
"""Snapshots before the gap doubles, which keeps it under an eighth of the run."""
MAX_DOUBLINGS = 6
"""So the gap stops at 3,200 updates by default, near icefall's own ``save_every_n``."""


@dataclass(frozen=True)
class Snapshot:
    updates: int
    step: int
    lr: float
    ratio: float = 1.0
    """Its loss on the reference divided by the best snapshot's. Infinite if it is not audited."""
    is_excused: bool = False
    """It was worse than the best, and has passed since there may have been a good reason."""
    file: str = ""
    """The name of a checkpoint of the script's that stands in for a lost snapshot."""

    @property
    def needs_audit(self) -> bool:
        return self.ratio == math.inf


def is_due(updates: int, first_gap: int, calm_since: int = 0) -> bool:
    """The gap grows with the updates since the start, or since the last failure.

    >>> [n for n in range(1, 160) if is_due(n, 50)]
    [8, 16, 32, 50, 100, 150]
    >>> [n for n in range(700, 2100) if is_due(n, 50)]
    [700, 750, 800, 900, 1000, 1100, 1200, 1300, 1400, 1500, 1600, 1800, 2000]
    """
    if updates < first_gap:
        return updates >= FIRST_SNAPSHOT and updates & (updates - 1) == 0
    doublings = (max(updates - calm_since, 0) // (SNAPSHOTS_PER_DOUBLING * first_gap)).bit_length()
    return updates % (first_gap << min(max(doublings - 1, 0), MAX_DOUBLINGS)) == 0


def thinned(snapshots: Sequence[Snapshot], best: int, most: int) -> tuple[Snapshot, ...]:
    """At most so many, with gaps that widen into the past. The first, the best and the newest stay.

    >>> snapshots = [Snapshot(n, n, 0.1) for n in range(0, 700, 100)]
    >>> [s.updates for s in thinned(snapshots, best=100, most=5)]
    [0, 100, 400, 500, 600]
    """
    kept = list(snapshots)
    while len(kept) > most:
        next_due = 2 * kept[-1].updates - kept[-2].updates
        ages = [next_due - snapshot.updates for snapshot in kept]
        spare = [n for n in range(1, len(kept) - 1) if kept[n].updates != best]
        # Drop the one whose neighbours are closest in age.
        del kept[min(spare, key=lambda n: ages[n - 1] / ages[n + 1])]
    return tuple(kept)
