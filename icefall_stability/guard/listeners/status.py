"""``status.json``, which rank 0 keeps: where the run stands, for a person or a program."""

from __future__ import annotations

import json
import logging
from pathlib import Path
from typing import Callable

from ...events import STATUS_VERSION, Aborted, Event, Finished
from ...files import atomic_write
from ..policy.state import State


class StatusFile:
    """It is written at each event, and so at least once an epoch."""

    def __init__(self, path: Path, state: Callable[[], State]) -> None:
        self._path = path
        self._state = state
        self._verdict: Event | None = None

    def __call__(self, event: Event) -> None:
        state, phase, checkpoint = self._state(), "running", None
        if self._verdict and self._verdict.step == event.step and not isinstance(event, Aborted):
            event = self._verdict  # a last validation, say, does not reopen the run
        if isinstance(event, Finished):
            self._verdict = event
            phase, checkpoint = "finished", event.checkpoint
        elif isinstance(event, Aborted):
            phase, checkpoint = "stopped", event.last_good_checkpoint
        status = {
            "version": STATUS_VERSION,
            "state": phase,
            "step": event.step,
            "verdict": None if phase == "running" else str(event).partition("\n")[0],
            "checkpoint": checkpoint,
            "base_lr": state.history.base_lr,
            "rollbacks": len(state.history.rollbacks),
            "quarantined": len(state.quarantine.notes),
            "steps_lost": state.make_up.lost,
            "steps_made_up": state.make_up.lost - state.make_up.owed,
            "steps_owed": state.make_up.owed,
        }
        try:
            with atomic_write(self._path, sync=False) as file:
                file.write(json.dumps(status, indent=1).encode())
        except OSError as error:
            logging.error(f"Could not write {self._path}: {error}")
