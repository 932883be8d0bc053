"""Notice that a rank has stopped moving, and say where."""

from __future__ import annotations

import atexit
import contextlib
import itertools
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
from dataclasses import replace
from pathlib import Path
from typing import Any, Callable

from ...distributed import RankGroup
from ...events import HANG_VERSION, Event, Hung, Phase
from ...files import atomic_write
from ..config import GuardConfig
from ..reporting.alerts import DELIVERY_TIME
from . import requeue
from .sentry import Sentry

_LEAST_LIMIT = 300.0
"""Seconds: half of NCCL's timeout, which ends the job without saying who was late."""
_PAUSES = 5
"""The fitted limit, in the longest pause that this run has come back from."""
_LIMIT_AT_FIRST = 1800.0
"""Seconds, for filling the sampler's buckets and compiling, and at any time for the script's own
code, which may validate or decode."""
_FIRST_STEPS = 10
_SHARE_OF_TIMEOUT = 0.8
"""A rank that waits for others speaks at this share of the process group's timeout, or sooner."""
_SENTRY_AFTER = 30
"""Ticks. A program that is over sooner is spared that process, unless it asks for a limit."""
_TIME_TO_REPORT = 5.0
"""Seconds that the other ranks' watchdogs get, once this one has written its report."""
_TIME_TO_EXIT = _TIME_TO_REPORT + DELIVERY_TIME
"""Seconds past the limit, by when a watchdog that can run has reported and sent its alerts."""
_EXIT_CODE = 124
"""As from the ``timeout`` command."""
_BUSY = ".busy"
_THREAD = "stability-watchdog"
_EXITING = threading.Event()
"""Also to wait on: a program that replaces ``time.sleep`` must not speed up the watchdog."""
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
        ranks: RankGroup,
        emit: Callable[[Event], None],
        before_exit: Callable[[bool], None],
    ) -> None:
        self._config, self._folder = config, folder
        self._rank, self._world_size = ranks.rank, ranks.world_size
        self._longest_wait = _SHARE_OF_TIMEOUT * ranks.timeout()
        is_launched = "SLURM_JOB_ID" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
        by_default = is_launched and not config.watch_only
        self._exits = by_default if config.exit_on_hang is None else config.exit_on_hang
        self._sentry: Sentry | None = None
        self._emit, self._before_exit = emit, before_exit
        self._place: tuple[Phase, int, Any] | None = None
        self.passes: Callable[[], int] = int
        """A count that rises during a long audit or search."""
        self._steps = 0
        self._longest_pause = 0.0
        self._trainer: int | None = None

    def enter(self, phase: Phase, step: int, cuts: Callable[[], Sequence[str]] = list) -> None:
        """A sign of life."""
        self._place = (phase, step, cuts)
        self._steps += phase is Phase.STEP
        if self._trainer is None:
            self._start(step - (phase is Phase.STEP))

    def rest(self) -> None:
        """Until the next sign of life."""
        self._place = None

    def limit(self) -> float:
        """The seconds without a sign of life that make a hang."""
        in_script = self._place and self._place[0] is Phase.SCRIPT
        least = _LIMIT_AT_FIRST if in_script or self._steps <= _FIRST_STEPS else _LEAST_LIMIT
        limit = self._config.hang_timeout or max(least, _PAUSES * self._longest_pause)
        waits = self.waits()
        if self._config.hang_timeout and self._steps <= (1 if waits else 0):
            limit *= _PAUSES  # before a rank's first step, its loader's workers have to start
        return min(limit, self._longest_wait) if waits else limit

    def _start(self, step: int) -> None:
        self._trainer = threading.get_ident()
        if self._rank == 0 and not self._config.replay:
            requeue.count_start(self._folder, step)
        if self._config.hang_timeout != math.inf:
            tick = min(self._config.hang_timeout or math.inf, self._longest_wait, 10.0) / 10
            self._tell_sentry(starts=self._exits or bool(self._config.hang_timeout))
            about = (weakref.ref(self), tick)
            threading.Thread(None, _watch, _THREAD, about, daemon=True).start()

    def _tell_sentry(self, starts: bool) -> None:
        if starts and not self._sentry:
            with contextlib.suppress(OSError):
                command = self._config.alert_command
                self._sentry = Sentry(self._folder, self._rank, self._exits, command)
        if self._sentry:
            place = self._place
            seconds = self.limit() + _TIME_TO_EXIT if place else math.inf
            self._sentry.expect_word(seconds, *(place or (Phase.SCRIPT, 0))[:2])

    def waits(self) -> bool:
        """Whether the training thread is in a collective."""
        frame = sys._current_frames().get(self._trainer or 0) if self._world_size > 1 else None
        return bool(frame and _COLLECTIVES.match(frame.f_globals.get("__name__", "")))

    def _say_busy(self) -> None:
        """Tell the ranks that wait for this one that it has finished another pass."""
        if self._world_size > 1:
            with contextlib.suppress(OSError):
                (self._folder / _BUSY).touch()

    def _has_hung(self, pause: float) -> bool:
        if pause < (limit := self.limit()):
            return False
        with contextlib.suppress(OSError):
            if self.waits() and pause < self._longest_wait:
                return time.time() - (self._folder / _BUSY).stat().st_mtime >= limit
        return True

    def _report(self, place: tuple[Phase, int, Any], seconds: float) -> None:
        phase, step, cuts = place
        frame = sys._current_frames().get(self._trainer or 0)
        if frame is None:  # the training thread has ended
            return
        waits = self.waits()
        folder = self._folder / "hangs" / f"step-{step}"
        stack = folder / f"rank-{self._rank}-{phase.value}.txt"
        about = (self._rank, phase, seconds, str(stack), self._exits)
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
            _EXITING.wait(min(_TIME_TO_REPORT, seconds))
        if waits and self._place is place:
            self._name_the_silent(hung)
        if self._exits and self._place is place:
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
        if not all(waits.values()):  # the rank that has stalled has told of itself
            return
        if self._rank == min(waits, default=self._rank):
            silent = [r for r in range(self._world_size) if r not in waits and r != self._rank]
            self._emit(replace(own, cut_ids=(), rank=[*silent, self._rank][0], silent=silent))


def _watch(reference: weakref.ref[Watchdog], tick: float) -> None:
    """It counts its own ticks, so the time that a suspended job lies still is no hang."""
    place, passes, pause, reported = None, 0, 0.0, False
    for ticks in itertools.count():
        if (watchdog := reference()) is None:
            return
        watchdog._tell_sentry(starts=ticks == _SENTRY_AFTER)
        if is_busy := passes != watchdog.passes():
            passes = watchdog.passes()
            watchdog._say_busy()
        if is_busy or watchdog._place is not place or place is None:
            watchdog._longest_pause = max(watchdog._longest_pause, pause)
            place, pause, reported = watchdog._place, 0.0, False
        elif watchdog._has_hung(pause := pause + tick) and not reported:
            reported = True
            watchdog._report(place, pause)
        del watchdog
        if _EXITING.wait(tick):
            return


@atexit.register
def _end_threads() -> None:
    """A watchdog can hold the last reference to a batch. If it frees a tensor while Python shuts
    down, the process aborts."""
    _EXITING.set()
    for thread in threading.enumerate():
        if thread.name == _THREAD:
            thread.join(_TIME_TO_EXIT)
