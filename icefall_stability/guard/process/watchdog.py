"""Notice that a rank has stopped moving, and say where."""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import re
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

from ...events import HANG_VERSION, Event, Hung, Phase
from ...files import atomic_write
from ..config import GuardConfig

_LEAST_LIMIT = 300.0
"""Seconds: half of NCCL's timeout, which ends the job without saying who was late."""
_PAUSES = 5
"""The fitted limit, in the longest pause that this run has come back from."""
_LIMIT_AT_FIRST = 1800.0
"""Seconds, for filling the sampler's buckets, compiling, and icefall's first validation."""
_FIRST_STEPS = 10
_TIME_TO_REPORT = 5.0
"""Seconds that the other ranks' watchdogs get, once this one has written its report."""
_EXIT_CODE = 124
"""As from the ``timeout`` command."""
_NEVER = threading.Event()
"""To wait on. A program that replaces ``time.sleep`` must not speed up the watchdog."""
_COLLECTIVES = re.compile(r"torch\.distributed\.|icefall_stability\.(distributed|.*\.reducer)$")


class Watchdog:
    """A thread that looks at ``place``. The training thread only ever assigns to that.

    Args:
      emit: Called from that thread.
      before_exit: Is told whether this rank was merely waiting for another.
    """

    def __init__(
        self,
        config: GuardConfig,
        folder: Path,
        ranks: tuple[int, int],
        emit: Callable[[Event], None],
        before_exit: Callable[[bool], None],
    ) -> None:
        self._config, self._folder = config, folder
        self._rank, self._world_size = ranks
        self._emit, self._before_exit = emit, before_exit
        self._place: tuple[Phase, int, Any] | None = None
        self._steps = 0
        self._longest_pause = 0.0
        self._trainer: int | None = None

    def enter(self, phase: Phase, step: int, cuts: Callable[[], Sequence[str]] = list) -> None:
        """A sign of life."""
        self._place = (phase, step, cuts)
        self._steps += phase is Phase.STEP
        if self._trainer is None and self.limit() < math.inf:
            self._trainer = threading.get_ident()
            tick = min(self.limit() / 10, 1.0)
            about = (weakref.ref(self), tick)
            threading.Thread(None, _watch, "stability-watchdog", about, daemon=True).start()

    def rest(self) -> None:
        """Until the next sign of life."""
        self._place = None

    def limit(self) -> float:
        """The seconds without a sign of life that make a hang."""
        least = _LIMIT_AT_FIRST if self._steps <= _FIRST_STEPS else _LEAST_LIMIT
        return self._config.hang_timeout or max(least, _PAUSES * self._longest_pause)

    def _report(self, place: tuple[Phase, int, Any], seconds: float) -> None:
        phase, step, cuts = place
        frame = sys._current_frames().get(self._trainer or 0)
        if frame is None:  # the training thread has ended
            return
        waits = self._world_size > 1 and bool(_COLLECTIVES.match(frame.f_globals["__name__"]))
        folder = self._folder / "hangs" / f"step-{step}"
        stack = folder / f"rank-{self._rank}-{phase.value}.txt"
        about = (self._rank, phase, seconds, str(stack), self._config.exit_on_hang)
        hung = Hung(step, cuts(), *about)
        with contextlib.suppress(OSError):
            with atomic_write(stack, sync=False) as file:
                file.write("".join(traceback.format_stack(frame)).encode())
            with atomic_write(self._folder / "hangs" / f"rank-{self._rank}.json") as file:
                file.write(json.dumps({"version": HANG_VERSION, "waits": waits}).encode())
        if waits:
            logging.warning(
                f"Stability guard: rank {self._rank} has waited {seconds:.0f} s for the others."
                f" Its stack is in {stack}"
            )
        else:
            self._emit(hung)
        if self._world_size > 1:
            _NEVER.wait(min(_TIME_TO_REPORT, seconds))
        if waits and self._rank == 0 and self._place is place:
            self._name_the_silent(hung)
        if self._config.exit_on_hang and self._place is place:
            self._before_exit(waits)
            os._exit(_EXIT_CODE)

    def _name_the_silent(self, own: Hung) -> None:
        """A rank that is frozen, or on another machine's disk, cannot tell of itself here."""
        waits = {}
        for rank in range(self._world_size):
            with contextlib.suppress(OSError, ValueError, KeyError):
                path = self._folder / "hangs" / f"rank-{rank}.json"
                if time.time() - path.stat().st_mtime < own.seconds + _TIME_TO_REPORT:
                    waits[rank] = json.loads(path.read_bytes())["waits"]
        if all(waits.values()):
            silent = [rank for rank in range(1, self._world_size) if rank not in waits]
            about = (own.phase, own.seconds, own.stack, own.exits)
            self._emit(Hung(own.step, (), silent[0] if silent else 0, *about, silent))


def _watch(reference: weakref.ref[Watchdog], tick: float) -> None:
    """It counts its own ticks, so the time that a suspended job lies still is no hang."""
    place, pause, reported = None, 0.0, False
    while (watchdog := reference()) is not None:
        if watchdog._place is not place or place is None:
            watchdog._longest_pause = max(watchdog._longest_pause, pause)
            place, pause, reported = watchdog._place, 0.0, False
        elif (pause := pause + tick) >= watchdog.limit() and not reported:
            reported = True
            watchdog._report(place, pause)
        del watchdog
        _NEVER.wait(tick)
