"""Keep a user's listener from holding up the run."""

from __future__ import annotations

import logging
import threading
from collections import deque
from typing import Callable

from ...events import Event

_PATIENCE = 1.0
"""Seconds. A listener that is quicker has heard of an event before the run goes on."""
_PATIENCE_AT_EXIT = 10.0
"""Seconds that a process which is ending gives a slower one, to report that end."""
_MOST_WAITING = 1000
"""Events; the oldest are dropped."""


def notify(listener: Callable[[Event], None], event: Event) -> None:
    """An error in the listener is only logged."""
    try:
        listener(event)
    except (Exception, SystemExit):
        logging.exception(f"Stability guard: the listener {listener!r} failed.")


class InBackground:
    """Calls a listener in order, on a thread that lives while events are waiting."""

    def __init__(self, listener: Callable[[Event], None]) -> None:
        self._listener = listener
        self._waiting: deque[Event] = deque(maxlen=_MOST_WAITING)
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._is_slow = False

    def __call__(self, event: Event) -> None:
        with self._lock:
            self._waiting.append(event)
            if (thread := self._thread) is None:
                thread = self._thread = threading.Thread(target=self._drain, daemon=True)
                thread.start()
        thread.join(0 if self._is_slow else _PATIENCE)
        self._is_slow = self._is_slow or thread.is_alive()
        if self._is_slow and event.is_urgent:  # Python's exit waits for a thread that is no daemon
            threading.Thread(target=thread.join, args=(_PATIENCE_AT_EXIT,), daemon=False).start()

    def _drain(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._thread = None
                    return
                event = self._waiting.popleft()
            notify(self._listener, event)
