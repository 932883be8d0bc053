"""Whether a cut has enough frames for its tokens."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Sequence
from typing import Any

from ..err import InputError

LOSSES = ("ctc", "rnnt")
DEFAULT_FRAME_SHIFT = 0.01
LARGEST_TOKEN_FILE = 16_000_000
"""Bytes. A BPE model of 250,000 pieces has 5 million."""

_CJK = "\u2e80-\u9fff\uf900-\ufaff\uff00-\uffef\U00020000-\U0003134f"
_SPACE_BESIDE_CJK = re.compile(f"(?<=[{_CJK}]) | (?=[{_CJK}])")


class Alignable:
    """A predicate for ``cuts.filter``: true if the loss is finite for every supervision.

    CTC needs a frame for each token, and one more between each two equal neighbours.
    k2's pruned RNN-T needs a frame for each token.

    Args:
      tokenizer: The path of a SentencePiece model, a loaded one, or a function from a text to
        its tokens. None counts characters: spaces too, except beside Chinese or Japanese ones.
      loss: ``"ctc"`` or ``"rnnt"``. A model with both needs ``"ctc"``, the stricter.
      subsampling: ``"zipformer"``, ``"conformer"``, or a factor N for ``ceil(frames / N)``.
      frame_shift: In seconds. Used only for cuts that have no features yet.

    >>> from lhotse.testing.dummies import dummy_cut, dummy_supervision
    >>> text = dummy_supervision(0, duration=0.47, text="AABBCCDD")  # 10 frames in a Zipformer
    >>> cut = dummy_cut(0, duration=0.47, supervisions=[text])
    >>> Alignable(loss="rnnt")(cut), Alignable(loss="ctc")(cut)
    (True, False)
    """

    def __init__(
        self,
        tokenizer: Any = None,
        *,
        loss: str = "ctc",
        subsampling: str | int = "zipformer",
        frame_shift: float = DEFAULT_FRAME_SHIFT,
    ) -> None:
        if loss not in LOSSES:
            raise InputError(f"loss is {loss!r}; choose one of {', '.join(LOSSES)}.")
        if subsampling not in ("zipformer", "conformer"):
            if not str(subsampling).isdecimal() or int(subsampling) < 1:
                raise InputError(
                    f"subsampling is {subsampling!r}; give zipformer, conformer,"
                    " or a whole factor such as 2."
                )
            subsampling = int(subsampling)
        if not 0 < frame_shift < 1:
            raise InputError(f"frame_shift is {frame_shift}; give it in seconds, such as 0.01.")
        if isinstance(tokenizer, (str, os.PathLike)):
            tokenizer = load_bpe(os.fspath(tokenizer))
        is_bpe = hasattr(tokenizer, "encode_as_pieces")
        if not (tokenizer is None or is_bpe or callable(tokenizer)):
            raise InputError(
                f"tokenizer is a {type(tokenizer).__name__}; give a SentencePiece model, its path,"
                " or a function from a text to its tokens."
            )
        self.loss, self.subsampling, self.frame_shift = loss, subsampling, frame_shift
        self._tokenizer = tokenizer
        self._word_sizes = _WordSizes(tokenizer) if is_bpe else None

    def __call__(self, cut: Any) -> bool:
        """False also for a cut with no supervision or no text, on which a recipe would raise."""
        shift = cut.frame_shift if cut.has_features else None
        return bool(cut.supervisions) and all(
            s.text is not None
            and self.why_not(s.text, min(s.duration, cut.duration - s.start), shift) is None
            for s in cut.supervisions
        )

    def why_not(self, text: str, seconds: float, frame_shift: float | None = None) -> str | None:
        """Why ``text`` cannot be aligned with so much speech, or None if it can.

        >>> Alignable().why_not("AABBCCDD", 0.47)
        '8 tokens and 4 repeats need 12 frames; 0.47 s gives 10'
        """
        frames = self._frames(seconds, frame_shift or self.frame_shift)
        if frames < 1:
            return f"{seconds:g} s gives no frame after subsampling"
        sizes = self._word_sizes
        if sizes is not None and 2 * sum(map(sizes.__getitem__, text.split())) < frames:
            return None  # room even if every token repeats; spares the encoder most sentences
        tokens = self._tokens(text)
        if 2 * len(tokens) <= frames:
            return None
        repeats = sum(map(operator.eq, tokens, tokens[1:])) if self.loss == "ctc" else 0
        if len(tokens) + repeats <= frames:
            return None
        also = f" and {repeats} repeat{'s' * (repeats > 1)}" if repeats else ""
        return (
            f"{len(tokens)} tokens{also} need {len(tokens) + repeats} frames;"
            f" {seconds:g} s gives {frames}"
        )

    def _frames(self, seconds: float, frame_shift: float) -> int:
        if not math.isfinite(seconds):
            return 0
        frames = int(seconds / frame_shift + 0.5 + 1e-6)  # lhotse rounds a half up
        if self.subsampling == "zipformer":
            return ((frames - 7) // 2 + 1) // 2
        if self.subsampling == "conformer":
            return ((frames - 1) // 2 - 1) // 2
        return -(-frames // int(self.subsampling))

    def _tokens(self, text: str) -> Sequence[Any]:
        if self._word_sizes is not None:
            return self._tokenizer.encode(text, out_type=int)
        if self._tokenizer is not None:
            return list(self._tokenizer(text))
        text = " ".join(text.split())
        return text if text.isascii() else _SPACE_BESIDE_CJK.sub("", text)


class _WordSizes(dict):
    """How many tokens a word has, remembered for a bounded number of words."""

    def __init__(self, bpe: Any) -> None:
        self.bpe = bpe

    def __missing__(self, word: str) -> int:
        if len(self) > 500_000:
            self.clear()
        size = self[word] = len(self.bpe.encode(word, out_type=int))
        return size


def check_token_file(path: str) -> None:
    if not os.path.isfile(path):
        raise InputError(f"there is no BPE model or tokens.txt at {path}.")
    if os.path.getsize(path) > LARGEST_TOKEN_FILE:
        raise InputError(
            f"{path} is larger than {LARGEST_TOKEN_FILE:,} bytes, the limit for a BPE model or"
            " a tokens.txt. Check that this is the right file."
        )


def load_bpe(path: str) -> Any:
    try:
        import sentencepiece
    except ImportError:
        raise InputError("a BPE model needs sentencepiece: pip install sentencepiece") from None
    check_token_file(path)
    try:
        return sentencepiece.SentencePieceProcessor(model_file=path)
    except (OSError, RuntimeError, ValueError):
        raise InputError(
            f"{path} is not a SentencePiece model; icefall's is data/lang_bpe_500/bpe.model."
        ) from None
