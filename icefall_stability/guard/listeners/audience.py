"""Who is told what, on which rank."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Callable

from ...events import Event, Heartbeat
from ..config import GuardConfig
from ..policy.state import State
from .alerts import AlertCommand
from .background import InBackground, tell
from .incidents import IncidentFile
from .log import log
from .status import StatusFile
from .tensorboard import TensorBoard

Listener = Callable[[Event], None]


class Audience:
    """Rank 0 keeps the files and sends the alerts. Another rank does so only for what it cannot
    tell rank 0 any more."""

    def __init__(
        self,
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
            self._records.append(AlertCommand(config.alert_command))
        self._displays: list[Listener] = []
        if rank == 0:
            self._displays.append(StatusFile(folder / "status.json", state))
        if tb_writer is not None and rank == 0:
            self._displays.append(TensorBoard(tb_writer, state))
        if config.replay:  # it leaves the run's files alone
            self._records, self._displays = [], []
        self._users = [InBackground(listener) for listener in users]
        self.own: list[Listener] = []
        """Parts of the guard that follow the events."""

    def __call__(self, event: Event) -> None:
        listeners = self._displays
        if not isinstance(event, Heartbeat):
            records = self._records if self._rank == 0 or event.is_one_ranks else []
            listeners = [log, *records, *self._displays, *self.own, *self._users]
        for listener in listeners:
            tell(listener, event)
