"""What all parts of one guard share."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .. import events
from ..distributed import RankGroup
from .config import FLAG_PREFIX, GuardConfig
from .params import IcefallParams
from .reporting.listeners import Listener, Listeners
from .state import State

SILENT_AFTER_REMEDY = 1000
"""Steps that ``watch_only`` leaves unjudged after a remedy that it has only reported."""

_NO_REMEDY = (
    *(events.Would, events.Drifting, events.SnapshotFailed, events.PartsMissing),
    *(events.Hung, events.DeviceDead),
)
"""Incidents that are as true of a dry run as of a guarded one."""


class Run:
    """The settings, the ranks, the script's ``params``, the guard's state, and its listeners."""

    def __init__(
        self,
        *,
        config: GuardConfig,
        ranks: RankGroup,
        params: IcefallParams,
        exp_dir: Path,
        state: State,
        tb_writer: Any,
        listeners: Iterable[Listener],
    ) -> None:
        self.config = config
        self.ranks = ranks
        self.params = params
        self.exp_dir = exp_dir
        self.folder = exp_dir / "stability"
        self.state = state
        self._listeners = Listeners(
            rank=ranks.rank,
            folder=self.folder,
            config=config,
            params=params.values,
            state=lambda: self.state,
            tb_writer=tb_writer,
            users=listeners,
        )
        self.let_through_at: int | None = None
        """Under ``watch_only``: the latest step at which a guarded run would have acted."""
        self.silent_until = 0
        """Under ``watch_only``: the step before which nothing is judged."""

    @property
    def short_id(self) -> str:
        """What the names of this run's files begin with."""
        return self.state.ledger.run[:8]

    @property
    def goes_on_by_itself(self) -> bool:
        """Whether the script calls ``resume_unfinished``, and only a flag could turn that off."""
        has_flag = f"{FLAG_PREFIX}auto_resume" in self.params.values
        return bool(self.state.launch.settings) and (self.config.auto_resume or has_flag)

    def emit(self, event: events.Event) -> None:
        """Pass an event to the listeners. Under ``watch_only`` a remedy is told as a ``would``."""
        is_remedy = event.level >= logging.WARNING and not isinstance(event, _NO_REMEDY)
        if is_remedy and self.config.watch_only:
            self.let_through_at = event.step
            cut_ids = getattr(event, "cut_ids", ())
            event = events.Would(event.step, cut_ids=cut_ids, would=event.kind, message=str(event))
        self._listeners.emit(event)

    def go_silent(self) -> None:
        """After a remedy that ``watch_only`` has only reported. A guarded run would be another run
        from here on, and this one would fail again at each step."""
        self.silent_until = self.state.progress.step + SILENT_AFTER_REMEDY

    def publish_state(self) -> None:
        """Before the script gets control back, since it may save its ``params`` at any time."""
        self.params.values["stability"] = self.state.as_dict()
