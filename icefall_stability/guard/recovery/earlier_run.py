"""Find the checkpoint from which the same command goes on."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...checkpoint.folder import newest_first
from ...checkpoint.metadata import read_metadata
from ...err import InputError
from ..params import COMMAND_LINE
from ..state import Launch, State

_STARTS = {"start_batch": 0, "start_epoch": 1}
"""icefall's flags for where to begin, each with the highest value that asks for nothing."""
_MOST_NAMED = 5


class Saved(NamedTuple):
    """A checkpoint of a run, in the order of how far that had got."""

    began: float
    rollbacks: int
    step: int
    ends_epoch: bool
    path: Path
    launch: Launch
    is_last: bool


def unfinished(exp_dir: Path, launch: Launch) -> tuple[list[Path], str]:
    """The checkpoints of this command's latest run, furthest first, unless that has finished.

    Also returns, for the user, why there are none.
    """
    saved = sorted(_saved(exp_dir), key=lambda s: s[:4], reverse=True)
    ours = [s for s in saved if not differences(s.launch, launch)]
    if ours and ours[0].is_last:
        return [], " of this command, which has finished"
    if ours or not saved:
        return [s.path for s in ours if s.began == ours[0].began], ""
    named = differences(saved[0].launch, launch)
    more = ", ..." * (len(named) > _MOST_NAMED)
    why = f" of another command ({', '.join(named[:_MOST_NAMED])}{more})"
    if not saved[0].is_last:
        number = int(saved[0].path.stem.partition("-")[2])
        flag = f"--start-epoch {number + 1}" if saved[0].ends_epoch else f"--start-batch {number}"
        why += f", with which {flag} would go on"
    return [], why


def differences(earlier: Launch, now: Launch) -> list[str]:
    """A command that names no start also goes on with a run that was told where to start.

    >>> earlier = Launch({"base_lr": 0.045, "start_batch": 4000})
    >>> differences(earlier, Launch({"base_lr": 0.04, "start_batch": 0}))
    ['base_lr was 0.045, and is 0.04']
    """
    old, new = earlier.settings, now.settings
    if COMMAND_LINE in new and old.get(COMMAND_LINE) == new[COMMAND_LINE]:
        return []  # whatever the script makes anew at each start, such as an ID
    keys = {*old, *new} - {COMMAND_LINE}
    if all((new.get(key) or 0) <= most for key, most in _STARTS.items()):
        keys -= set(_STARTS)
    changed = (key for key in sorted(keys) if repr(old.get(key)) != repr(new.get(key)))
    return [f"{key} was {old.get(key)}, and is {new.get(key)}" for key in changed]


def make_room(folder: Path) -> bool:
    """Put an earlier run's files where a new run leaves them alone, and say if there was a run."""
    kept = folder / "earlier-runs" / time.strftime("%Y-%m-%d-%H-%M-%S")
    while kept.exists():
        kept = kept.with_name(kept.name + "+")
    found = [folder / name for name in ("status.json", "ledger.json", "failures", "hangs")]
    found = [path for path in found if path.exists()]
    with contextlib.suppress(OSError):
        for path in found:
            kept.mkdir(parents=True, exist_ok=True)
            (shutil.move if path.is_dir() else shutil.copy2)(str(path), kept / path.name)
    return bool(found)


def _saved(exp_dir: Path) -> list[Saved]:
    found = []
    for _, path in newest_first(exp_dir):
        entries: Mapping[str, Any] = read_metadata(path)
        with contextlib.suppress(InputError):
            state = State.from_dict(entries.get("stability", {}))
            if not state.launch.settings:
                continue
            ends_epoch = path.name.startswith("epoch-")
            last = entries.get("num_epochs", float("inf")) - (state.first_epoch == 0)
            place = (state.launch.began, len(state.ledger.rollbacks), state.progress.step)
            is_last = ends_epoch and entries.get("cur_epoch", 0) >= last
            found.append(Saved(*place, ends_epoch, path, state.launch, is_last))
    return found
