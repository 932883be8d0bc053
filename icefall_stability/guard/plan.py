"""When to take snapshots, which to keep, where to return, and at what rate: pure functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

QUICK = 200
"""Updates: a failure within so many of the start, or of a rollback, came quickly."""


class Setback(NamedTuple):
    """One rollback. The first three are counts of updates."""

    failed_at: int
    returned_to: int
    lasted: int
    cause: str
    base_lr: float
    """The rate that failed."""


def snapshot_due(updates: int, first_gap: int) -> bool:
    """The gap stays between a sixteenth and an eighth of the run, and at most 64 first gaps.

    >>> [n for n in range(600, 2100) if snapshot_due(n, 50)]
    [600, 650, 700, 750, 800, 900, 1000, 1100, 1200, 1300, 1400, 1500, 1600, 1800, 2000]
    """
    doublings = min(max((updates // (8 * first_gap)).bit_length() - 1, 0), 6)
    return updates % (first_gap << doublings) == 0


def thinned(taken: Sequence[int], good_until: int, most: int) -> list[int]:
    """Keep the first, the last, the last from before the decay, and ever wider gaps between.

    >>> thinned([0, 100, 200, 250, 300, 350], good_until=340, most=5)
    [0, 200, 250, 300, 350]
    """
    kept = list(taken)
    pinned = target(kept, good_until, None, 0)
    while len(kept) > most:
        ages = [2 * kept[-1] - kept[-2] - n for n in kept]
        spare = [i for i in range(1, len(kept) - 1) if kept[i] != pinned]
        del kept[min(spare, key=lambda i: ages[i - 1] / ages[i + 1])]
    return kept


def recurs(updates: int, last: Setback | None) -> bool:
    """Whether a failure now came before the run got well past the last one."""
    return last is not None and updates <= last.failed_at + max(QUICK, last.lasted // 4)


def target(taken: Sequence[int], good_until: int, last: Setback | None, updates: int) -> int:
    """The snapshot to return to: before the loss left its best, and further back each time.

    >>> target([0, 200, 400], 450, None, 470)
    400
    >>> target([0, 200, 400], 450, Setback(470, 400, 470, "weights", 0.01), 480)
    200
    """
    if last is not None and recurs(updates, last):
        good_until = min(good_until, last.returned_to - 1)
    return max((n for n in taken if n <= good_until), default=taken[0])


def warm_up_length(failed_at: int) -> int:
    """Updates over which the rate rises again after a rollback."""
    return min(max(failed_at // 20, 50), 1000)


def rate_is_innocent(setbacks: Sequence[Setback]) -> bool:
    """Whether lower rates failed about as soon as the first, and all of them soon."""
    lasted = [s.lasted for s in setbacks]
    soon = max(lasted) <= min(QUICK, 2 * lasted[0] + 50)
    return lasted[-1] == 0 or (len(lasted) > 2 and soon)
