"""The user's ``alert_command``, which is waited for only where the process may end next."""

from __future__ import annotations

import contextlib
import json
import logging
import shlex
import subprocess
import tempfile
import time

from ...events import Event, WouldAtTheEnd

DELIVERY_TIME = 10.0
"""Seconds that the last alerts get, since a scheduler kills what a job leaves running."""

_NEED_A_PERSON = (
    *("verdict", "already_finished", "abort", "crash", "hang", "dead_device"),
    *("device", "fatal_batch", "harmful_data", "snapshot_failed"),
)
_MOST_AT_ONCE = 16
"""A storm of incidents must not fill the machine with processes."""
_TIME_LIMIT = 120.0
"""Seconds after which a command makes room for the next."""


class AlertCommand:
    """It gets each incident, and how the run ends, as JSON on its standard input."""

    def __init__(self, command: str, wants_all: bool = True) -> None:
        self._wants_all = wants_all
        self._words = shlex.split(command)
        self._running: dict[subprocess.Popen[bytes], float] = {}

    def __call__(self, event: Event) -> None:
        self._reap()
        is_incident = event.level >= logging.WARNING or event.is_urgent
        needs_a_person = event.kind in _NEED_A_PERSON or isinstance(event, WouldAtTheEnd)
        if is_incident and (self._wants_all or needs_a_person):
            self._start(event)
        if event.is_urgent:
            deadline = time.monotonic() + DELIVERY_TIME
            for process in list(self._running):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(deadline - time.monotonic())
            self._reap()

    def _start(self, event: Event) -> None:
        if len(self._running) >= _MOST_AT_ONCE and not event.is_urgent:
            return logging.warning("Stability guard: alert_command is busy; one alert is dropped.")
        with tempfile.TemporaryFile() as text:  # unlike a pipe, it needs no reader
            text.write(json.dumps(event.as_json(), default=str).encode() + b"\n")
            text.seek(0)
            quiet = subprocess.DEVNULL
            try:
                process = subprocess.Popen(
                    self._words, stdin=text, stdout=quiet, stderr=quiet, start_new_session=True
                )
            except OSError as error:
                return logging.error(f"Stability guard: alert_command did not start: {error}")
        self._running[process] = time.monotonic()

    def _reap(self) -> None:
        for process, started in list(self._running.items()):
            if process.poll() is not None:
                del self._running[process]
                if process.returncode:
                    logging.error(f"Stability guard: alert_command gave {process.returncode}.")
            elif time.monotonic() - started > _TIME_LIMIT:
                process.kill()
