"""Rank 0's files under ``stability/``: the snapshots and the ledger of rollbacks."""

from __future__ import annotations

import contextlib
import errno
import io
import json
import logging
import os
import threading
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, Callable, TypeVar

import torch
from torch import Tensor
from torch.nn.modules.utils import consume_prefix_in_state_dict_if_present

from ...checkpoint.folder import newest_first
from ...checkpoint.io import read, read_weights, write
from ...checkpoint.metadata import read_metadata
from ...checkpoint.staging import Staging
from ...err import InputError, check_version
from ...files import atomic_write
from .. import state as stored
from ..policy.state import RollbackHistory, Snapshot, State
from ..policy.thresholds import LIMITS

T = TypeVar("T")

_BACKGROUND_BYTES = 32 * 2**20
"""A smaller snapshot takes so few milliseconds that its step waits for the file."""
_WRITER = "icefall_stability snapshot"
_PASSING = (errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ENOTCONN, errno.EAGAIN)
"""What a network file system says while it is away."""
_LOOK_EVERY = 100
"""Steps between looks at whether the newest snapshot is still there."""
_FIRST_LOOKS = 10
"""Steps after a start that all look: that is when a launcher or a script clears the folder."""
_COMPILED_DDP = "_orig_mod.module."
"""Before each name, where a script has saved its model with ``torch.compile`` around DDP."""


class Snapshots:
    """A snapshot is an icefall checkpoint without a sampler. Other runs' are left alone.

    A thread writes it. The file gets its name, and older ones go, only once it is whole. Whatever
    reads a snapshot waits for that thread, and so does Python's exit.
    """

    def __init__(self, exp_dir: Path) -> None:
        self.exp_dir = exp_dir
        self.folder = exp_dir / "stability"
        self._in_memory: dict[Path, bytes] = {}
        self._staging = Staging()
        self._writing: Path | None = None
        self._error: str | None = None
        """Why the last file could not be written."""
        self._failed_unseen = False
        self._newest: Snapshot | None = None
        self._asked = 0

    def path(self, snapshot: Snapshot, state: State) -> Path:
        if snapshot.file:
            return self.exp_dir / snapshot.file
        return self.folder / "snapshots" / f"{state.history.run[:8]}-{snapshot.updates}.pt"

    def newest_is_gone(self, state: State) -> bool:
        """Whether to take another. Asked at every step, this looks at the disk only rarely."""
        if not state.snapshots or self._failed_unseen:
            return True
        self._asked += 1
        known, self._newest = self._newest == state.snapshots[-1], state.snapshots[-1]
        if known and self._asked > _FIRST_LOOKS and self._asked % _LOOK_EVERY:
            return False
        path = self.path(self._newest, state)
        return not (path == self._writing or path in self._in_memory or os.path.isfile(path))

    def save(
        self,
        content: dict[str, Any],
        state: State,
        pinned: Collection[Snapshot],
        before: Sequence[Snapshot],
    ) -> tuple[tuple[Snapshot, ...], str | None]:
        """Write the state's newest snapshot, and remove those that it no longer lists.

        On a full disk the files stay as they are, and the pinned snapshots are held in memory.
        The step then waits for each further try, until one succeeds.

        Returns:
          The snapshots that there are now, and why the file could not be written, if that is
          known already.
        """
        self.wait()
        self._failed_unseen = False
        new = self._newest = state.snapshots[-1]
        older = (s for s in before if s.updates < new.updates)
        kept = (s for s in older if s in pinned or self.path(s, state) not in self._in_memory)
        on_failure = (*kept, new)
        with contextlib.suppress(OSError):
            times = {p.name: p.lstat().st_mtime_ns for p in self.exp_dir.glob("*.pt")}
            content["files_then"] = times
        self._writing = self.path(new, state)
        try:
            staged = None if self._error else self._staging.copy(content)
        except (MemoryError, OSError):  # the host has no room for a copy
            staged = None
        if staged is not None and self._staging.bytes >= _BACKGROUND_BYTES:
            job = (staged, state, on_failure)
            threading.Thread(target=self._write_behind, args=job, name=_WRITER).start()
            return state.snapshots, None
        self._staging.release()
        self._write(staged or content, state, on_failure)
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

    def spare_best(self, state: State, target: Snapshot) -> None:
        """A rollback to before the best snapshot leaves it under a name that is never removed."""
        for best in (s for s in state.snapshots if target.updates < s.updates == state.best):
            path = self.path(best, state)
            if not best.file:
                with contextlib.suppress(OSError):
                    path.replace(path.with_name(f"best-{path.name}"))

    def load(self, snapshot: Snapshot, state: State) -> dict[str, Any] | None:
        """All of a snapshot, or None if it is gone or damaged."""
        self.release()
        path = self.path(snapshot, state)
        if path in self._in_memory:
            data = io.BytesIO(self._in_memory[path])
            return torch.load(data, map_location="cpu", weights_only=False)
        try:
            content = patiently(lambda: read(path))
        except InputError as error:
            logging.warning(f"Passing over a snapshot. {error}")
            return None
        consume_prefix_in_state_dict_if_present(content["model"], _COMPILED_DDP)
        return content

    def weights(self, snapshot: Snapshot, state: State) -> dict[str, Any]:
        """Its ``model`` alone."""
        self.wait()
        path = self.path(snapshot, state)
        in_memory = self.load(snapshot, state) if path in self._in_memory else None
        weights = in_memory["model"] if in_memory else patiently(lambda: read_weights(path))
        consume_prefix_in_state_dict_if_present(weights, _COMPILED_DDP)
        return weights

    def stand_ins(self, state: State) -> list[Snapshot]:
        """This run's latest checkpoints, which serve where snapshots are lost."""
        found, files = {}, []
        with contextlib.suppress(OSError):
            files = patiently(lambda: newest_first(self.exp_dir))
        for _, path in files:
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

    def _write_behind(
        self, content: dict[str, Any], state: State, on_failure: Sequence[Snapshot]
    ) -> None:
        self._write(content, state, on_failure)
        self._failed_unseen = self._error is not None  # the next step tries again, and tells

    def _write(self, content: dict[str, Any], state: State, on_failure: Sequence[Snapshot]) -> None:
        path, held = self.path(state.snapshots[-1], state), state.snapshots
        try:
            write(content, path, sync=False)
            self._in_memory.pop(path, None)
            self._error = None
        except OSError as problem:
            buffer, self._error, held = io.BytesIO(), str(problem), tuple(on_failure)
            torch.save(content, buffer)
            self._in_memory[path] = buffer.getvalue()
        finally:
            self._writing = None
        paths = {self.path(snapshot, state) for snapshot in held}
        self._in_memory = {p: data for p, data in self._in_memory.items() if p in paths}
        with contextlib.suppress(OSError):
            for other in set(path.parent.glob(f"{state.history.run[:8]}-*.pt")) - paths:
                other.unlink()


def patiently(work: Callable[[], T]) -> T:
    """Try again, with growing waits, while the storage is away. A missing file fails at once."""
    waited = 0.0
    while True:
        try:
            return work()
        except (OSError, InputError) as error:
            cause = error if isinstance(error, OSError) else error.__cause__
            if getattr(cause, "errno", None) not in _PASSING or waited >= LIMITS.file_wait:
                raise
        time.sleep(waited + LIMITS.first_wait)
        waited += waited + LIMITS.first_wait
