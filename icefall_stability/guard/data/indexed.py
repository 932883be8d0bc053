"""Exact resume for lhotse's samplers over indexed manifests, whose workers fetch ahead.

Such a sampler saves its place in the manifest and its whole buffer, so setting its count of
batches back is not enough, and saving all that at each batch would slow training. Its state is
therefore kept now and then, and a checkpoint gets the last one with the count of batches since.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

_BATCHES_A_STATE = 100
"""A resume draws up to so many batches again, without loading them."""
_NOTE = -1
"""The count is stored among the diagnostics, as this epoch's: lhotse refuses any new key."""


def is_indexed(sampler: Any) -> bool:
    sources = getattr(sampler, "cuts", None)
    return isinstance(sources, (list, tuple)) and all(
        getattr(cuts, "has_constant_time_access", False) for cuts in sources
    )


class IndexedSampler:
    """During a pass it answers for the sampler's ``state_dict()``."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._ahead: deque[tuple[dict[str, Any], int]] = deque()
        self._consumed: tuple[dict[str, Any], int] = ({}, 0)
        self._this_pass: Any = None

    def __iter__(self) -> Iterator[Any]:
        self._ahead.clear()
        batches = iter(self._sampler)
        for _ in range(self._consumed_since_restored_state()):
            next(batches, None)
        state, since = {}, _BATCHES_A_STATE
        while (cuts := next(batches, None)) is not None:
            since += 1
            if since >= _BATCHES_A_STATE:
                state, since = type(self._sampler).state_dict(self._sampler), 0
            self._ahead.append((state, since))
            yield cuts

    def track(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            self._consumed = self._ahead.popleft()
            self._this_pass = self._sampler.diagnostics.current_epoch_stats
            self._sampler.state_dict = self._state_dict
            yield batch
        vars(self._sampler).pop("state_dict", None)

    def _state_dict(self) -> dict[str, Any]:
        """It outlives a loop that was left early, until the sampler is put to other use."""
        sampler = self._sampler
        if sampler.diagnostics.current_epoch_stats is not self._this_pass:
            return type(sampler).state_dict(sampler)
        state, since = copy.deepcopy(self._consumed)
        stats = state["diagnostics"]["stats_per_epoch"]
        stats[_NOTE] = {**stats[state["epoch"]], "discarded_batches": since}
        return state

    def _consumed_since_restored_state(self) -> int:
        """0 if the sampler is no longer where that state left it."""
        diagnostics = self._sampler.diagnostics
        note, now = diagnostics.stats_per_epoch.pop(_NOTE, None), diagnostics.current_epoch_stats
        there = note is not None and (note.epoch, note.kept_cuts) == (now.epoch, now.kept_cuts)
        return note.discarded_batches if there else 0
