"""Rank 0's files under ``stability/``: the snapshots."""

from __future__ import annotations

import contextlib
import io
import logging
import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from ... import events
from ...checkpoint.folder import newest_first
from ...checkpoint.io import load_checkpoint, read_weights, write
from ...checkpoint.metadata import read_metadata
from ...checkpoint.staging import Staging
from ...err import InputError
from ...files import Unreadable, list_folder, retry_io
from ..feed import Feed
from ..rules import retention
from ..rules.retention import Snapshot
from ..run import Run
from ..state import State
from . import exp_dir
from .restore import Restorer

_BACKGROUND_BYTES = 32 * 2**20
"""A smaller snapshot takes so few milliseconds that its step waits for the file."""
_WRITER = "icefall_stability snapshot"
_LOOK_EVERY = 100
"""Steps between looks at whether the newest snapshot is still there."""
_FIRST_LOOKS = 10
"""Steps after a start that all look: that is when a launcher or a script clears the folder."""
_COMPILED_DDP = "_orig_mod.module."
"""Before each name, where a script has saved its model with ``torch.compile`` around DDP."""


class Snapshots:
    """A snapshot is an icefall checkpoint that the guard writes for itself.

    A thread writes it. The file gets its name, and older ones go, only once it is whole. Whatever
    reads a snapshot waits for that thread, and so does Python's exit.
    """

    def __init__(self, run: Run, restorer: Restorer, feed: Feed) -> None:
        self._feed = feed
        self._run = run
        self._restorer = restorer
        self._folder = run.folder / "snapshots"
        self._in_memory: dict[Path, bytes] = {}
        self._staging = Staging()
        self._writing: Path | None = None
        self._error: str | None = None
        """Why the last file could not be written."""
        self._failed_unseen = False
        self._newest: Snapshot | None = None
        self._asked = 0

    def path(self, snapshot: Snapshot) -> Path:
        run = self._run
        if snapshot.file:
            return run.exp_dir / snapshot.file
        return self._folder / f"{run.short_id}-{snapshot.updates}.pt"

    def take(self, new: Snapshot, is_audited: bool, is_final: bool) -> None:
        """Save the present point, and thin out the older snapshots. All ranks must call.

        Args:
          is_final: It replaces all others, and is on the disk when this returns, if it can be.
        """
        run, state, before = self._run, self._run.state, self._run.state.snapshots
        older = [s for s in before if s.updates < new.updates and not is_final]
        state.snapshots = retention.thinned([*older, new], state.best, run.config.max_snapshots)
        state.snapshots, error = run.ranks.on_rank_zero(
            lambda: self._save(before, is_audited, is_final)
        )
        if error:
            run.emit(events.SnapshotFailed(state.progress.step, error=error))

    def is_on_disk(self, snapshot: Snapshot) -> bool:
        self.wait()
        return self.path(snapshot) not in self._in_memory and self.path(snapshot).is_file()

    def fetch(self, snapshot: Snapshot) -> dict[str, Any] | None:
        """All ranks must call. Rank 0 gets the content and the others {}, or all None if lost."""
        content: dict[str, Any] = {}

        def load() -> bool:
            content.update(self._load(snapshot) or {})
            return bool(content)

        return content if self._run.ranks.on_rank_zero(load) else None

    def newest_is_gone(self) -> bool:
        """Whether to take another. Asked at every step, this looks at the disk only rarely."""
        state = self._run.state
        if not state.snapshots or self._failed_unseen:
            return True
        self._asked += 1
        known, self._newest = self._newest == state.snapshots[-1], state.snapshots[-1]
        if known and self._asked > _FIRST_LOOKS and self._asked % _LOOK_EVERY:
            return False
        path = self.path(self._newest)
        return not (path == self._writing or path in self._in_memory or _may_exist(path))

    def _save(
        self, before: Sequence[Snapshot], is_audited: bool, is_final: bool
    ) -> tuple[tuple[Snapshot, ...], str | None]:
        """Write the state's newest snapshot, and remove those that it no longer lists.

        On a full disk the files stay as they are, and the best and the newest are held in memory.
        The step then waits for each further try, until one succeeds.

        Returns:
          The snapshots that there are now, and why the file could not be written, if that is
          known already.
        """
        self.wait()
        self._failed_unseen = False
        state = self._run.state
        content = self._restorer.collect(state)
        if is_audited:  # and so it is not of the run's start, which a restart has anyway
            is_worth_it = state.progress.updates >= self._run.config.snapshot_every
            content.update(
                sampler=self._feed.position(), can_resume=is_worth_it and self._feed.is_open
            )
        new = self._newest = state.snapshots[-1]
        older = (s for s in before if s.updates < new.updates)
        kept = (s for s in older if s.updates == state.best or self.path(s) not in self._in_memory)
        on_failure = (*kept, new)
        with contextlib.suppress(OSError):
            times = {p.name: p.lstat().st_mtime_ns for p in self._run.exp_dir.glob("*.pt")}
            content["files_then"] = times
        self._writing = self.path(new)
        paths, paths_on_failure = [*map(self.path, state.snapshots)], [*map(self.path, on_failure)]
        try:
            staged = None if self._error or is_final else self._staging.copy(content)
        except (MemoryError, OSError):  # the host has no room for a copy
            staged = None
        if staged is not None and self._staging.bytes >= _BACKGROUND_BYTES:
            job = (staged, paths, paths_on_failure)
            threading.Thread(target=self._write_behind, args=job, name=_WRITER).start()
            return state.snapshots, None
        self._staging.release()
        self._write(staged or content, paths, paths_on_failure, sync=is_final)
        return on_failure if self._error else state.snapshots, self._error

    def wait(self) -> None:
        """Until no snapshot is being written, also by an earlier guard of this process."""
        for thread in threading.enumerate():
            if thread.name == _WRITER:
                thread.join()

    def on_host(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Copies, in the memory from which snapshots are written, and so good until the next."""
        self.wait()
        return self._staging.copy({"tensors": list(tensors)})["tensors"]

    def release(self) -> None:
        """Give back the memory from which snapshots are written."""
        self.wait()
        self._staging.release()

    def spare_best(self, target: Snapshot) -> None:
        """A rollback to before the best snapshot leaves it under a name that is never removed."""
        state = self._run.state
        for best in (s for s in state.snapshots if target.updates < s.updates == state.best):
            path = self.path(best)
            if not best.file:
                with contextlib.suppress(OSError):
                    path.replace(path.with_name(f"best-{path.name}"))

    def remove_abandoned(self) -> None:
        """After a rollback: a restart must not go on from the snapshots that it has left behind."""
        self.wait()
        kept = set(map(self.path, self._run.state.snapshots))
        with contextlib.suppress(OSError):
            for path in set(self._folder.glob(f"{self._run.short_id}-*.pt")) - kept:
                path.unlink()

    def move_others_to(self, folder: Path) -> None:
        """At a start: set aside those of earlier runs, and this run's from beyond its start."""
        self.wait()
        updates, ours = self._run.state.progress.updates, self._run.short_id
        for path in list_folder(self._folder):
            run, _, number = path.stem.rpartition("-")
            is_ours = run == ours and number.isdigit() and int(number) <= updates
            if path.suffix == ".pt" and not is_ours and run != f"best-{ours}":
                exp_dir.move(path, folder)

    def _load(self, snapshot: Snapshot) -> dict[str, Any] | None:
        """All of a snapshot, or None if it is gone or damaged."""
        self.release()
        path = self.path(snapshot)
        if path in self._in_memory:
            data = io.BytesIO(self._in_memory[path])
            return torch.load(data, map_location="cpu", weights_only=False)
        try:
            content = load_checkpoint(path)
        except Unreadable:
            raise
        except InputError as error:
            logging.warning(f"Passing over a snapshot. {error}")
            return None
        consume_prefix_in_state_dict_if_present(content["model"], _COMPILED_DDP)
        return content

    def weights(self, snapshot: Snapshot) -> dict[str, Any]:
        """Its ``model`` alone."""
        self.wait()
        path = self.path(snapshot)
        in_memory = self._load(snapshot) if path in self._in_memory else None
        weights = in_memory["model"] if in_memory else read_weights(path)
        consume_prefix_in_state_dict_if_present(weights, _COMPILED_DDP)
        return weights

    def stand_ins(self) -> list[Snapshot]:
        """This run's checkpoints, which serve where snapshots are lost. Those that led up to the
        best snapshot need no audit."""
        state, found = self._run.state, {}
        for _, path in newest_first(self._run.exp_dir):
            stored = read_metadata(path).get("stability", {})
            with contextlib.suppress(InputError):
                then = State.from_dict(stored)
                step, updates = then.progress.step, then.progress.updates
                is_ours = then.ledger.run == state.ledger.run and step <= state.progress.step
                if is_ours and not then.is_damaged:
                    ratio = 1.0 if updates <= state.best else math.inf
                    found[updates] = Snapshot(updates, step, then.lr, ratio, file=path.name)
        return [found[updates] for updates in sorted(found)]

    def _write_behind(
        self, content: dict[str, Any], held: Sequence[Path], on_failure: Sequence[Path]
    ) -> None:
        self._write(content, held, on_failure, sync=False)
        self._failed_unseen = self._error is not None  # the next step tries again, and reports it

    def _write(
        self, content: dict[str, Any], held: Sequence[Path], on_failure: Sequence[Path], sync: bool
    ) -> None:
        """Write the last of ``held``, and remove the run's other snapshots that are not in it."""
        path = held[-1]
        try:
            retry_io(lambda: write(content, path, sync=sync))
            self._in_memory.pop(path, None)
            self._error = None
        except OSError as problem:
            buffer, self._error, held = io.BytesIO(), str(problem), on_failure
            torch.save(content, buffer)
            self._in_memory[path] = buffer.getvalue()
        finally:
            self._writing = None
        self._in_memory = {p: data for p, data in self._in_memory.items() if p in held}
        run_id = path.name.partition("-")[0]
        with contextlib.suppress(OSError):
            for other in set(path.parent.glob(f"{run_id}-*.pt")).difference(held):
                other.unlink()


def _may_exist(path: Path) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return not isinstance(error, (FileNotFoundError, NotADirectoryError))
    return True
