"""Turn a scheduler's signal into a request, which is answered or enforced within a grace time."""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

PREEMPTING = tuple(getattr(signal, n) for n in ("SIGTERM", "SIGUSR1") if hasattr(signal, n))


def exit_code(number: int) -> int:
    """What a shell reports for a process that this signal has ended."""
    return 128 + number


class Interrupted(BaseException):
    """A signal has ended the wait for a batch. No dataset may take it for a load error."""


class Client(Protocol):
    grace_time: float

    def on_signal(self) -> None:
        """Called at once, perhaps on another thread."""

    def on_grace_time_over(self) -> None:
        """Called on another thread, just before the process exits."""


class Signals:
    """The process has one, since it has one handler for each signal."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._clients: weakref.WeakSet[Client] = weakref.WeakSet()
        self._replaced: dict[int, Any] = {}
        self._parent = 0
        self._fetching = False
        self._dead_worker: str | None = None
        self._timers: list[threading.Timer] = []
        self._wakeup_fd: int | None = None
        self._forking = threading.local()

    def listen(self, client: Client) -> None:
        """Take over the signals that have no handler of the user's."""
        if threading.current_thread() is not threading.main_thread():
            return
        self._clients.add(client)
        self._parent = os.getppid()
        defaults: dict[int, Any] = dict.fromkeys(PREEMPTING, signal.SIG_DFL)
        if multiprocessing.parent_process():  # mp.spawn has its death sent to us as SIGINT
            defaults[signal.SIGINT] = signal.default_int_handler
        for number, default in defaults.items():
            if signal.getsignal(number) == default:
                self._replaced[number] = signal.signal(number, self._handle)
        if self._replaced and self._wakeup_fd is None:
            self._watch_from_a_thread()

    def release(self, client: Client) -> None:
        self._clients.discard(client)
        if not self._clients and threading.current_thread() is threading.main_thread():
            self._restore()

    def interruptible(self, loader: Iterable[T]) -> Iterator[T]:
        """Its batches, until a signal comes. The signal may have killed the loader's workers, and
        waiting for those can last for ever."""
        batches, end = None, object()
        while True:
            try:
                self._fetching = threading.current_thread() is threading.main_thread()
                if self.received:
                    raise Interrupted
                if batches is None:
                    batches, self._dead_worker = iter(loader), None
                    self._defer_dead_workers()
                if self._dead_worker:
                    raise RuntimeError(self._dead_worker)
                batch: Any = next(batches, end)
            finally:
                self._fetching = False
            if batch is end:
                return
            yield batch

    def start_grace_time(self, number: int) -> None:
        self._stop_timers()
        seconds = max((client.grace_time for client in list(self._clients)), default=0)
        timer = threading.Timer(seconds, self._enforce, (number, seconds))
        timer.daemon = True
        self._timers.append(timer)
        timer.start()

    def answered(self) -> None:
        """The run is saved, and whoever catches the exit may go on."""
        self.received = None
        self._stop_timers()

    def _handle(self, number: int, frame: Any) -> None:
        if not (self._clients and self._asks_to_leave(number)):
            if number == signal.SIGINT:
                raise KeyboardInterrupt
            self._restore()
            return os.kill(os.getpid(), number)
        self._defer_dead_workers()
        self._note(number)
        if self._fetching:
            self._fetching = False
            raise Interrupted

    def _defer_dead_workers(self) -> None:
        """torch raises for a dead loader worker wherever the program is. Have it wait for the next
        batch, where the loader can be started again."""
        theirs: Any = signal.getsignal(signal.SIGCHLD)

        def handle(number: int, frame: Any) -> None:
            try:
                theirs(number, frame)
            except RuntimeError as error:
                self._dead_worker = str(error)
                if self._fetching and not self.received:
                    raise

        is_torchs = getattr(theirs, "__module__", "").startswith("torch.")
        if is_torchs and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGCHLD, handle)

    def _asks_to_leave(self, number: int) -> bool:
        return number != signal.SIGINT or os.getppid() != self._parent

    def _note(self, number: int) -> None:
        if self.received is None:
            self.received = signal.SIGTERM if number == signal.SIGINT else number
            self.start_grace_time(self.received)
            for client in list(self._clients):
                client.on_signal()

    def _watch_from_a_thread(self) -> None:
        """Python runs no handler while the main thread is stuck in native code."""

        def watch() -> None:
            for (number,) in iter(lambda: os.read(reader, 1), b""):
                if signal.getsignal(number) == self._handle and self._asks_to_leave(number):
                    self._note(number)
            os.close(reader)

        reader, writer = os.pipe()
        os.set_blocking(writer, False)
        self._wakeup_fd = writer
        if (theirs := signal.set_wakeup_fd(writer)) != -1:
            signal.set_wakeup_fd(theirs)
        threading.Thread(target=watch, name="stability-signals", daemon=True).start()

    def _restore(self) -> None:
        for number, handler in self._replaced.items():
            if signal.getsignal(number) == self._handle:
                signal.signal(number, handler)
        self._replaced = {}
        if self._wakeup_fd is not None:
            if (theirs := signal.set_wakeup_fd(-1)) != self._wakeup_fd:
                signal.set_wakeup_fd(theirs)
            os.close(self._wakeup_fd)
            self._wakeup_fd = None

    def _before_fork(self) -> None:
        """Until the child has forgotten our handlers, its signals would pass for this rank's."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(self._replaced))

    def _after_fork(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def _forget(self) -> None:
        """A forked child is no rank: it dies of a signal, and does not report one to its parent."""
        self._clients.clear()
        self._restore()
        self.received, self._timers = None, []
        self._after_fork()

    def _stop_timers(self) -> None:
        timers, self._timers = self._timers, []
        for timer in timers:
            timer.cancel()

    def _enforce(self, number: int, seconds: float) -> None:
        name = signal.Signals(number).name
        logging.error(f"Stability guard: {seconds:g} s have passed since {name}; exiting as it is.")
        for client in list(self._clients):
            client.on_grace_time_over()
        os._exit(exit_code(number))


SIGNALS = Signals()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=SIGNALS._before_fork,
        after_in_parent=SIGNALS._after_fork,
        after_in_child=SIGNALS._forget,
    )
