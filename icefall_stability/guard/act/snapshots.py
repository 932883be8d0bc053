"""Rank 0's files: snapshots, the ledger, and the checkpoints of abandoned branches."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ...checkpoint.folder import NUMBERED
from ...checkpoint.io import read, write
from ...checkpoint.metadata import read_metadata
from ...err import InputError, check_version
from ...files import atomic_write
from .. import state as stored
from ..policy.state import RollbackHistory, State


class Snapshots:
    """``<exp_dir>/stability``. A snapshot is an icefall checkpoint without a sampler."""

    def __init__(self, exp_dir: Path) -> None:
        self.exp_dir = exp_dir
        self.folder = exp_dir / "stability"
        self._in_memory: dict[Path, bytes] = {}

    def path(self, run: str, updates: int) -> Path:
        """Where a snapshot lives."""
        return self.folder / "snapshots" / f"{run[:8]}-{updates}.pt"

    def newest_is_gone(self, state: State) -> bool:
        path = self.path(state.history.run, state.snapshots[-1]) if state.snapshots else None
        return not (path in self._in_memory or os.path.isfile(path or ""))

    def save(self, snapshot: dict[str, Any], state: State, needed: bool) -> str | None:
        """Write the state's newest snapshot and remove those that it does not list, or return
        why not. One that is ``needed`` then stays in memory."""
        *older, path = (self.path(state.history.run, updates) for updates in state.snapshots)
        snapshot["files_then"] = {p.name: p.lstat().st_mtime_ns for p in self.exp_dir.glob("*.pt")}
        try:
            write(snapshot, path, sync=False)
        except OSError as error:
            if needed:
                buffer = io.BytesIO()
                torch.save(snapshot, buffer)
                self._in_memory = {path: buffer.getvalue()}
            return str(error)
        for other in set(path.parent.glob("*.pt")).difference(older, [path]):
            with contextlib.suppress(OSError):
                other.unlink()
        return None

    def load(self, path: Path) -> dict[str, Any] | None:
        """A snapshot, or None if it is gone or damaged."""
        if path in self._in_memory:
            data = io.BytesIO(self._in_memory[path])
            return torch.load(data, map_location="cpu", weights_only=False)
        try:
            return read(path)
        except InputError as error:
            logging.warning(f"Passing over a snapshot. {error}")
            return None

    def write_history(self, history: RollbackHistory) -> None:
        """Make the back-off outlive the process, also if no checkpoint follows it."""
        content = {"version": stored.VERSION, **stored.dump_history(history)}
        try:
            with atomic_write(self.folder / "ledger.json") as file:
                file.write(json.dumps(content, indent=1).encode())
        except OSError as error:
            logging.error(f"Could not write the ledger in {self.folder}: {error}")

    def read_history(self) -> RollbackHistory | None:
        path = self.folder / "ledger.json"
        try:
            data = json.loads(path.read_bytes())
            check_version(data.pop("version"), stored.VERSION, str(path))
            return stored.load_history(data)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except InputError:
            raise
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            logging.warning(f"Ignoring {path}, which is damaged ({error!r}).")
            return None

    def set_aside(self, snapshot: Mapping[str, Any], label: str) -> list[str]:
        """Move away the checkpoints written after the snapshot. Returns their names."""
        moved = []
        for path in sorted(self.exp_dir.glob("*.pt")):
            if not _follows(path, snapshot):
                continue
            home = self.folder / "abandoned" / label
            copy = 1
            while (home / path.name).exists():
                copy += 1
                home = self.folder / "abandoned" / f"{label}.{copy}"
            try:
                home.mkdir(parents=True, exist_ok=True)
                shutil.move(path, home / path.name)
            except OSError:  # no room even for a folder
                path.rename(path.with_name(f"abandoned-{label}-{path.name}.bak"))
            moved.append(path.name)
        for kind in ("train", "valid"):  # the best so far is an earlier epoch again
            best = f"best-{kind}-loss.pt"
            epoch = self.exp_dir / f"epoch-{snapshot.get(f'best_{kind}_epoch')}.pt"
            if best in moved and epoch.is_file():
                self._copy(epoch, self.exp_dir / best)
        return moved

    def export(self, snapshot: Mapping[str, Any], path: Path) -> tuple[str | None, int | None]:
        """After :meth:`set_aside`: the snapshot under a name that icefall loads, and its number."""
        step = snapshot["batch_idx_train"]
        named = self.exp_dir / f"checkpoint-{step}.pt"
        if step and (named.is_file() or self._copy(path, named)):
            return str(named), step
        return str(path) if path.is_file() else None, None

    def _copy(self, source: Path, destination: Path) -> bool:
        try:
            with open(source, "rb") as old, atomic_write(destination) as new:
                shutil.copyfileobj(old, new)
        except OSError as error:
            logging.error(f"Could not copy {source} to {destination}: {error}")
            return False
        return True


def _follows(path: Path, snapshot: Mapping[str, Any]) -> bool:
    numbered = NUMBERED.fullmatch(path.name)
    if not (numbered or path.name.startswith("best-")):
        return False
    ours = snapshot["stability"]
    if numbered and numbered[1] == "checkpoint":
        return int(numbered[2]) > ours["progress"]["step"]
    with contextlib.suppress(KeyError, TypeError):
        theirs = read_metadata(path)["stability"]
        if theirs["ledger"]["run"] == ours["ledger"]["run"]:
            return theirs["progress"]["updates"] > ours["progress"]["updates"]
    return path.lstat().st_mtime_ns != snapshot["files_then"].get(path.name)
