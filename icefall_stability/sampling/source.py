"""Passes over the user's cuts, which leave the global random generators as they were."""

from __future__ import annotations

import random
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, zip_longest
from typing import Any

import numpy as np
import torch
from lhotse import CutSet

from ..err import InputError
from .chain import copy_for_pass, survey
from .index import Row, duration_of
from .plan import Limits

_REPEAT = re.compile(r"_repeat\d+")
_WINDOW_STEPS = 4  # with fewer steps in a window, dividing it evenly leaves batches too empty


class PrivateRandom:
    """Stands in for the global generators while the user's maps and filters run.

    So they draw alike on every rank and after a resume, and anew in each epoch.

    >>> before, private = random.getstate(), PrivateRandom(7)
    >>> with private.in_force():
    ...     _ = random.random()
    >>> random.getstate() == before, private.was_used
    (True, True)
    """

    def __init__(self, seed: int) -> None:
        self._states = self._first = (
            random.Random(seed).getstate(),
            np.random.RandomState(seed).get_state(),
            torch.Generator().manual_seed(seed).get_state(),
        )

    @property
    def was_used(self) -> bool:
        (python, numpy, tensor), first = self._states, self._first
        same_numpy = all(map(np.array_equal, numpy, first[1]))
        return not (python == first[0] and same_numpy and torch.equal(tensor, first[2]))

    @contextmanager
    def in_force(self) -> Iterator[None]:
        outer = self._swap(self._states)
        try:
            yield
        finally:
            self._states = self._swap(outer)

    @staticmethod
    def _swap(states: Any) -> Any:
        before = random.getstate(), np.random.get_state(), torch.get_rng_state()
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
        return before


class Source:
    """One CutSet, or several that are read side by side. A row has one cut of each."""

    def __init__(self, cuts: Sequence[Any], consistent_ids: bool, shared: bool) -> None:
        for part in cuts or [None]:
            if part is None:
                raise InputError(
                    "The sampler got no cuts. lhotse's load_manifest_lazy returns None for an"
                    " empty manifest: check the file."
                )
            if isinstance(part, (str, bytes)) or not hasattr(part, "__iter__"):
                raise InputError(
                    f"Expected a CutSet, got {part!r}. Open a manifest with"
                    " CutSet.from_jsonl_lazy(path), and pass the settings by keyword."
                )
        self.cuts = tuple(part if isinstance(part, CutSet) else CutSet(part) for part in cuts)
        self.is_eager = not any(part.is_lazy for part in self.cuts)
        traits = [survey(part) for part in self.cuts]
        self.varies = any(part.varies for part in traits)
        self.endless = all(part.endless for part in traits)
        self.unknown = any(part.unknown for part in traits)
        self.manifest_bytes = sum(part.manifest_bytes for part in traits)
        self._side_by_side_ends = not any(part.endless for part in traits)
        self._consistent_ids = consistent_ids
        self._shared = shared

    def rows(self, epoch: int, seed: int) -> Iterator[Row]:
        """One pass. Advance it only while a :class:`PrivateRandom` is in force."""
        parts = [copy_for_pass(c, epoch, random.Random(seed), self._shared) for c in self.cuts]
        if len(parts) == 1:
            yield from zip(parts[0])
            return
        for row in (zip_longest if self._side_by_side_ends else zip)(*parts):
            if any(cut is None for cut in row):
                raise InputError("The CutSets differ in length, so their cuts cannot be paired.")
            if self._consistent_ids and len({cut.id for cut in row}) > 1:
                raise InputError(
                    f"The CutSets are not in the same order: {[cut.id for cut in row]} are"
                    " paired. Sort them alike, or pass consistent_ids=False."
                )
            yield row


class Windows:
    """Divides one pass into windows, holding about ``buffer_size`` rows at most.

    A third of the buffer looks ahead, so that the last window is never a small remainder.
    """

    def __init__(
        self,
        rows: Iterator[Row],
        private: PrivateRandom,
        buffer_size: int,
        limits: Limits,
        world_size: int,
    ) -> None:
        self._rows, self._private, self._limits = rows, private, limits
        self._least_batches = _WINDOW_STEPS * world_size
        self._size = max(1, buffer_size * 2 // 3)
        self._ahead: deque[Row] = deque()

    def skip(self, count: int) -> int:
        """Pass over ``count`` rows. Returns how many there were."""
        with self._private.in_force():
            return sum(1 for _ in islice(self._rows, count))

    def take(self, count: int | None = None) -> tuple[list[Row], bool]:
        """The next window, or exactly ``count`` rows; and whether the pass ends with it."""
        with self._private.in_force():
            window = self._window() if count is None else list(islice(self._onward(), count))
            margin = len(window) // 2 + 1 if count is None else 1
            self._ahead.extend(islice(self._rows, max(0, margin - len(self._ahead))))
        if len(self._ahead) >= margin:
            return window, False
        window.extend(self._ahead)
        self._ahead.clear()
        return window, True

    def _onward(self) -> Iterator[Row]:
        while self._ahead:
            yield self._ahead.popleft()
        for row in self._rows:  # "yield from" would close the pass along with this generator
            yield row

    def _window(self) -> list[Row]:
        window, distinct, batches = [], set(), 0.0
        seconds, cuts = self._limits.max_duration or np.inf, self._limits.max_cuts or np.inf
        for row in self._onward():
            window.append(row)
            batches += max(min(duration_of(row[0]) / seconds, 1.0), 1 / cuts, 1e-4)
            # Copies of a cut have one duration and would fill whole batches, so a window of a
            # small repeated corpus ends early.
            distinct.add(_REPEAT.sub("", row[0].id))
            enough = len(window) >= min(self._size, 2 * len(distinct))
            if enough and batches >= self._least_batches:
                break
        return window
