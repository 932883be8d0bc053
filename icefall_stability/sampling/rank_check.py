"""Compares notes with the other ranks through the process group's store.

A collective would hang when only some ranks use a sampler, as in validation on rank 0, and
would have to be ordered with the training loop's own. The store has neither problem.
"""

from __future__ import annotations

import inspect
import os
import time
import traceback
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist

from ..err import InputError

_PATIENCE = 10.0  # seconds
_CONFLICT = 1 << 24  # added to the count of ranks that have arrived, so one number tells both
_built_at: Counter[str] = Counter()


class RankCheck:
    """The samplers that the same line of code built on the other ranks."""

    def __init__(self, world_size: int, rank: int, sampler_class: type) -> None:
        self.world_size, self._rank = world_size, rank
        self._seen: set[str] = set()
        self._worth_waiting = True
        self._keys_given = 0
        site = _line_that_builds(sampler_class)
        _built_at[site] += world_size > 1
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"icefall_stability/sampler/{restart}/{site}/{_built_at[site]}"

    def new_key(self) -> str:
        """A key for the store that is unused so far, and is the other ranks' next one too."""
        self._keys_given += 1
        return f"{self._prefix}/key{self._keys_given}"

    def first(self, topic: str, value: str) -> str | None:
        """The value of the first rank to offer one; None without a process group."""
        store = self.store()
        return store and store.compare_set(f"{self._prefix}/{topic}", "", value).decode()

    def confirm(self, topic: str, view: str, wait: bool) -> None:
        """Raise if another rank has another ``view``.

        A rank that differs from the first always raises. With ``wait``, those that came before it
        stay a while to raise too, instead of going on into a collective that it will never join.
        """
        store = self.store()
        if store is None or topic in self._seen:
            return
        key, mine = f"{self._prefix}/{topic}", f"rank {self._rank} has {view}"
        first = str(self.first(topic, mine))
        if not first.endswith(f" has {view}"):
            store.set(f"{key}/conflict", f"{first}, but {mine}")
            store.add(f"{key}/ranks", _CONFLICT)
            raise _disagreement(f"{first}, but {mine}")
        arrived, deadline = store.add(f"{key}/ranks", 1), time.monotonic() + _PATIENCE
        while wait and self._worth_waiting and arrived < self.world_size:
            time.sleep(0.01)
            arrived, self._worth_waiting = store.add(f"{key}/ranks", 0), time.monotonic() < deadline
        if arrived >= _CONFLICT:
            raise _disagreement(store.get(f"{key}/conflict").decode())
        self._seen.add(topic)

    def store(self) -> Any:
        """The process group's store; None unless the sampler's ranks are the group's."""
        if self.world_size == 1 or not (dist.is_available() and dist.is_initialized()):
            return None
        if (dist.get_world_size(), dist.get_rank()) != (self.world_size, self._rank):
            return None
        if torch.utils.data.get_worker_info() is not None:
            return None
        return dist.distributed_c10d._get_default_store()


def _line_that_builds(sampler_class: type) -> str:
    """The first caller outside the constructors, those of subclasses and decorators included."""
    constructors = {_line_that_builds.__code__, RankCheck.__init__.__code__}
    for base in sampler_class.__mro__:
        function = vars(base).get("__init__")
        while inspect.isfunction(function):
            constructors.add(function.__code__)
            function = getattr(function, "__wrapped__", None)
    stack = traceback.walk_stack(inspect.currentframe())
    frame, line = next(call for call in stack if call[0].f_code not in constructors)
    return f"{os.path.basename(frame.f_code.co_filename)}:{line}"


def _disagreement(views: str) -> InputError:
    return InputError(
        "The ranks see different cuts or sampler settings, so they would overlap, or take different"
        f" numbers of steps and hang: {views}. Give every rank the same manifests, filters,"
        " settings and seed. If each rank is meant to read its own share of the data, pass"
        " world_size=1, rank=0."
    )
