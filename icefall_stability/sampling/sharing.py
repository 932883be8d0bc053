"""Divides the parsing of manifests among the ranks, through the process group's store.

Every rank reads all lines, a round of blocks at a time. It parses the blocks that no other rank
has claimed, and posts the summaries of their cuts. So it waits for no rank that is late or absent,
only for a block that is being parsed. Where a block's summaries cannot be had, it parses that
block and all later ones itself. The entries are always those of a rank alone.
"""

from __future__ import annotations

import hashlib
import struct
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any

from .filter_state import state_of
from .index import SUMMARY, Entry
from .lines import Filters, filtered
from .manifest import Block, read_blocks
from .rank_check import RankCheck
from .source import PrivateRandom

_BLOCK_BYTES = 1 << 19
_ROUND = 16  # blocks
_PATIENCE = 10.0  # seconds
_POSTED = struct.Struct(f"<I{SUMMARY.itemsize}s")  # a cut's place in its block, and its summary
_SHARED, _NOT_SHARED = b"+", b"-"  # a post's first byte


def read_entries(paths: list[Any], filters: Filters, ranks: RankCheck) -> Iterator[Entry]:
    """The entries of the manifests' cuts that pass the filters, in order."""
    blocks = (block for path in paths for block in read_blocks(path, _BLOCK_BYTES))
    store = ranks.store()
    state = None if store is None else state_of(filters)
    if state is not None:
        yield from _Sharing(store, ranks, filters, state).entries(blocks)
    for block in blocks:
        yield from (entry for _, entry in filtered(block, filters))


class _Sharing:
    def __init__(self, store: Any, ranks: RankCheck, filters: Filters, state: bytes) -> None:
        self._store, self._ranks = store, ranks
        self._filters, self._state = filters, state

    def entries(self, blocks: Iterator[Block]) -> Iterator[Entry]:
        """Takes from ``blocks`` for as long as their parsing can be shared."""
        # Keys are named after all that decides a post, so ranks that differ share nothing.
        prefix, digest = self._ranks.new_key(), hashlib.sha256(self._state)

        # Each rank parses the first cuts itself. A filter that keeps state shows it here, before
        # it has seen any cut out of order.
        first: list[Entry] = []
        for block in blocks:
            if first := [entry for _, entry in filtered(block, self._filters)]:
                break
        yield from first
        digest.update(b"".join(summary for summary, _ in first))
        is_shared = state_of(self._filters) == self._state

        while is_shared and (round_ := list(islice(blocks, _ROUND))):
            for block in round_:
                digest.update(b"\n".join(block.lines) + b"\0")
            key = f"{prefix}/{digest.hexdigest()}"
            self._parse_unclaimed(key, round_)
            for number, block in enumerate(round_):
                post = self._await(f"{key}/{number}") if is_shared else _NOT_SHARED
                is_shared = post.startswith(_SHARED)
                if is_shared:
                    for place, summary in _POSTED.iter_unpack(post[1:]):
                        yield summary, block.lines[place]
                else:
                    yield from (entry for _, entry in filtered(block, self._filters))
            if self._store.add(f"{key}/readers", 1) == self._ranks.world_size:
                for number in range(len(round_)):
                    self._store.delete_key(f"{key}/{number}")

    def _parse_unclaimed(self, key: str, round_: list[Block]) -> None:
        while (number := self._store.add(f"{key}/claimed", 1) - 1) < len(round_):
            post = self._post(round_[number])
            self._store.set(f"{key}/{number}", post)
            if post == _NOT_SHARED:
                return

    def _post(self, block: Block) -> bytes:
        """The block's summaries, unless the filters edit a cut, draw at random or keep state."""
        private, post = PrivateRandom(0), [_SHARED]
        try:
            with private.in_force():
                for place, (summary, kept) in filtered(block, self._filters):
                    if not isinstance(kept, bytes):
                        return _NOT_SHARED
                    post.append(_POSTED.pack(place, summary))
        except Exception:  # every rank raises it, when it parses the block itself
            return _NOT_SHARED
        if private.was_used or state_of(self._filters) != self._state:
            return _NOT_SHARED
        return b"".join(post)

    def _await(self, key: str) -> bytes:
        deadline = time.monotonic() + _PATIENCE
        while not (post := self._store.compare_set(key, "", "")):  # get() would block
            if time.monotonic() > deadline:
                return _NOT_SHARED
            time.sleep(0.01)
        return post
