"""When to take snapshots, and which to keep."""

from __future__ import annotations

from .actions import Decision, Done, SaveSnapshot
from .observations import Audited
from .state import Setup, Snapshot, State
from .thresholds import LIMITS


def is_due(updates: int, first_gap: int) -> bool:
    """The gap stays between a sixteenth and an eighth of the run, and at most 64 first gaps.

    >>> [n for n in range(600, 2100) if is_due(n, 50)]
    [600, 650, 700, 750, 800, 900, 1000, 1100, 1200, 1300, 1400, 1500, 1600, 1800, 2000]
    """
    doublings = (updates // (LIMITS.snapshots_a_doubling * first_gap)).bit_length() - 1
    return updates % (first_gap << min(max(doublings, 0), LIMITS.most_doublings)) == 0


def take_if_due(state: State, setup: Setup, overdue: bool = False) -> Decision:
    """The last thing in an applied step. Suspect weights are not saved."""
    due = (
        overdue
        or state.snapshot_gone
        or is_due(state.progress.updates, setup.config.snapshot_every)
    )
    if due and not state.suspicion:
        return take(state, setup)
    return Decision(state, (Done(applied=True),))


def take(state: State, setup: Setup) -> Decision:
    """Save the present point, and thin out the older ones so that the gaps widen into the past."""
    before, progress = state.snapshots, state.progress
    loss = progress.health.loss if progress.health.batches else None
    new = Snapshot(progress.updates, progress.step, state.lr, loss)
    kept = [*(s for s in before if s.updates < new.updates), new]
    best = state.best if state.best < new.updates and len(kept) > 1 else new.updates
    state = state._replace(snapshots=tuple(kept), best=best, snapshot_gone=False)
    pinned = {*contenders(state), new}
    while len(kept) > setup.config.max_snapshots:
        ages = [2 * new.updates - kept[-2].updates - s.updates for s in kept]
        spare = [i for i in range(1, len(kept)) if kept[i] not in pinned]
        del kept[min(spare, key=lambda i: ages[i - 1] / ages[i + 1], default=0)]
    return Decision(state._replace(snapshots=tuple(kept)), (SaveSnapshot(pinned, before),))


def contenders(state: State, newest_too: bool = True) -> tuple[Snapshot, ...]:
    """The best, and of those that no audit has judged, the one with the lowest training loss.

    The newest never takes that place: it may hold damage that the training loss had yet to show.
    """
    unjudged = [(s.loss, -s.updates) for s in state.snapshots[:-1] if s.loss is not None]
    chosen = [state.best, -min(unjudged)[1] if unjudged else None]
    chosen += [s.updates for s in state.snapshots[-1:] if newest_too and s.loss is not None]
    return tuple(s for s in state.snapshots if s.updates in chosen)


def judged(state: State, seen: Audited, best: Snapshot | None) -> State:
    """After an audit: without the snapshots that are lost, and with its stand-ins for them."""
    lost = set(seen.action.snapshots).difference(seen.snapshots)
    kept = {s.updates: s for s in (*seen.snapshots, *state.snapshots) if s not in lost}
    snapshots = tuple(s._replace(loss=None) if best else s for _, s in sorted(kept.items()))
    chosen = best.updates if best else state.best if state.best in kept else max(kept, default=0)
    return state._replace(snapshots=snapshots, best=chosen, last_audit=state.progress.updates)
