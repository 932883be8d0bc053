"""A signal has asked the run to leave."""

from __future__ import annotations

from ... import events
from . import report
from .actions import Decision, Leave, SaveToLeave
from .observations import SavedToLeave, Signalled
from .state import Setup, State


def on_signalled(seen: Signalled, state: State, setup: Setup) -> Decision:
    told = events.Signalled(state.progress.step, seen.name, seen.rank)
    saving = SaveToLeave(seen.name, seen.exit_code, seen.position, seen.has_trained)
    return Decision(state, (saving,), (told,))


def on_saved_to_leave(seen: SavedToLeave, state: State, setup: Setup) -> Decision:
    by_itself = bool(state.launch.settings) and setup.config.auto_resume
    by_flag = seen.checkpoint and not by_itself and "start_batch" in seen.params
    flags = {"--start-batch": str(state.progress.step)} if by_flag else {}
    command = report.command_with(seen.command, flags)
    told = events.Preempted(state.progress.step, seen.action.signal, seen.checkpoint, command)
    return Decision(state, (Leave(seen.action.exit_code),), (told,))
