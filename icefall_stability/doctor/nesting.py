"""Parse JSON from users' files, within a limit on its nesting."""

from __future__ import annotations

import json
from typing import Any

from ..err import InputError

DEEPEST = 100
"""Levels of objects and lists. A mix of reverberated cuts has about 15."""


def parse_json(text: str, place: str) -> Any:
    """Raises InputError past the limit, and JSONDecodeError for what is not JSON.

    >>> parse_json("[" * 101 + "]" * 101, "cuts.jsonl:7")
    Traceback (most recent call last):
    icefall_stability.err.InputError: cuts.jsonl:7 is nested more than 100 levels deep...
    """
    try:
        value = json.loads(text)
        if not may_be_too_deep(text) or _depth(value) <= DEEPEST:
            return value
    except RecursionError:
        pass
    except MemoryError:
        raise InputError(f"{place} does not fit in memory. Split it into shorter lines.") from None
    raise InputError(
        f"{place} is nested more than {DEEPEST} levels deep, the limit for JSON. Check that this"
        " is the right file."
    )


def may_be_too_deep(text: str) -> bool:
    return text.count("{") + text.count("[") > DEEPEST


def _depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, (dict, list))]:
        depth += 1
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return depth
