"""The limit on nesting in users' files."""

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
        if not may_be_too_deep(text) or not too_deep(value):
            return value
    except RecursionError:
        pass
    except MemoryError:
        raise InputError(f"{place} does not fit in memory. Split it into shorter lines.") from None
    except json.JSONDecodeError:
        raise
    except ValueError:  # Python's own limit on integers
        raise InputError(f"{place} holds a number of thousands of digits. Correct it.") from None
    raise InputError(
        f"{place} is nested more than {DEEPEST} levels deep, the limit for JSON. Check that this"
        " is the right file."
    )


def may_be_too_deep(text: str) -> bool:
    return text.count("{") + text.count("[") > DEEPEST


def too_deep(value: Any) -> bool:
    """A container that is held in several places, as in a pickle, counts where it comes first."""
    seen: set[int] = set()
    level = [value]
    for _ in range(DEEPEST + 1):
        containers = (x for x in level if isinstance(x, (dict, list, tuple)))
        fresh = {id(x): x for x in containers if id(x) not in seen}
        if not fresh:
            return False
        seen.update(fresh)
        level = [y for x in fresh.values() for y in (x.values() if isinstance(x, dict) else x)]
    return True
