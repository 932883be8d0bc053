"""When to take snapshots, and which to keep."""

from __future__ import annotations

from collections.abc import Sequence

from .actions import Decision, SaveSnapshot
from .state import Setup, State
from .thresholds import LIMITS


def is_due(updates: int, first_gap: int) -> bool:
    """The gap stays between a sixteenth and an eighth of the run, and at most 64 first gaps.

    >>> [n for n in range(600, 2100) if is_due(n, 50)]
    [600, 650, 700, 750, 800, 900, 1000, 1100, 1200, 1300, 1400, 1500, 1600, 1800, 2000]
    """
    doublings = (updates // (LIMITS.snapshots_a_doubling * first_gap)).bit_length() - 1
    return updates % (first_gap << min(max(doublings, 0), LIMITS.most_doublings)) == 0


def take(state: State, setup: Setup) -> Decision:
    """Save the present point, and thin out the older ones."""
    progress = state.progress
    kept = [*(n for n in state.snapshots if n < progress.updates), progress.updates]
    pinned = newest(kept, progress.trend.good_until)
    while len(kept) > setup.config.max_snapshots:  # so that the gaps widen into the past
        ages = [2 * kept[-1] - kept[-2] - n for n in kept]
        spare = [i for i in range(1, len(kept) - 1) if kept[i] != pinned]
        del kept[min(spare, key=lambda i: ages[i - 1] / ages[i + 1])]
    return Decision(state._replace(snapshots=tuple(kept)), (SaveSnapshot(False, state.snapshots),))


def replace_newest(state: State) -> Decision:
    """Take a first snapshot, or put the present point in the place of a newest that is gone."""
    taken = state.snapshots or (state.progress.updates,)
    return Decision(state._replace(snapshots=taken), (SaveSnapshot(True, taken),))


def newest(taken: Sequence[int], until: int) -> int:
    return max((n for n in taken if n <= until), default=taken[0])
