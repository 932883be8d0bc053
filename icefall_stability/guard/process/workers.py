"""Let a DataLoader shut down, whatever its dead worker was holding.

torch expects the program to end when a worker dies, and then skips the shutdown. The guard goes on.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_TIME_TO_END = 5.0
"""Seconds, as torch gives each worker."""


class SafeToShutDown(Generic[T]):
    """A loader whose iterator never waits without limit for what a worker has left unfinished."""

    def __init__(self, loader: Iterable[T]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[T]:
        batches: Any = iter(self._loader)
        done = getattr(batches, "_workers_done_event", None)
        if done is not None and not isinstance(done, _DoneEvent):  # persistent workers keep theirs
            batches._workers_done_event = _DoneEvent(done)
        if thread := getattr(batches, "_pin_memory_thread", None):  # it may have read half a batch
            thread.join = functools.partial(threading.Thread.join, thread, _TIME_TO_END)
        return batches


class _DoneEvent:
    """The main process's end of the event that ends the workers. It does without the event's lock,
    which each worker takes before each batch, and a killed one never gives back."""

    def __init__(self, shared: Any) -> None:
        self._shared = shared
        self._is_set = False

    def set(self) -> None:
        self._is_set = True
        self._shared._flag.release()

    def is_set(self) -> bool:
        return self._is_set
