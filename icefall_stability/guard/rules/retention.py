"""When to take snapshots, and which to keep."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from .thresholds import LIMITS


@dataclass(frozen=True)
class Snapshot:
    updates: int
    step: int
    lr: float
    loss: float | None = None
    """The training loss at the time, until an audit has judged among the snapshots."""
    file: str = ""
    """Of a checkpoint that stands in for a lost snapshot."""


def is_due(updates: int, first_gap: int) -> bool:
    """The gap stays between a sixteenth and an eighth of the run, and at most 64 first gaps.

    >>> [n for n in range(600, 2100) if is_due(n, 50)]
    [600, 650, 700, 750, 800, 900, 1000, 1100, 1200, 1300, 1400, 1500, 1600, 1800, 2000]
    """
    doublings = (updates // (LIMITS.snapshots_a_doubling * first_gap)).bit_length() - 1
    return updates % (first_gap << min(max(doublings, 0), LIMITS.most_doublings)) == 0


def add_snapshot(state: Any, most: int) -> set[Snapshot]:
    """List the present point, and thin out the older ones. Returns those that must not be lost."""
    before, progress = state.snapshots, state.progress
    loss = progress.health.loss if progress.health.batches else None
    new = Snapshot(progress.updates, progress.step, state.lr, loss)
    kept = [*(s for s in before if s.updates < new.updates), new]
    best = state.best if state.best < new.updates and len(kept) > 1 else new.updates
    state.snapshots, state.best = tuple(kept), best
    pinned = {*snapshots_to_audit(state), new}
    while len(kept) > most:
        ages = [2 * new.updates - kept[-2].updates - s.updates for s in kept]
        spare = [i for i in range(1, len(kept)) if kept[i] not in pinned]
        del kept[min(spare, key=lambda i: ages[i - 1] / ages[i + 1], default=0)]
    state.snapshots = tuple(kept)
    return pinned


def snapshots_to_audit(state: Any, newest_too: bool = True) -> tuple[Snapshot, ...]:
    """The best, and of those that no audit has judged, the one with the lowest training loss.

    The newest never takes that place: it may hold damage that the training loss had yet to show.
    """
    unjudged = [(s.loss, -s.updates) for s in state.snapshots[:-1] if s.loss is not None]
    chosen = [state.best, -min(unjudged)[1] if unjudged else None]
    chosen += [s.updates for s in state.snapshots[-1:] if newest_too and s.loss is not None]
    return tuple(s for s in state.snapshots if s.updates in chosen)


def after_audit(
    state: Any, asked: Collection[Snapshot], measured: Collection[Snapshot], best: Snapshot | None
) -> None:
    """After an audit: without the snapshots that are lost, and with its stand-ins for them."""
    lost = set(asked).difference(measured)
    kept = {s.updates: s for s in (*measured, *state.snapshots) if s not in lost}
    snapshots = tuple(replace(s, loss=None) if best else s for _, s in sorted(kept.items()))
    chosen = best.updates if best else state.best if state.best in kept else max(kept, default=0)
    state.snapshots, state.best, state.last_audit = snapshots, chosen, state.progress.updates
