"""What a guard holds in its process for as long as the run goes on."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Callable, TypeVar

from ...distributed import RankGroup
from ...events import Event, Phase
from ...files import Unwritable
from ...lock import sole_writer
from ..config import GuardConfig
from ..data.batch import CutBatch
from . import requeue
from .deaths import DeathRecord
from .signals import SIGNALS
from .watchdog import Watchdog
from .workers import SafeToShutDown

T = TypeVar("T")

_TIME_TO_SAVE_THE_LAST_EPOCH = 10.0
"""Seconds of grace after the verdict. A program may go on to other work, and must stay killable."""
_WAIT_FOR_THE_LOCK = 10.0
"""Seconds. The loader's workers of a killed job hold it for up to five."""
_LOCKS: weakref.WeakValueDictionary[Path, contextlib.ExitStack] = weakref.WeakValueDictionary()
"""The guards of one process share a folder's lock."""


class Job:
    """The exp dir's lock, the signals, the watchdog, the record of deaths and the requeue."""

    def __init__(
        self,
        config: GuardConfig,
        folder: Path,
        ranks: RankGroup,
        emit: Callable[[Event], None],
        last_step: Callable[[], int],
    ) -> None:
        self._acts = not (config.watch_only or config.replay)
        self.grace_time = config.grace_time
        self._folder = folder
        self._last_step = last_step
        self._lock: contextlib.ExitStack | None = None
        if not config.replay:
            ranks.on_rank_zero(lambda: self._take_lock(folder))
        self._deaths = DeathRecord(folder / f"batch-{ranks.rank}.txt")
        self.watchdog = Watchdog(config, folder, ranks, emit, self._before_exit)
        self._over = False
        if self._acts:
            self._deaths.open()
        if self._acts and config.grace_time:
            SIGNALS.listen(self)

    @property
    def signal(self) -> int | None:
        """The one that has asked this process to leave."""
        return SIGNALS.received if self._acts else None

    def fetch(self, loader: Iterable[T]) -> Iterator[T]:
        """A loader's batches under the watchdog. A signal raises ``Interrupted``."""
        return self._fetch(loader, Phase.LOADING, Phase.SCRIPT)

    def fetch_for_validation(self, loader: Iterable[T]) -> Iterator[T]:
        return self._fetch(loader, Phase.VALIDATION, Phase.VALIDATION)

    def begin_step(self, step: int, batch: CutBatch) -> bool:
        """A step begins. Returns False if its batch has kept killing the process."""
        self._over = False
        self.watchdog.enter(Phase.STEP, step, batch.all_names)
        return self._deaths.begin_step(step, (batch.lengths, len(batch) and batch.names(0)))

    def end_step(self) -> None:
        self._deaths.end_step()
        self._enter(Phase.SCRIPT)

    @contextlib.contextmanager
    def auditing(self) -> Iterator[None]:
        self._enter(Phase.AUDIT)
        yield
        self._enter(Phase.SCRIPT)

    def about_to_save(self, number: int) -> None:
        """The checkpoint gets a grace time of its own."""
        SIGNALS.start_grace_time(number)

    def on_signal(self) -> None:
        self._deaths.end_step()  # a launcher ends the other ranks of one that has died

    def on_grace_time_over(self) -> None:
        # A rank that only waits leaves it to the late one, which may have crashed.
        if not (self._over or self.watchdog.waits()):
            requeue.ask(self._folder)

    def finished(self) -> None:
        """Training is over. The script still has a moment to save its last checkpoint."""
        self._over, self._lock = True, None
        self.watchdog.rest()
        self.grace_time = min(self.grace_time, _TIME_TO_SAVE_THE_LAST_EPOCH)

    def stopped(self) -> None:
        """The run ends with an error, so a signal has nothing left to save."""
        self.finished()
        SIGNALS.release(self)

    def device_died(self) -> None:
        self._deaths.close()  # so that this batch stays on record
        self.stopped()

    def saved_after_signal(self) -> None:
        requeue.ask(self._folder, has_saved=True)

    def answered_signal(self) -> None:
        SIGNALS.answered()
        self.stopped()

    def _fetch(self, loader: Iterable[T], waiting: Phase, using: Phase) -> Iterator[T]:
        self._enter(waiting)
        loader = SafeToShutDown(loader)
        for batch in SIGNALS.interruptible(loader) if self._acts else loader:
            self._enter(using)
            yield batch
            self._enter(waiting)
        self._enter(Phase.SCRIPT)

    def _enter(self, phase: Phase) -> None:
        if not self._over:
            self.watchdog.enter(phase, self._last_step())

    def _before_exit(self, was_waiting: bool) -> None:
        if was_waiting:
            self._deaths.end_step()
        requeue.ask(self._folder)

    def _take_lock(self, folder: Path) -> None:
        self._lock = _LOCKS.get(folder.resolve())
        if self._lock is None:
            lock = contextlib.ExitStack()
            with contextlib.suppress(Unwritable):  # the run goes on, with its snapshots in memory
                lock.enter_context(sole_writer(folder, _WAIT_FOR_THE_LOCK))
            self._lock = _LOCKS[folder.resolve()] = lock
        requeue.withdraw(folder)
