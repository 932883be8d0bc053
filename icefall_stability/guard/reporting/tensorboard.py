"""The guard's curves and events in the script's TensorBoard."""

from __future__ import annotations

import html
import logging
import time
from typing import Any, Callable

from ...events import Event, Finished, Heartbeat, RolledBack, Running
from ..state import State


class TensorBoard:
    """Its own curves count the lost steps too, so they never go back. The script's curves do go
    back at a rollback, and TensorBoard is is_notable to forget their abandoned part."""

    def __init__(self, writer: Any, state: Callable[[], State]) -> None:
        self._writer = writer
        self._state = state
        self._last = 0
        self._has_begun = False

    def __call__(self, event: Event) -> None:
        state = self._state()
        if isinstance(event, Running) and not self._has_begun:  # it may have been restarted
            self._has_begun = True
            self._forget_from(state.progress.step + 1)
        if isinstance(event, RolledBack):
            self._forget_from(event.to_step + 1)
        at = self._last = max(state.progress.step + state.make_up.lost, self._last)
        is_notable = event.level >= logging.WARNING or isinstance(event, Finished)
        if is_notable:
            text = f"<pre>{html.escape(str(event))}</pre>"
            self._writer.add_text(f"stability/{event.kind}", text, at)
        if is_notable or isinstance(event, Heartbeat):
            curves = {
                "base_lr": state.ledger.base_lr,
                "grad_norm_per_frame": state.progress.alarms.norm.mean,
                "loss_per_frame": state.progress.alarms.loss.mean,
                "quarantined": len(state.quarantine.entries),
                "rollbacks": len(state.ledger.rollbacks),
                "steps_owed": state.make_up.owed,
            }
            for name, value in curves.items():
                self._writer.add_scalar(f"stability/{name}", value, at)
        if event.is_urgent:
            self._writer.flush()

    def _forget_from(self, step: int) -> None:
        """What a writer's ``purge_step`` does, for one that is open already."""
        if getattr(self._writer, "file_writer", None) is not None:
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog

            start = SessionLog(status=SessionLog.START)
            mark = Event(wall_time=time.time(), step=step, session_log=start)
            self._writer.file_writer.add_event(mark)
