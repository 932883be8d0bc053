"""Epochs that were saved although no batch was trained on."""

from __future__ import annotations

from ..terminal import count
from .crashes import CAUSES
from .findings import FAILED, Finding
from .series import RankLog
from .timeline import checkpoint_epoch

_SILENT_AT_FIRST = 2  # epochs so short that a script which logs by global step has no line yet


def find_empty_epochs(launch: RankLog) -> Finding | None:
    """More epochs after the last batch line than this script's way of logging explains."""
    last = launch.points[-1] if launch.points else None
    saves = [
        save
        for save in launch.saves
        if (epoch := checkpoint_epoch(save.value)) and (last is None or epoch > last.epoch)
    ]
    if launch.incidents or not (last or launch.announced) or len(saves) <= _explained(launch):
        return None  # the guard itself stops at an empty epoch
    message = (
        f"{count(len(saves), 'epoch')} went by without a batch, so nothing was learnt in them."
    )
    evidence = tuple(dict.fromkeys([saves[0].line, saves[-1].line]))
    return Finding("empty_epoch", FAILED, message, CAUSES["empty_epoch"].advice, evidence, last)


def _explained(launch: RankLog) -> int:
    if not launch.points:
        # A restart from the last batch of an epoch leaves nothing of that epoch.
        return bool(launch.params.get("start_batch")) if launch.finished else _SILENT_AT_FIRST
    epochs = sorted({point.epoch for point in launch.points})
    before = int(launch.params.get("start_epoch", epochs[0])) - 1
    gap = max(1, *(b - a for a, b in zip([before, *epochs], epochs)))
    logs_each_first_batch = sum(point.batch == 0 for point in launch.points) == len(epochs)
    return 0 if gap == 1 and logs_each_first_batch else 2 * gap
