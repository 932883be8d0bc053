"""Keep a user's listener from holding up the run."""

from __future__ import annotations

import logging
import threading
from collections import deque
from typing import Callable

from ...events import Event

_PATIENCE = 1.0
"""Seconds. A listener that is quicker has heard of an event before the run goes on."""
_MOST_WAITING = 1000
"""Events; the oldest are dropped."""


def tell(listener: Callable[[Event], None], event: Event) -> None:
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
        self._busy = False

    def __call__(self, event: Event) -> None:
        with self._lock:
            self._waiting.append(event)
            behind, self._busy = self._busy, True
        if not behind:
            thread = threading.Thread(target=self._drain, name="stability-listener", daemon=True)
            thread.start()
            thread.join(_PATIENCE)

    def _drain(self) -> None:
        while True:
            with self._lock:
                self._busy = bool(self._waiting)
                if not self._busy:
                    return
                event = self._waiting.popleft()
            tell(self._listener, event)
