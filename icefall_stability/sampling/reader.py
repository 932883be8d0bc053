"""Decides how a source is read: indexed once, indexed in each epoch, or in windows."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from ..err import InputError
from .chain import filtered_manifests
from .index import Entry, Index, as_entries
from .rank_check import RankCheck
from .sharing import read_entries
from .source import PrivateRandom, Source
from .spool import CannotSpool, Spool

logger = logging.getLogger(__name__)

NO_CUTS = (
    "The sampler's source has no cuts: the manifest is empty, a filter rejects every cut, or the"
    " source is an iterator that is already used up."
)


class Reader:
    """Owns the index of a whole pass, and knows when it has gone stale."""

    def __init__(
        self,
        source: Source,
        ranks: RankCheck,
        streaming: bool | None,
        spool_dir: str | os.PathLike[str] | None,
        spool_bytes: float,
    ) -> None:
        if streaming is False and source.endless:
            raise InputError(
                "streaming=False needs a source that ends, and this one repeats for ever."
                " Leave streaming out, or give repeat() a number of times."
            )
        self.source, self._ranks = source, ranks
        self.varies = source.varies
        self.streaming = source.endless or source.unknown if streaming is None else streaming
        self._may_stream = streaming is None
        self.resumed_in_windows: int | None = None
        """The epoch of a loaded state that was saved in windows. It is finished in windows."""
        self._spool_dir, self._spool_bytes = spool_dir, spool_bytes
        self._index: Index | None = None
        self._read_for: tuple[int, int] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_index": None}  # a spawned worker makes a spool of its own

    def index(self, epoch: int, seed: int) -> Index | None:
        """The index for this epoch; None if the source is to be read in windows."""
        if self.streaming or (self._may_stream and epoch == self.resumed_in_windows):
            return None
        if self._index is None or (self.varies and self._read_for != (epoch, seed)):
            self._index = None  # frees the old spool first
            try:
                self._index, self._read_for = self._read(epoch, seed), (epoch, seed)
            except CannotSpool as reason:
                if not self._may_stream:
                    raise InputError(
                        f"The source cannot be indexed whole: {reason}. Pass streaming=True."
                    ) from reason
                logger.warning(f"Sampler: the source is planned in windows, because {reason}.")
                self.streaming = True
        return self._index

    def _read(self, epoch: int, seed: int) -> Index:
        source, private = self.source, PrivateRandom(seed)
        if self._may_stream and source.manifest_bytes > self._spool_bytes:
            raise CannotSpool(f"its manifests are larger than spool_bytes={self._spool_bytes:,.0f}")
        spool = None if source.is_eager else Spool(self._spool_dir, self._spool_bytes)
        with private.in_force():
            entries = self._entries(epoch, seed)
            index = Index(entries, spool, source.is_eager or not self._may_stream)
        if not len(index):
            raise InputError(NO_CUTS)
        self.varies |= private.was_used  # a filter that draws random numbers
        return index

    def _entries(self, epoch: int, seed: int) -> Iterator[Entry]:
        cuts = self.source.cuts
        manifests = filtered_manifests(cuts[0]) if len(cuts) == 1 else None
        if manifests is None:
            yield from as_entries(self.source.rows(epoch, seed))
            return
        for filters, alike in groupby(manifests, key=lambda manifest: manifest[1]):
            yield from read_entries([path for path, _ in alike], filters, self._ranks)
