"""What a model's tokens can spell. The rest of a transcript becomes ``<unk>``."""

from __future__ import annotations

import unicodedata
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ...err import InputError
from ...files import read_text
from ..alignment import check_token_file, load_bpe
from .problems import ERROR, WARNING, Fault

_WORD_START = "\u2581"
_SHOWN = 6  # characters of each cause


class Vocabulary:
    """The pieces of a SentencePiece model, or the characters or pieces in a ``tokens.txt``.

    >>> letters = Vocabulary(["A", "B", "AB"])
    >>> letters.split("AB BA"), letters.unknown("A b!")
    (['AB', 'B', 'A'], 'b!')
    """

    def __init__(self, tokens: Collection[str], bpe: Any = None, of_bytes: bool = False) -> None:
        self.bpe = bpe
        self._tokens = set(tokens)
        self._longest = max(map(len, tokens))
        self._characters = {token for token in tokens if len(token) == 1} | {" "}
        self._scripts = {_script(letter) for letter in self._characters if letter.isalpha()}
        self._spells_anything = of_bytes or "<0x80>" in self._tokens  # SentencePiece's fallback

    @classmethod
    def from_bpe_model(cls, path: str) -> Vocabulary:
        bpe = load_bpe(path)
        return cls(bpe.id_to_piece(list(range(len(bpe)))), bpe, _is_byte_level(path))

    @classmethod
    def from_tokens(cls, path: str) -> Vocabulary:
        """Read k2's symbol table: a token and its ID on each line."""
        check_token_file(path)
        try:
            rows = [line.split() for line in read_text(path).splitlines()]
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read {path} as a tokens.txt in UTF-8: {error}.") from None
        for number, row in enumerate(rows, 1):
            # A space that is itself a token, as in the TTS recipes, leaves only its ID.
            if row and (len(row) > 2 or not row[-1].isdecimal()):
                raise InputError(f"{path}:{number} is not a token and its ID, as in `<blk> 0`.")
        tokens = [row[0] for row in rows if len(row) == 2]
        if not tokens:
            raise InputError(f"{path} holds no tokens; icefall's is data/lang_char/tokens.txt.")
        return cls(tokens, of_bytes=_is_byte_level(path))

    def split(self, text: str) -> list[str]:
        """The longest token at each place: exact for characters, an estimate for BPE pieces."""
        mark = _WORD_START if _WORD_START in self._tokens else ""
        pieces = []
        for word in text.split():
            word, start = mark + word, 0
            while start < len(word):
                end = min(len(word), start + self._longest)
                while end > start + 1 and word[start:end] not in self._tokens:
                    end -= 1
                pieces.append(word[start:end])
                start = end
        return pieces

    def unknown(self, text: str) -> str:
        """The characters of a text that become ``<unk>``."""
        if self._spells_anything or self._characters.issuperset(text):
            return ""
        pieces = self.split(text) if self.bpe is None else self.bpe.encode(text, out_type=str)
        return "".join(piece for piece in pieces if piece not in self._tokens)

    def fault(self, text: str) -> Fault | None:
        """An error if most of the text is lost, and a warning if some of it is."""
        unknown = self.unknown(text)
        if not unknown:
            return None
        by_cause: dict[str, str] = {}
        for character in dict.fromkeys(unknown):
            cause = self._cause(character)
            by_cause[cause] = by_cause.get(cause, "") + character
        causes = ", ".join(f"{why} {' '.join(found[:_SHOWN])!r}" for why, found in by_cause.items())
        size = max(len("".join(text.split())), len(unknown))
        message = f"<unk> replaces {len(unknown)} of its {size} characters: {causes}"
        return Fault("unknown_tokens", ERROR if 2 * len(unknown) > size else WARNING, message)

    def _cause(self, character: str) -> str:
        if character.swapcase() in self._characters:
            return "letter case"
        if character.isnumeric() and not character.isalpha():
            return "digits"
        if unicodedata.category(character)[0] in "PS":
            return "punctuation"
        if character.isalpha() and _script(character) not in self._scripts:
            return f"another script ({_script(character)})"
        return "missing characters"


def _script(letter: str) -> str:
    """The first word of its name in Unicode: LATIN, CYRILLIC, CJK."""
    return unicodedata.name(letter, "UNNAMED").split()[0]


def _is_byte_level(path: str) -> bool:
    """icefall keeps these in lang_bbpe_500, and turns the text into bytes before it encodes it."""
    return any("bbpe" in name for name in Path(path).parts[-2:])
