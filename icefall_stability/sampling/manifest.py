"""Reads a JSONL manifest as lhotse does, but takes BOMs and blank lines, and names a fault."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from typing import Any

from lhotse.serialization import decode_json_line, deserialize_item, open_best

from ..err import InputError


class ManifestReader:
    """Stands in for lhotse's ``LazyManifestIterator`` in the sampler's copy of a chain."""

    def __init__(self, original: Any) -> None:
        self.path, self._original = original.path, original

    def __len__(self) -> int:
        return len(self._original)

    def __iter__(self) -> Iterator[Any]:
        number = 0
        try:
            with open_best(self.path, "rb") as lines:
                each = (part for line in lines for part in line.splitlines())  # a lone CR ends one
                for number, line in enumerate(each, start=1):
                    yield from self._cuts_on(line, number)
        except (EOFError, zlib.error) as error:
            raise InputError(
                f"{self.path} is truncated or damaged after line {number} ({error})."
                " Copy or write the manifest again."
            ) from error
        except OSError as error:
            raise InputError(f"Cannot read the manifest {self.path}: {error}") from error

    def _cuts_on(self, line: bytes, number: int) -> list[Any]:
        try:
            text = line.decode("utf-8-sig").strip()
            fields = decode_json_line(text) if text else None
        except ValueError as error:
            raise InputError(
                f"{self.path}, line {number} is not valid JSON ({error}). The manifest is"
                " truncated or damaged, or is UTF-16. Write it again, as UTF-8, one cut a line."
            ) from error
        try:
            name = fields.get("id") if isinstance(fields, dict) else None
            return [deserialize_item(fields)] if text else []
        except (AssertionError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{self.path}, line {number} (id {name!r}) is not a cut that lhotse can read"
                f" ({type(error).__name__}: {error}). Mend or remove that line."
            ) from error
