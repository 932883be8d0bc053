"""Read text as people save it: compressed or not, in any Unicode form, perhaps cut short."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, Callable

from ..err import InputError

_BLOCK_BYTES = 1 << 20
_DECOMPRESSORS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}


class TextFile:
    """A file, or ``-`` for standard input, read in blocks of whole lines.

    Args:
      path: What to read. Its content decides the compression and the encoding, not its name.
      longest_line: A longer line is broken up, which bounds the memory used.
      errors: What becomes of bytes that are not text, as in ``bytes.decode``.
    """

    def __init__(self, path: str, longest_line: int = 1 << 30, errors: str = "replace") -> None:
        self.path = path
        self.longest_line = longest_line
        self.errors = errors
        self.encoding = "utf-8"
        self.damage: str | None = None
        """Why a compressed file ended early, if it did. What came before is still read."""

    def blocks(self) -> Iterator[str]:
        """Yield text that ends with a line feed. CRLF and a lone CR become LF."""
        decoder, rest = None, ""
        for data in self._bytes():
            if decoder is None:
                self.encoding = _sniff_encoding(data)
                errors = self.errors if self.encoding.startswith("utf-8") else "replace"
                decoder = codecs.getincrementaldecoder(self.encoding)(errors)
            text = rest + decoder.decode(data)
            held = "\r" if text.endswith("\r") else ""  # its LF may open the next block
            if "\r" in text:
                text = text[: len(text) - len(held)].replace("\r\n", "\n").replace("\r", "\n")
            end = text.rfind("\n") + 1
            if not end and len(text) > self.longest_line:
                text, end = text + "\n", len(text) + 1
            rest = text[end:] + held
            if end:
                yield text[:end]
        if rest:
            yield rest.rstrip("\r") + "\n"

    def _bytes(self) -> Iterator[bytes]:
        with ExitStack() as stack:
            try:
                source = sys.stdin.buffer if self.path == "-" else self.path
                raw: Any = (
                    stack.enter_context(open(source, "rb")) if source is self.path else source
                )
                magic = raw.peek(8) if isinstance(raw, io.BufferedReader) else b""
            except OSError as error:
                raise InputError(f"cannot read {self.path}: {error.strerror}.") from None
            for prefix, decompressor in _DECOMPRESSORS.items():
                if magic.startswith(prefix):
                    raw = stack.enter_context(decompressor(raw))
            block = bytearray()
            try:
                # read1, because read would lose all it had gathered when it met the damage.
                while piece := raw.read1(_BLOCK_BYTES):
                    block += piece
                    if len(block) >= _BLOCK_BYTES:
                        yield bytes(block)
                        block.clear()
            except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
                self.damage = str(error)
            if block:
                yield bytes(block)


def _sniff_encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8-sig"
    even, odd = head[0:200:2].count(0), head[1:200:2].count(0)
    if abs(even - odd) > len(head[:200]) / 4:  # ASCII in UTF-16: every other byte is zero
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"
