"""The log of every rank."""

import logging

from ...events import Event, ExpDirUsed, RateKept


def log(event: Event) -> None:
    if isinstance(event, (RateKept, ExpDirUsed)):  # no incident, yet not what the user asked for
        logging.warning(f"Stability guard: {event}")
    else:
        logging.log(event.level, f"Stability guard: {event.kind} at step {event.step}: {event}")
