"""Characters or BPE pieces, as a sentencepiece model with icefall's special tokens."""

from __future__ import annotations

import io
from pathlib import Path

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
            f"{path} is missing or damaged. Delete {path.parents[1]} and run `prepare` again."
        ) from None
