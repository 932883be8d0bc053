"""Small helpers for reports."""

from __future__ import annotations

import re
import sys
import textwrap

WIDTH = 100
_UNPRINTABLE = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def count(number: int, noun: str) -> str:
    """
    >>> count(1, "cut"), count(1200, "cut")
    ('1 cut', '1,200 cuts')
    """
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def wrap(text: str, first: str = "", rest: str = "") -> list[str]:
    """Break prose into lines, keeping flags and paths whole."""
    return textwrap.wrap(
        text,
        WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def show(text: str) -> None:
    """Print text from users' files, without control codes, whatever the terminal's encoding."""
    encoding = sys.stdout.encoding or "utf-8"
    print(_UNPRINTABLE.sub(" ", text).encode(encoding, "backslashreplace").decode(encoding))
