"""How many of the batches that a sampler has handed out have reached the training loop."""

from __future__ import annotations

import sys
from array import array
from bisect import bisect_left
from typing import Any

from torch.utils.data import dataloader


class Deliveries:
    """Notes which of a DataLoader's items each batch goes into, and reads how many it delivered.

    So a subclass or a wrapper between the two may drop, merge or interleave batches. If torch
    renames what is read here, prefetched batches count as consumed, as they do in lhotse.
    """

    def __init__(self) -> None:
        self.handed = 0
        self._items = array("q")
        """The item of each batch that the loader's present pass has drawn."""
        self._loader: dict[str, Any] = {}
        self._tracked, self._tracks_own_loader = 0, False

    def note_handed(self) -> None:
        self.handed += 1
        self._loader = _drawing_loader()
        item = self._loader.get("_send_idx", self._loader.get("_num_yielded"))
        if item is not None:
            if self._items and item < self._items[-1]:
                del self._items[:]
            self._items.append(item)

    def note_tracked(self, sampler: Any) -> None:
        """``track`` has yielded an item: a batch, unless the loader draws from ``sampler``."""
        self._tracked += 1
        self._tracks_own_loader = self._loader.get("_index_sampler") is sampler

    @property
    def consumed(self) -> int:
        if self._tracked and not self._tracks_own_loader:
            return min(self._tracked, self.handed)
        delivered = self._tracked or self._loader.get("_rcvd_idx")  # only workers lag behind
        if delivered is None:
            return self.handed
        return self.handed - len(self._items) + bisect_left(self._items, delivered)


def _drawing_loader() -> dict[str, Any]:
    """The attributes of the DataLoader's iterator that is asking for a batch, however indirectly.

    torch gives a sampler no handle on it, so it is looked for among all callers. Its attributes
    outlive it, while a reference to the iterator itself would keep its workers running.
    """
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "_next_index" and frame.f_globals is vars(dataloader):
            return vars(frame.f_locals["self"])
        frame = frame.f_back
    return {}
