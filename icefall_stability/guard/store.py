"""Rank 0's files: snapshots, the ledger, and the checkpoints of abandoned branches."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from ..checkpoint.folder import NUMBERED
from ..checkpoint.io import read, write
from ..checkpoint.metadata import read_metadata
from ..err import InputError, check_version
from ..files import atomic_write
from .state import VERSION, Ledger


class Store:
    """``<exp_dir>/stability``. A snapshot is an icefall checkpoint without a sampler."""

    def __init__(self, exp_dir: Path) -> None:
        self.exp_dir = exp_dir
        self.folder = exp_dir / "stability"
        self._in_memory: dict[Path, bytes] = {}

    def path(self, run: str, updates: int) -> Path:
        """Where a snapshot lives."""
        return self.folder / "snapshots" / f"{run[:8]}-{updates}.pt"

    def exists(self, path: Path) -> bool:
        return path in self._in_memory or path.is_file()

    def save(self, path: Path, snapshot: Mapping[str, Any], *, needed: bool) -> str | None:
        """Write a snapshot, or return why not. One that is ``needed`` then stays in memory."""
        try:
            write(snapshot, path, sync=False)
        except OSError as error:
            if needed:
                buffer = io.BytesIO()
                torch.save(snapshot, buffer)
                self._in_memory = {path: buffer.getvalue()}
            return str(error)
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

    def keep_only(self, paths: Iterable[Path]) -> None:
        """Remove the other snapshots."""
        for path in set((self.folder / "snapshots").glob("*.pt")).difference(paths):
            with contextlib.suppress(OSError):
                path.unlink()

    def write_ledger(self, ledger: Ledger) -> None:
        """Make the back-off outlive the process, also if no checkpoint follows it."""
        try:
            with atomic_write(self.folder / "ledger.json") as file:
                file.write(json.dumps({"version": VERSION, **ledger.dump()}, indent=1).encode())
        except OSError as error:
            logging.error(f"Could not write the ledger in {self.folder}: {error}")

    def read_ledger(self) -> Ledger | None:
        path = self.folder / "ledger.json"
        try:
            data = json.loads(path.read_bytes())
            check_version(data.pop("version"), VERSION, str(path))
            return Ledger.load(data)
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

    def last_good_checkpoint(self, snapshot: Mapping[str, Any], path: Path) -> Path | None:
        """After :meth:`set_aside`: the snapshot itself, under a name that icefall can load."""
        step = snapshot["stability"]["progress"]["step"]
        if not step:
            return path if path.is_file() else None
        named = self.exp_dir / f"checkpoint-{step}.pt"
        return named if named.is_file() or self._copy(path, named) else path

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
