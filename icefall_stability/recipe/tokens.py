"""Characters or BPE pieces, as a sentencepiece model with icefall's special tokens."""

from __future__ import annotations

import io
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import sentencepiece

from .. import InputError, atomic_write

BLANK = 0


def train_tokenizer(texts: list[str], path: Path, vocab_size: int, spaces: bool) -> None:
    """Write a model of at most ``vocab_size`` BPE pieces, or of characters if that is 0.

    ``spaces`` says whether the language puts spaces between its words.
    """
    characters = len({character for text in texts for character in text} - {" "})
    if not characters:
        raise InputError("Every training transcript is empty. Add the words after each ID.")
    needed = characters + 4  # the word boundary and the three special tokens
    if 0 < vocab_size < needed:
        raise InputError(
            f"--vocab-size {vocab_size} is too small for the {characters} characters of the"
            f" transcripts. Give at least {needed}, or 0 for characters."
        )
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts),
        model_writer=model,
        model_type="bpe" if vocab_size else "char",
        vocab_size=vocab_size or needed,
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        add_dummy_prefix=spaces,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    with atomic_write(path) as file:
        file.write(model.getvalue())


def load_tokenizer(path: Path) -> sentencepiece.SentencePieceProcessor:
    try:
        return sentencepiece.SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError):
        raise InputError(
            f"{path} is missing or damaged. Delete it, then run `prepare` and `train` again."
        ) from None


def tokens_of(tokenizer: Any) -> list[str]:
    """Every token, in the order of their IDs."""
    return [tokenizer.id_to_piece(number) for number in range(tokenizer.get_piece_size())]


@dataclass(frozen=True)
class Unspellable:
    """The text that has characters with no token. It prints as a message."""

    cuts: list[str]
    characters: list[str]
    words: list[str]
    """Both with the commonest first."""
    share: float
    """Of all the characters in the text, from 0 to 1."""
    is_other_case: bool
    """Whether any of the characters has a token in the other letter case."""

    def __str__(self) -> str:
        case = " The text and the tokens differ in letter case." if self.is_other_case else ""
        return (
            f"the tokens cannot spell the text of {len(self.cuts)} of the cuts"
            f" ({_first(self.cuts, 3)}). They lack the characters {_first(self.characters, 20)},"
            f" as in {_first(self.words, 10)}.{case}"
        )


def unspellable(tokenizer: Any, cuts: Iterable[Any]) -> Unspellable | None:
    """What would become ``<unk>`` in the text of these cuts, if anything would."""
    known = {token for token in tokens_of(tokenizer) if len(token) == 1}
    names, length = [], 0
    words: Counter[str] = Counter()
    for cut in cuts:
        text = cut.supervisions[0].text.split()
        length += sum(map(len, text))
        if unknown := [word for word in text if not known.issuperset(word)]:
            names.append(cut.id)
            words.update(unknown)
    characters = Counter(each for word in words.elements() for each in word if each not in known)
    if not characters:
        return None
    return Unspellable(
        names,
        [character for character, _ in characters.most_common()],
        [word for word, _ in words.most_common()],
        sum(characters.values()) / length,
        any(character.swapcase() in known for character in characters),
    )


def _first(items: list[str], count: int) -> str:
    more = f" and {len(items) - count} more" if len(items) > count else ""
    return ", ".join(map(repr, items[:count])) + more
