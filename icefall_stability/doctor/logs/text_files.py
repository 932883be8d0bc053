"""Read the text files of an exp dir, within limits on their size."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...err import InputError
from ...files import CutOff, read_lines
from ..nesting import parse_json

_LARGEST_LOG = 10_000_000_000  # bytes
LARGEST_JSON = 10_000_000
_MOST_EXPANSION = 100  # icefall's logs shrink about tenfold when compressed
_FREE_EXPANSION = 64_000_000
_LINE_COST = 90  # characters added for each line, since even an empty one takes time
_LAST_ZERO = re.compile(r"(?<=: )0\.?0*$")


def text_lines(path: str | Path, largest: int = _LARGEST_LOG) -> Iterator[str]:
    """As much of a file as can be read, without the NULs that a kill or a rotation leaves.

    Raises InputError if it has more than ``largest`` bytes, or unpacks to far more than its size.
    """
    size = os.path.getsize(path) if os.path.isfile(path) else largest  # a pipe has no size
    if size > largest:
        raise InputError(
            f"{path} is larger than {largest // 10**6:,} MB, the limit for this kind of file."
            " Check that it is the right file, or keep only its last lines."
        )
    left = _FREE_EXPANSION + _MOST_EXPANSION * size
    with suppress(CutOff):
        for line in read_lines(path, ignore="\0", cut_mark="\0"):
            left -= len(line) + _LINE_COST
            if left < 0:
                raise InputError(
                    f"{path} unpacks to more than {_MOST_EXPANSION} times its size, the limit for"
                    " a compressed file. If it is the right file, unpack it first."
                )
            # "grad_scale: 0.0" is a collapse, unless it is what is left of "0.0625".
            yield _LAST_ZERO.sub("", line[:-1]) if line.endswith("\0") else line


def read_json(path: Path) -> Any:
    """One of the guard's files. Raises InputError past the limits, ValueError if it is damaged."""
    return parse_json("\n".join(text_lines(path, LARGEST_JSON)), str(path))
