"""The script's own checkpoints, as rank 0 sets them aside and writes them anew."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import time
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from ...checkpoint.folder import NUMBERED, next_save_order
from ...checkpoint.io import write
from ...checkpoint.metadata import read_metadata
from ...files import atomic_write, list_folder, retry_io


def set_aside(
    exp_dir: Path, snapshot: Mapping[str, Any], label: str
) -> tuple[list[str], list[tuple[int, int]]]:
    """For a rollback: move away what the run has saved since the snapshot.

    Returns:
      The files' names, and the (epoch, step) of each ``epoch-N.pt`` among them.
    """
    moved, epochs = [], []
    for path in _checkpoints(exp_dir):
        entries = read_metadata(path)
        if _follows(path, entries, snapshot):
            move(path, exp_dir / "stability" / "abandoned" / label)
            moved.append(path.name)
            step = _place(entries)[1] or entries.get("batch_idx_train")
            if (numbered := NUMBERED.fullmatch(path.name)) and numbered[1] == "epoch" and step:
                epochs.append((int(numbered[2]), step))
    _restore_best(exp_dir, moved, snapshot)
    return moved, epochs


def make_room(exp_dir: Path, folder: Path, step: int | None, epoch: int | None) -> list[str]:
    """For a start: move the checkpoints that lie beyond it into ``folder``, and return their names.

    They would be overwritten, or win ``--keep-last-k``, or be averaged with the new ones.

    Args:
      step: Where the run starts, if that is known.
      epoch: The first epoch whose file it is going to write, if that is known.
    """
    beyond: list[Path] = []
    last_kept: dict[str, Any] = {}
    for path in _checkpoints(exp_dir):
        entries, numbered = read_metadata(path), NUMBERED.fullmatch(path.name)
        saved_at: Any = _place(entries)[1] or entries.get("batch_idx_train")
        if numbered and numbered[1] == "epoch" and epoch is not None:
            is_made_up_again = bool(entries.get("is_made_up") and step and saved_at > step)
            is_beyond = int(numbered[2]) >= epoch or is_made_up_again
        elif numbered and numbered[1] == "checkpoint":
            is_beyond = step is not None and int(numbered[2]) > step
        else:
            is_beyond = step is not None and (not step if saved_at is None else saved_at > step)
        if is_beyond:
            beyond.append(path)
        elif numbered and (saved_at or 0) >= last_kept.get("batch_idx_train", 0):
            last_kept = entries
    for path in beyond:
        move(path, folder)
    moved = [path.name for path in beyond]
    _restore_best(exp_dir, moved, last_kept)
    return moved


def folder_for_earlier_run(exp_dir: Path) -> Path:
    folder = exp_dir / "stability" / "earlier-runs" / time.strftime("%Y-%m-%d-%H-%M-%S")
    while os.path.exists(folder):
        folder = folder.with_name(folder.name + "+")
    return folder


def keep_records(stability: Path, folder: Path) -> None:
    """Put an earlier run's status, ledger and reports where a new run leaves them alone."""
    with contextlib.suppress(OSError):
        for name in ("status.json", "ledger.json", "failures", "hangs"):
            if (stability / name).exists():
                folder.mkdir(parents=True, exist_ok=True)
                shutil.move(stability / name, folder / name)


def move(path: Path, folder: Path) -> None:
    """Move a file into a folder, or into a sibling of that if it has such a file already."""
    home, copy = folder, 1
    while (home / path.name).exists():
        copy += 1
        home = folder.with_name(f"{folder.name}.{copy}")
    try:
        retry_io(lambda: home.mkdir(parents=True, exist_ok=True))
        retry_io(lambda: shutil.move(path, home / path.name))
    except OSError:  # no room even for a folder
        path.rename(path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.bak"))


def export(exp_dir: Path, snapshot: Mapping[str, Any], path: Path) -> tuple[str | None, int | None]:
    """After :func:`set_aside`: the snapshot under a name that icefall loads, and its number."""
    run, step, _ = _place(snapshot)
    named = exp_dir / f"checkpoint-{step}.pt"
    entries = read_metadata(named)
    if step and entries and _place(entries)[0] in (run, None):
        return str(named), step  # the script's own, which has the sampler too
    if step and save_numbered(exp_dir, snapshot):
        return str(named), step
    return str(path) if path.is_file() else None, None


def save_numbered(exp_dir: Path, checkpoint: Mapping[str, Any]) -> str | None:
    """Write the folder's newest ``checkpoint-N.pt``, and return its path if that has worked."""
    run, step, _ = _place(checkpoint)
    named = exp_dir / f"checkpoint-{step}.pt"
    try:
        if named.is_file() and _place(read_metadata(named))[0] != run:
            move(named, exp_dir / "stability" / "abandoned" / "another-run")
    except OSError as error:
        logging.error(f"Could not write {named}: {error}")
        return None
    newest = {**checkpoint, "save_order": next_save_order(exp_dir)}
    return str(named) if save(newest, named) else None


def save(checkpoint: Mapping[str, Any], path: Path) -> bool:
    """A full disk costs only the file."""
    try:
        retry_io(lambda: write(checkpoint, path))
    except OSError as error:
        logging.error(f"Could not write {path}: {error}")
        return False
    return True


def bytes_set_aside(exp_dir: Path) -> int:
    """The size of what rollbacks and new starts have moved out of the way."""
    total = 0
    with contextlib.suppress(OSError):
        for name in ("abandoned", "earlier-runs"):
            total += sum(p.lstat().st_size for p in (exp_dir / "stability" / name).rglob("*.pt"))
    return total


def _place(entries: Mapping[str, Any]) -> tuple[Any, ...]:
    """A checkpoint's run, step and count of updates, if it has the guard's state."""
    try:
        ours = entries["stability"]
        return ours["ledger"]["run"], ours["progress"]["step"], ours["progress"]["updates"]
    except (KeyError, TypeError):
        return None, None, None


def _follows(path: Path, entries: Mapping[str, Any], snapshot: Mapping[str, Any]) -> bool:
    (run, *place), (our_run, *our_place) = _place(entries), _place(snapshot)
    if run is not None:
        return run == our_run and place > our_place
    if "batch_idx_train" in entries and entries["batch_idx_train"] <= our_place[0]:
        return False
    return path.lstat().st_mtime_ns != snapshot.get("files_then", {}).get(path.name)


def _checkpoints(exp_dir: Path) -> list[Path]:
    paths = list_folder(exp_dir)
    return [path for path in paths if NUMBERED.fullmatch(path.name) or path.match("best-*.pt")]


def _restore_best(exp_dir: Path, moved: Collection[str], then: Mapping[str, Any]) -> None:
    """Where a ``best-*.pt`` was moved, the best so far is an earlier epoch again."""
    for kind in ("train", "valid"):
        best = exp_dir / f"best-{kind}-loss.pt"
        epoch = exp_dir / f"epoch-{then.get(f'best_{kind}_epoch')}.pt"
        if best.name in moved and epoch.is_file():
            try:
                with open(epoch, "rb") as old, atomic_write(best) as new:
                    shutil.copyfileobj(old, new)
            except OSError as error:
                logging.error(f"Could not copy {epoch} to {best}: {error}")
