"""``status.json``, which rank 0 keeps: where the run stands, for a person or a program."""

from __future__ import annotations

import json
import logging
import time
from pathlib import Path
from typing import Callable

from ...events import (
    STATUS_VERSION,
    Aborted,
    AlreadyFinished,
    Crashed,
    DeviceDead,
    Event,
    Finished,
    Heartbeat,
    Preempted,
    Running,
    WouldAtTheEnd,
)
from ...files import atomic_write
from ..state import State

_REFRESH_EVERY = 60.0
"""Seconds."""


class StatusFile:
    """It is written at each event, and about once a minute while there is none."""

    def __init__(self, path: Path, state: Callable[[], State]) -> None:
        self._path = path
        self._state = state
        self._verdict: Event | None = None
        self._has_begun = False
        self._written = time.monotonic()

    def __call__(self, event: Event) -> None:
        # Until training begins, the file is that of the run before.
        self._has_begun |= isinstance(event, Running) or event.is_urgent
        if not self._has_begun or (isinstance(event, AlreadyFinished) and self._says_finished()):
            return
        if isinstance(event, Heartbeat) and time.monotonic() - self._written < _REFRESH_EVERY:
            return
        self._written = time.monotonic()
        state, phase, checkpoint = self._state(), "running", None
        if self._verdict and self._verdict.step == event.step and not event.is_urgent:
            event = self._verdict  # a last validation, say, does not reopen the run
        if isinstance(event, (Finished, AlreadyFinished)):
            self._verdict = event
            phase, checkpoint = "finished", event.checkpoint
        elif isinstance(event, WouldAtTheEnd):
            self._verdict, phase = event, "finished"
        elif isinstance(event, Aborted):
            phase, checkpoint = "stopped", event.last_good_checkpoint
        elif isinstance(event, Preempted):
            phase, checkpoint = "preempted", event.checkpoint
        elif isinstance(event, (DeviceDead, Crashed)):
            phase = "stopped"
        status = {
            "version": STATUS_VERSION,
            "state": phase,
            "time": time.strftime("%Y-%m-%d %H:%M:%S"),
            "step": event.step,
            "event": event.kind,
            "verdict": None if phase == "running" else str(event).partition("\n")[0],
            "checkpoint": checkpoint,
            "base_lr": state.ledger.base_lr,
            "rollbacks": len(state.ledger.rollbacks),
            "quarantined": len(state.quarantine.entries),
            "steps_lost": state.make_up.lost,
            "steps_made_up": state.make_up.lost - state.make_up.owed,
            "steps_owed": state.make_up.owed,
        }
        try:
            with atomic_write(self._path, sync=False) as file:
                file.write(json.dumps(status, indent=1).encode())
        except OSError as error:
            logging.error(f"Could not write {self._path}: {error}")

    def _says_finished(self) -> bool:
        try:
            return json.loads(self._path.read_bytes())["state"] == "finished"
        except (OSError, ValueError, LookupError, TypeError):
            return False
