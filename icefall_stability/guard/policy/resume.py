"""Start a run, or take one up again: which rate is in force, and what is off."""

from __future__ import annotations

import math

from ... import events
from ...events import Event
from . import snapshots
from .actions import Decision, Done, SetRate
from .observations import Began, Launched, Loaded, PartsLacking, QuarantineRead, RatesFound
from .quarantine import Quarantine
from .state import Progress, Rates, RollbackHistory, Setup, State
from .thresholds import LIMITS


def fresh(run: str, setup: Setup, step: int = 0, first_group_lr_ratio: float = 1.0) -> State:
    """The state of a run that has not been guarded before."""
    history = RollbackHistory(run, setup.asked_lr, setup.asked_lr, setup.asked_lr)
    return State(history, Progress(step), rates=Rates(first_group_lr_ratio))


def on_loaded(seen: Loaded, state: State, setup: Setup) -> Decision:
    saved, on_disk, asked = seen.saved, seen.on_disk, setup.asked_lr
    history, saved_lr = saved.history, saved.history.base_lr
    if on_disk and on_disk.run == history.run and len(on_disk.rollbacks) > len(history.rollbacks):
        history = on_disk  # it rolled back after this checkpoint was saved

    nothing_new = math.isclose(asked, history.base_lr) or (
        math.isclose(asked, saved_lr) and not setup.lr_is_a_flag
    )
    if not nothing_new and (asked < history.base_lr or history.base_lr >= history.asked_lr):
        history = _started_at(asked, history)._replace(forgiven=len(history.rollbacks))
    told = []
    if history.base_lr < asked:
        kept = (history.base_lr, history.asked_lr, len(history.rollbacks))
        told.append(events.RateKept(saved.progress.step, *kept))

    rates = saved.rates
    if seen.bare_lr is not None:  # that rate is right, also if it was annealed by hand
        rates = rates._replace(first_group_lr_ratio=seen.bare_lr / saved_lr)
    quarantine = Quarantine.of({**saved.quarantine.notes, **state.quarantine.notes})
    state = saved._replace(history=history, rates=rates, quarantine=quarantine, just_loaded=True)
    return Decision(state, (Done(),), told)


def on_launched(seen: Launched, state: State, setup: Setup) -> Decision:
    return Decision(state._replace(launch=seen.launch), (Done(),))


def on_quarantine_read(seen: QuarantineRead, state: State, setup: Setup) -> Decision:
    """The file wins, since the user may have edited it."""
    return Decision(state._replace(quarantine=Quarantine.of(seen.notes)), (Done(),))


def on_rates_found(seen: RatesFound, state: State, setup: Setup) -> Decision:
    """Make the optimizer and the scheduler obey the rate in force. Safe to repeat."""
    if seen.first_group_lr_ratio is not None:
        rates = state.rates._replace(first_group_lr_ratio=seen.first_group_lr_ratio)
        state = state._replace(rates=rates)
    history, ratio, step = state.history, state.rates.first_group_lr_ratio, state.progress.step
    if not ratio:  # the first group is frozen at a rate of zero: there is nothing to measure
        return Decision(state, (Done(),))
    found = SetRate(seen.in_optimizer / ratio, seen.in_scheduler / ratio)
    ruling = found.in_scheduler if setup.eden else found.in_optimizer
    told: list[Event] = []
    lower = 0 < ruling < history.base_lr and not math.isclose(ruling, history.base_lr)
    if lower and history.base_lr == history.asked_lr:
        # Never raise a rate that the script itself would have left low.
        history = _started_at(float(f"{ruling:.12g}"), history)
        told.append(events.RateKept(step, history.base_lr, setup.asked_lr, 0))
    expected = (history.base_lr, setup.asked_lr)
    others = [rate for rate in found if not any(math.isclose(rate, e) for e in expected)]
    if others:
        told.append(events.RateOverridden(step, history.base_lr, others[0]))
    return Decision(state._replace(history=history), (found, Done()), told)


def on_parts_lacking(seen: PartsLacking, state: State, setup: Setup) -> Decision:
    told = events.PartsMissing(state.progress.step, seen.parts)
    state = state._replace(rates=state.rates._replace(has_moments=False))  # one warning will do
    return Decision(state, (Done(),), (told,))


def on_began(seen: Began, state: State, setup: Setup) -> Decision:
    if seen.step is not None:
        state = state.with_progress(step=seen.step)
    if not state.lr:
        state = state._replace(
            rates=state.rates._replace(last_lr_ratio=seen.lr / state.history.base_lr)
        )
    decision = snapshots.take(state, setup) if seen.snapshot_gone else Decision(state, (Done(),))
    return decision.after(events=(events.Running(state.progress.step),))


def check_first_update(found: Rates, state: State) -> list[Event]:
    """Compare the first update after a load with how things were left."""
    left, step, base_lr = state.rates, state.progress.step, state.history.base_lr
    told: list[Event] = []
    if left.has_moments and not found.has_moments:
        told.append(events.OptimizerNotRestored(step))
    before, now = left.last_lr_ratio * base_lr, found.last_lr_ratio * base_lr
    if before > 0 and not before / LIMITS.lr_jump <= now <= before * LIMITS.lr_jump:
        told.append(events.RateJumped(step, before, now))
    return told


def _started_at(rate: float, history: RollbackHistory) -> RollbackHistory:
    return history._replace(asked_lr=rate, base_lr=rate, first_lr=rate)
