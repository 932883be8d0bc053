"""The script's own checkpoints, as rank 0 sets them aside and writes them anew."""

from __future__ import annotations

import contextlib
import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...checkpoint.folder import NUMBERED, next_save_order
from ...checkpoint.io import write
from ...checkpoint.metadata import read_metadata
from ...files import atomic_write


def set_aside(
    exp_dir: Path, snapshot: Mapping[str, Any], label: str
) -> tuple[list[str], list[tuple[int, int]]]:
    """Move away what the run has saved since the snapshot.

    Returns:
      The files' names, and the (epoch, step) of each ``epoch-N.pt`` among them.
    """
    moved, epochs = [], []
    for path in sorted(exp_dir.glob("*.pt")):
        numbered = NUMBERED.fullmatch(path.name)
        if not (numbered or path.name.startswith("best-")):
            continue
        entries = read_metadata(path)
        if _follows(path, entries, snapshot):
            _move(path, label)
            moved.append(path.name)
            step = _place(entries)[1] or entries.get("batch_idx_train")
            if numbered and numbered[1] == "epoch" and step:
                epochs.append((int(numbered[2]), step))
    for kind in ("train", "valid"):  # the best so far is an earlier epoch again
        best = exp_dir / f"best-{kind}-loss.pt"
        epoch = exp_dir / f"epoch-{snapshot.get(f'best_{kind}_epoch')}.pt"
        if best.name in moved and epoch.is_file():
            try:
                with open(epoch, "rb") as old, atomic_write(best) as new:
                    shutil.copyfileobj(old, new)
            except OSError as error:
                logging.error(f"Could not copy {epoch} to {best}: {error}")
    return moved, epochs


def export(exp_dir: Path, snapshot: Mapping[str, Any], path: Path) -> tuple[str | None, int | None]:
    """After :func:`set_aside`: the snapshot under a name that icefall loads, and its number."""
    run, step, _ = _place(snapshot)
    named = exp_dir / f"checkpoint-{step}.pt"
    if step and named.is_file() and _place(read_metadata(named))[0] in (run, None):
        return str(named), step  # the script's own, which has the sampler too
    if step and save_numbered(exp_dir, snapshot):
        return str(named), step
    return str(path) if path.is_file() else None, None


def save_numbered(exp_dir: Path, checkpoint: Mapping[str, Any]) -> str | None:
    """Write the folder's newest ``checkpoint-N.pt``, and return its path if that has worked."""
    run, step, _ = _place(checkpoint)
    named = exp_dir / f"checkpoint-{step}.pt"
    if named.is_file() and _place(read_metadata(named))[0] != run:
        _move(named, "another-run")
    newest = {**checkpoint, "save_order": next_save_order(exp_dir)}
    return str(named) if save(newest, named) else None


def save(checkpoint: Mapping[str, Any], path: Path) -> bool:
    """A full disk costs only the file."""
    try:
        write(checkpoint, path)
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


def _move(path: Path, label: str) -> None:
    abandoned = path.parent / "stability" / "abandoned"
    home, copy = abandoned / label, 1
    while (home / path.name).exists():
        copy += 1
        home = abandoned / f"{label}.{copy}"
    try:
        home.mkdir(parents=True, exist_ok=True)
        shutil.move(path, home / path.name)
    except OSError:  # no room even for a folder
        path.rename(path.with_name(f"abandoned-{label}-{path.name}.bak"))
