"""Epochs that were saved although no batch was trained on."""

from __future__ import annotations

from ..terminal import count
from .crashes import CAUSES
from .findings import FAILED, Finding
from .series import RankLog, Reading
from .timeline import checkpoint_epoch

_SILENT_AT_FIRST = 2  # epochs so short that a script which logs by global step has no line yet


def find_empty_epochs(launch: RankLog) -> Finding | None:
    saves = empty_epochs(launch)
    if not saves:
        return None
    message = f"{count(len(saves), 'epoch')} went by without a batch, so nothing was learnt."
    evidence = tuple(dict.fromkeys([saves[0].line, saves[-1].line]))
    return Finding("empty_epoch", FAILED, message, CAUSES["empty_epoch"].advice, evidence)


def empty_epochs(launch: RankLog) -> list[Reading]:
    """The epochs saved after the last batch line, if the script's way of logging is no excuse."""
    if launch.incidents or not (launch.points or launch.announced):
        return []  # the guard itself stops at an empty epoch, and the tail of a log shows nothing
    last = launch.points[-1].epoch if launch.points else -1
    saves = [s for s in launch.saves if (n := checkpoint_epoch(s.value)) is not None and n > last]
    return saves if len(saves) > _explained(launch) else []


def _explained(launch: RankLog) -> int:
    if not launch.points:
        # A restart from the last batch of an epoch leaves nothing of that epoch.
        return bool(launch.params.get("start_batch")) if launch.finished else _SILENT_AT_FIRST
    epochs = sorted({point.epoch for point in launch.points})
    before = int(launch.params.get("start_epoch", epochs[0])) - 1
    gap = max(1, *(b - a for a, b in zip([before, *epochs], epochs)))
    logs_each_first_batch = sum(point.batch == 0 for point in launch.points) == len(epochs)
    return 0 if gap == 1 and logs_each_first_batch else 2 * gap
