"""A small process that speaks for the watchdog when native code holds the GIL, and no thread runs.

``faulthandler``'s own timer could not alert anyone, and would end a job that was only suspended.
"""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import select
import signal
import subprocess
import sys
import threading
import weakref
from pathlib import Path

import psutil

from ...events import Hung, Phase
from ..reporting.alerts import DELIVERY_TIME, AlertCommand
from ..reporting.background import notify
from ..reporting.incidents import IncidentFile
from . import requeue

_DUMP_STACKS = signal.SIGVTALRM
"""Hardly any program uses this signal, and unless it is handled it ends the process."""
_STDERR = 2


class Sentry:
    """The rank's end of it."""

    def __init__(self, folder: Path, rank: int, exits: bool, alert_command: str | None) -> None:
        faulthandler.register(_DUMP_STACKS, _STDERR, chain=exits)
        settings = json.dumps([str(folder), rank, exits, alert_command])
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, settings],
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.PIPE,
            bufsize=0,
        )
        weakref.finalize(self, _stop, self._process, os.getpid())

    def expect_word(self, seconds: float, phase: Phase, step: int) -> None:
        """If this is not called again within that time, the rank has hung at that place."""
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # a signal or the exit has ended the sentry
            self._process.stdin.write(f"{seconds} {phase.value} {step}\n".encode())


def _stop(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.communicate()


def _keep_watch(folder: Path, rank: int, exits: bool, alert_command: str | None) -> None:
    trainer = psutil.Process(os.getppid())
    limit, phase, step, silence = "inf", "", "", 0
    while os.getppid() == trainer.pid:
        if select.select([sys.stdin], [], [], 1.0)[0]:
            if not (lines := os.read(sys.stdin.fileno(), 2**16).decode().splitlines()):
                return
            (limit, phase, step), silence = lines[-1].split(), 0
        elif trainer.status() != psutil.STATUS_STOPPED:
            silence += 1
        if silence >= float(limit):
            hung = Hung(int(step), (), rank, Phase(phase), silence, "its standard error", exits)
            print(f"Stability guard: hang at step {step}: {hung}", file=sys.stderr, flush=True)
            telling = threading.Thread(None, _tell, args=(hung, folder, alert_command), daemon=True)
            telling.start()
            telling.join(2 * DELIVERY_TIME)  # the storage may be what hangs
            trainer.send_signal(_DUMP_STACKS)
            limit = "inf"


def _tell(hung: Hung, folder: Path, alert_command: str | None) -> None:
    if alert_command:
        notify(AlertCommand(alert_command), hung)
    notify(IncidentFile(folder / "incidents.jsonl", {}), hung)
    if hung.exits:
        requeue.ask(folder)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    name, *others = json.loads(sys.argv[1])
    with contextlib.suppress(psutil.NoSuchProcess):
        _keep_watch(Path(name), *others)
