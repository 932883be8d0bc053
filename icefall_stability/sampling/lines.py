"""Filters a manifest's cuts, and keeps the line of each that the filters leave unedited."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .index import Entry, summarize
from .manifest import Block

Filters = Sequence[Callable[[Any], bool]]

_SCALARS = frozenset({str, int, float, bool, type(None)})
_CONTAINERS = frozenset({list, dict})


def filtered(block: Block, filters: Filters) -> Iterator[tuple[int, Entry]]:
    """The entry of each cut that passes, after its place in the block."""
    for place, cut in block.cuts():
        parts = _editable_parts(cut) if filters else []
        copies = [part.copy() for part in parts]
        if _passes(cut, filters):
            yield place, (summarize(cut), block.lines[place] if _equal(parts, copies) else (cut,))


def _passes(cut: Any, filters: Filters) -> bool:
    try:
        for keep in filters:
            if not keep(cut):
                return False
    except TypeError:
        summarize(cut)  # names the cut, if the filter stumbled over its duration or start
        raise
    return True


def _editable_parts(cut: Any) -> list[Any]:
    """Every list and dict in a cut, with the attributes of the cut and of its manifests."""
    parts = [vars(cut)]
    for part in parts:
        for value in part.values() if type(part) is dict else part:
            if type(value) in _SCALARS:
                continue
            if type(value) in _CONTAINERS:
                parts.append(value)
            elif hasattr(value, "__dataclass_fields__"):
                parts.append(value.__dict__)
    return parts


def _equal(parts: list[Any], copies: list[Any]) -> bool:
    try:
        return parts == copies
    except (RuntimeError, ValueError):  # a filter has put in a tensor or an array
        return False
