"""Which listener gets which event, on which rank."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Callable

from ...events import AlreadyFinished, Event, ExpDirUsed, Heartbeat, RateKept
from ..config import GuardConfig
from ..state import State
from .alerts import AlertCommand
from .background import InBackground, notify
from .incidents import IncidentFile
from .status import StatusFile
from .tensorboard import TensorBoard

Listener = Callable[[Event], None]


class Listeners:
    """Rank 0 keeps the files and sends the alerts. Another rank does so only for an event that it
    can no longer pass on to rank 0."""

    def __init__(
        self,
        *,
        rank: int,
        folder: Path,
        config: GuardConfig,
        params: Mapping[str, Any],
        state: Callable[[], State],
        tb_writer: Any,
        users: Iterable[Listener],
    ) -> None:
        self._rank = rank
        self._records: list[Listener] = [IncidentFile(folder / "incidents.jsonl", params)]
        if config.alert_command:
            self._records.append(AlertCommand(config.alert_command, config.alert_all))
        self._displays: list[Listener] = []
        if rank == 0:
            self._displays.append(StatusFile(folder / "status.json", state))
        if tb_writer is not None and rank == 0:
            self._displays.append(TensorBoard(tb_writer, state))
        if config.replay:  # it leaves the run's files alone
            self._records, self._displays = [], []
        self._users = [InBackground(listener) for listener in users]

    def emit(self, event: Event) -> None:
        listeners = self._displays
        if not isinstance(event, Heartbeat):
            records = self._records if self._rank == 0 or event.is_local else []
            listeners = [_log, *records, *self._displays, *self._users]
        for listener in listeners:
            notify(listener, event)


def _log(event: Event) -> None:
    # These are no incidents, yet they are not what the user asked for.
    if isinstance(event, (RateKept, ExpDirUsed, AlreadyFinished)):
        logging.warning(f"Stability guard: {event}")
    else:
        logging.log(event.level, f"Stability guard: {event.kind} at step {event.step}: {event}")
