"""The checkpoints of an exp dir: their names and their order."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from ..files import Unreadable, list_folder, read_stored
from .metadata import read_metadata

NUMBERED = re.compile(r"(checkpoint|epoch)-(\d+)\.pt")


def newest_first(exp_dir: Path) -> list[tuple[int, Path]]:
    """The numbered checkpoints with their ``save_order``.

    icefall's have none, and follow whatever was written before them.
    """
    files = [path for path in list_folder(exp_dir) if NUMBERED.fullmatch(path.name)]
    keys, highest = [], 0
    for saved_at, path in sorted((read_stored(path, os.lstat).st_mtime_ns, path) for path in files):
        order = read_metadata(path).get("save_order", highest)
        keys.append((order, saved_at, path))
        highest = max(highest, order)
    return [(order, path) for order, _, path in sorted(keys, reverse=True)]


def next_save_order(exp_dir: Path) -> int:
    """The ``save_order`` that makes a checkpoint the folder's newest."""
    try:
        return 1 + max((order for order, _ in newest_first(exp_dir)), default=0)
    except Unreadable:  # that is no reason not to save
        return int(time.time())


def prune(newest: Path, keep: int) -> None:
    """Remove all but ``keep`` files of this one's family, up to its number."""
    own = NUMBERED.fullmatch(newest.name)
    if own is None:
        return
    matches = (NUMBERED.fullmatch(path.name) for path in newest.parent.glob(f"{own[1]}-*.pt"))
    family = sorted((int(m[2]), m[0]) for m in matches if m and int(m[2]) <= int(own[2]))
    for _, name in family[:-keep]:
        (newest.parent / name).unlink(missing_ok=True)
