"""What an exp dir holds when a command starts in it. Only rank 0 looks."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...checkpoint.folder import newest_first
from ...checkpoint.io import VERSION as CHECKPOINT_VERSION
from ...checkpoint.metadata import read_metadata
from ...err import InputError, check_version
from ...files import list_folder
from ..state import VERSION, Launch, State
from . import commands, ledger_file


@dataclass
class Saved:
    """A checkpoint or a snapshot, as far as its plain entries tell."""

    path: Path
    entries: dict[str, Any]
    state: State | None
    """It is None in a stock checkpoint, and in a damaged one."""

    @property
    def step(self) -> int:
        return self.state.progress.step if self.state else self.entries.get("batch_idx_train", 0)

    @property
    def ends_epoch(self) -> bool:
        return self.path.name.startswith("epoch-")

    @property
    def is_snapshot(self) -> bool:
        return self.path.parent.name == "snapshots"

    def distance(self) -> tuple[Any, ...]:
        """How far the run had got. Of two files of one step, the script's own is further.

        An epoch's file that was made up during a later epoch lacks the loader's place in that one,
        so it is the last resort.
        """
        assert self.state is not None
        return (
            self.state.launch.began,
            len(self.state.ledger.rollbacks),
            not self.entries.get("is_made_up"),
            self.step,
            self.ends_epoch,
            not self.is_snapshot,
        )


@dataclass
class EarlierRun:
    """The exp dir's latest run."""

    launch: Launch = field(default_factory=Launch)
    """Its latest command. The settings are empty if it is not known, as for a stock run."""
    own: list[Saved] = field(default_factory=list)
    """Its files from which training can go on, the furthest first."""
    checkpoints: list[Saved] = field(default_factory=list)
    """All numbered checkpoints in the exp dir, the newest first, whichever run they are of."""
    run: str | None = None


def look(exp_dir: Path) -> EarlierRun:
    """
    Raises:
      InputError: A file cannot be read, or is of a newer version. Neither counts as absent.
    """
    checkpoints = [_read(path) for _, path in newest_first(exp_dir)]
    snapshots = [_read(p) for p in list_folder(exp_dir / "stability" / "snapshots") if _is_kept(p)]
    record = ledger_file.read(exp_dir / "stability")

    # The ledger is written at each start, so it also knows a command that has saved nothing yet.
    runs = [(record.launch, record.ledger.run)] if record and record.launch.began else []
    runs += [(s.state.launch, s.state.ledger.run) for s in checkpoints if s.state]
    if not runs:
        return EarlierRun(checkpoints=checkpoints)
    launch, run = max(runs, key=lambda pair: pair[0].began)
    own = [s for s in checkpoints + snapshots if s.state and s.state.ledger.run == run]
    if checkpoints and _stock_went_on(checkpoints[0], own):
        return EarlierRun(launch=Launch(began=launch.began), checkpoints=checkpoints)
    own = [s for s in own if not s.is_snapshot or s.entries.get("can_resume")]
    own.sort(key=Saved.distance, reverse=True)
    return EarlierRun(launch=launch, own=own, checkpoints=checkpoints, run=run)


def changes(earlier: EarlierRun, settings: dict[str, Any]) -> dict[str, tuple[Any, Any]] | None:
    """How a command's settings differ from the run's, or None if it is no guarded run."""
    if earlier.launch.settings:
        return commands.differences(earlier.launch.settings, settings)
    if not earlier.own:
        return None
    # Its script did not go on by itself, so the checkpoint's own entries have to tell.
    stored = commands.plain_settings(earlier.own[0].entries)
    known = {key: value for key, value in settings.items() if key in stored}
    return commands.differences({key: stored[key] for key in known}, known)


def _read(path: Path) -> Saved:
    entries, state = read_metadata(path), None
    stored = entries.get("stability")
    check_version(entries.get("stability_checkpoint_version", 1), CHECKPOINT_VERSION, str(path))
    if isinstance(stored, dict) and "version" in stored:
        check_version(stored["version"], VERSION, f"The guard's state in {path}")
        with contextlib.suppress(InputError):
            state = State.from_dict(stored)
    return Saved(path, entries, state)


def _is_kept(path: Path) -> bool:
    """Whether it is a snapshot in use, and no partial file or spared best."""
    return path.suffix == ".pt" and not path.name.startswith((".", "best-"))


def _stock_went_on(newest: Saved, own: list[Saved]) -> bool:
    """Whether a script without the guard has trained further than the guarded run."""
    if newest.state or not (newest.entries and own):
        return False
    saved_at = newest.path.stat().st_mtime
    return all(newest.step > s.step and saved_at > s.path.stat().st_mtime for s in own)
