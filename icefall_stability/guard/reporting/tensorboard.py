"""The guard's curves and events in the script's TensorBoard."""

from __future__ import annotations

import html
import logging
from pathlib import Path
from typing import Any, Callable

from ...events import Event, Finished, Heartbeat, RolledBack, Running
from ..state import State


class TensorBoard:
    """Its own curves count the lost steps too, so they never go back. The script's curves do go
    back at a rollback, and TensorBoard is told to forget their abandoned part."""

    def __init__(self, writer: Any, state: Callable[[], State]) -> None:
        self._writer = writer
        self._state = state
        self._last = 0
        self._has_begun = False

    def __call__(self, event: Event) -> None:
        state = self._state()
        at = self._last = max(state.progress.step + state.make_up.lost, self._last)
        if isinstance(event, Running) and not self._has_begun:  # it may have been restarted
            self._has_begun = True
            self._forget_from(state.progress.step + 1, own_until=at)
        if isinstance(event, RolledBack):
            self._forget_from(event.to_step + 1, own_until=at)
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

    def _forget_from(self, step: int, own_until: int) -> None:
        """What a writer's ``purge_step`` does, for one that is open already. That drops every tag,
        so the guard's own points are written again."""
        if getattr(self._writer, "file_writer", None) is None:
            return
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        own = self._own_points() if step <= own_until else []
        start = SessionLog(status=SessionLog.START)
        self._writer.file_writer.add_event(Event(step=step, session_log=start))
        for point in own:
            if step <= point.step <= own_until:
                self._writer.file_writer.add_event(point, walltime=point.wall_time)

    def _own_points(self) -> list[Any]:
        """Those that TensorBoard shows now, an earlier process's too."""
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

        self._writer.flush()
        points: list[Any] = []
        for path in sorted(Path(self._writer.file_writer.get_logdir()).glob("*tfevents*")):
            for record in LegacyEventFileLoader(str(path)).Load():
                if record.HasField("session_log"):
                    points = [point for point in points if point.step < record.step]
                elif any(value.tag.startswith("stability/") for value in record.summary.value):
                    points.append(record)
        return points
