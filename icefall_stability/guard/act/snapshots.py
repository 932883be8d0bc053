"""Rank 0's files under ``stability/``: the snapshots and the ledger of rollbacks."""

from __future__ import annotations

import contextlib
import io
import json
import logging
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch

from ...checkpoint.folder import newest_first
from ...checkpoint.io import read, read_weights, write
from ...checkpoint.metadata import read_metadata
from ...err import InputError, check_version
from ...files import atomic_write
from .. import state as stored
from ..policy.state import RollbackHistory, Snapshot, State
from ..policy.thresholds import LIMITS


class Snapshots:
    """A snapshot is an icefall checkpoint without a sampler. Other runs' are left alone."""

    def __init__(self, exp_dir: Path) -> None:
        self.exp_dir = exp_dir
        self.folder = exp_dir / "stability"
        self._in_memory: dict[Path, bytes] = {}
        self._newest: tuple[Snapshot | None, Path] = (None, exp_dir)

    def path(self, snapshot: Snapshot, state: State) -> Path:
        if snapshot.file:
            return self.exp_dir / snapshot.file
        return self.folder / "snapshots" / f"{state.history.run[:8]}-{snapshot.updates}.pt"

    def newest_is_gone(self, state: State) -> bool:
        if not state.snapshots:
            return True
        if self._newest[0] is not state.snapshots[-1]:  # this is asked at every step
            self._newest = state.snapshots[-1], self.path(state.snapshots[-1], state)
        return not (os.path.isfile(self._newest[1]) or self._newest[1] in self._in_memory)

    def save(
        self,
        content: dict[str, Any],
        state: State,
        pinned: Collection[Snapshot],
        before: Sequence[Snapshot],
    ) -> tuple[tuple[Snapshot, ...], str | None]:
        """Write the state's newest snapshot, and remove those that it no longer lists.

        On a full disk the files stay as they are, and the pinned snapshots are held in memory.

        Returns:
          The snapshots that there are now, and why the file could not be written.
        """
        held, error = state.snapshots, None
        path = self.path(held[-1], state)
        try:
            times = {p.name: p.lstat().st_mtime_ns for p in self.exp_dir.glob("*.pt")}
            content["files_then"] = times
            write(content, path, sync=False)
            self._in_memory.pop(path, None)
        except OSError as problem:
            buffer, error = io.BytesIO(), str(problem)
            torch.save(content, buffer)
            self._in_memory[path] = buffer.getvalue()
            older = (s for s in before if s.updates < held[-1].updates)
            kept = (s for s in older if s in pinned or self.path(s, state) not in self._in_memory)
            held = (*kept, held[-1])
        paths = {self.path(snapshot, state) for snapshot in held}
        self._in_memory = {p: data for p, data in self._in_memory.items() if p in paths}
        with contextlib.suppress(OSError):
            for other in set(path.parent.glob(f"{state.history.run[:8]}-*.pt")) - paths:
                other.unlink()
        return held, error

    def spare_best(self, state: State, target: Snapshot) -> None:
        """A rollback to before the best snapshot leaves it under a name that is never removed."""
        for best in (s for s in state.snapshots if target.updates < s.updates == state.best):
            path = self.path(best, state)
            if not best.file:
                with contextlib.suppress(OSError):
                    path.replace(path.with_name(f"best-{path.name}"))

    def load(self, snapshot: Snapshot, state: State) -> dict[str, Any] | None:
        """All of a snapshot, or None if it is gone or damaged."""
        path = self.path(snapshot, state)
        if path in self._in_memory:
            data = io.BytesIO(self._in_memory[path])
            return torch.load(data, map_location="cpu", weights_only=False)
        try:
            return read(path)
        except InputError as error:
            logging.warning(f"Passing over a snapshot. {error}")
            return None

    def weights(self, snapshot: Snapshot, state: State) -> dict[str, Any]:
        """Its ``model`` alone."""
        path = self.path(snapshot, state)
        in_memory = self.load(snapshot, state) if path in self._in_memory else None
        return in_memory["model"] if in_memory else read_weights(path)

    def stand_ins(self, state: State) -> list[Snapshot]:
        """This run's latest checkpoints, which serve where snapshots are lost."""
        found = {}
        for _, path in newest_first(self.exp_dir):
            with contextlib.suppress(InputError):
                then = stored.load(read_metadata(path).get("stability", {}))
                step, updates = then.progress.step, then.progress.updates
                if then.history.run == state.history.run and step <= state.progress.step:
                    found[updates] = Snapshot(updates, step, then.lr, file=path.name)
        return sorted(found.values())[-LIMITS.stand_ins :]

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
