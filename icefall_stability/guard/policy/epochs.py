"""An epoch's start and end: making up for lost steps, and the last audit."""

from __future__ import annotations

from ... import events
from ...events import Cause, Event
from . import remedies, snapshots
from .actions import Audit, Decision, Done, Failure, FollowEpochs, Stop, WriteEpoch
from .observations import BatchTaken, DataEnded, EpochBegan, Finishing
from .state import Setup, State


def on_epoch_began(seen: EpochBegan, state: State, setup: Setup) -> Decision:
    """A run that was cut off while making up has already had this epoch's own pass."""
    make_up = state.make_up
    goes_on = seen.after_resume and make_up.passes > 0 and make_up.epoch == seen.epoch
    if not (seen.after_resume and make_up.epoch == seen.epoch):
        state = state._replace(epoch_began_at=state.progress.step)
    if not goes_on:
        make_up = make_up._replace(epoch=seen.epoch, passes=0, drawn=0)
    state = state._replace(
        make_up=make_up, counts_from_zero=state.counts_from_zero or seen.epoch == 0
    )
    told = (events.Running(state.progress.step),)
    return on_batch_taken(BatchTaken(), state, setup).after(events=told)


def on_batch_taken(seen: BatchTaken, state: State, setup: Setup) -> Decision:
    """The script is done with a step. Write each epoch's file that it has come back to."""
    make_up, step = state.make_up, state.progress.step
    actions: list[object] = []
    told: list[Event] = []
    while make_up.epochs_ahead and make_up.epochs_ahead[0][1] <= step:
        epoch = make_up.epochs_ahead[0][0]
        make_up = make_up._replace(epochs_ahead=make_up.epochs_ahead[1:])
        # Whoever starts from that file goes through the later epochs, and owes nothing.
        repaid = make_up._replace(owed=0, epochs_ahead=(), passes=0, drawn=0)
        actions.append(WriteEpoch(epoch, state._replace(make_up=repaid)))
        told.append(events.EpochRewritten(step, epoch))
    now_in = make_up.epochs_ahead[0][0] if make_up.epochs_ahead else None
    return Decision(state._replace(make_up=make_up), (*actions, FollowEpochs(now_in), Done()), told)


def on_data_ended(seen: DataEnded, state: State, setup: Setup) -> Decision:
    make_up = state.make_up
    if seen.flaw:
        return remedies.recover(seen.flaw, state)
    if seen.empty:
        return remedies.stop_as_it_is(Failure(Cause.NO_BATCH), state, setup)
    if make_up.owed and setup.config.make_up and seen.can_go_on:
        told = () if make_up.passes else (events.MakingUp(state.progress.step, make_up.owed),)
        make_up = make_up._replace(passes=make_up.passes + 1, drawn=0)
        return Decision(state._replace(make_up=make_up), (Done(another_pass=True),), told)
    state = state._replace(make_up=make_up._replace(passes=0, drawn=0))
    if seen.epochs_left is None or seen.epochs_left > state.counts_from_zero:
        return Decision(state, (Done(),))
    return _last_audit(state, setup, seen.checkpoint, last_chance=False)


def on_finishing(seen: Finishing, state: State, setup: Setup) -> Decision:
    if seen.problem:
        return Decision(state, (Stop(Failure(Cause.REJECTED, seen.problem), None),))
    return _last_audit(state, setup, None, last_chance=True)


def _last_audit(state: State, setup: Setup, checkpoint: str | None, last_chance: bool) -> Decision:
    if not state.progress.step and not state.history.rollbacks:
        return remedies.stop_as_it_is(Failure(Cause.NO_BATCH), state, setup)
    return Decision(
        state, (Audit(snapshots.contenders(state), None, True, last_chance, checkpoint),)
    )
