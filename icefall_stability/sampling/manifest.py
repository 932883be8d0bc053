"""Reads a JSONL manifest as lhotse does, but takes BOMs and blank lines, and names a fault."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from lhotse.serialization import decode_json_line, open_best

from ..err import InputError
from .deserialize import deserialize


class Block(NamedTuple):
    """Consecutive lines of one manifest."""

    path: Any
    lines_before: int
    lines: list[bytes]

    def cuts(self) -> Iterator[tuple[int, Any]]:
        """Each cut, after its place in ``lines``."""
        for place, line in enumerate(self.lines):
            try:
                cut = parse(line)
            except InputError as error:
                number = self.lines_before + place + 1
                raise InputError(f"{self.path}, line {number} {error}") from error.__cause__
            if cut is not None:
                yield place, cut


def read_blocks(path: Any, size: int) -> Iterator[Block]:
    """The manifest in blocks of about ``size`` bytes."""
    count = 0
    try:
        with open_best(path, "rb") as file:
            while lines := (file.read(size) + file.readline()).splitlines():
                yield Block(path, count, lines)
                count += len(lines)
    except (EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is truncated or damaged after line {count} ({error})."
            " Copy or write the manifest again."
        ) from error
    except OSError as error:
        raise InputError(f"Cannot read the manifest {path}: {error}") from error


def parse(line: bytes) -> Any:
    """The cut on a line; None if the line is blank."""
    try:
        text = line.decode("utf-8-sig").strip()
        if not text:
            return None
        fields = decode_json_line(text)
    except ValueError as error:
        raise InputError(
            f"is not valid JSON ({error}). The manifest is truncated or damaged, or is UTF-16."
            " Write it again, as UTF-8, one cut a line."
        ) from error
    name = fields.get("id") if isinstance(fields, dict) else None
    try:
        return deserialize(fields)
    except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"(id {name!r}) is not a cut that lhotse can read"
            f" ({type(error).__name__}: {error}). Mend or remove that line."
        ) from error


class ManifestReader:
    """Stands in for lhotse's ``LazyManifestIterator`` in the sampler's copy of a chain."""

    def __init__(self, original: Any) -> None:
        self.path, self._original = original.path, original

    def __len__(self) -> int:
        return len(self._original)

    def __iter__(self) -> Iterator[Any]:
        for block in read_blocks(self.path, 8192):  # small, as a mux may hold thousands open
            for _, cut in block.cuts():
                yield cut
