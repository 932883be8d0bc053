"""Features to text, by greedy search. ``decode`` and ``transcribe`` both use it, so they agree."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from .pieces import pieces
from .settings import Settings
from .tokens import BLANK
from .transducer import Transducer

_SHORTEST = 10
"""Frames. Zipformer's front end cannot take less."""


@dataclass(frozen=True)
class Recognizer:
    """A trained model, with all that it needs to turn features into text."""

    model: Any
    tokenizer: Any
    settings: Settings
    has_words: bool
    """False for Mandarin, which has no spaces."""

    def text(self, blocks: Iterable[np.ndarray]) -> str:
        """The text of one recording, whose features may come in consecutive blocks."""
        texts = (self.tokenizer.decode(self._search(piece)) for piece in pieces(blocks))
        return (" " if self.has_words else "").join(" ".join(texts).split())

    @torch.no_grad()
    def _search(self, features: np.ndarray) -> list[int]:
        """One piece at a time, since the padding of a batch changes Zipformer's output."""
        if len(features) < _SHORTEST:
            return []
        device = next(self.model.eval().parameters()).device
        inputs = torch.from_numpy(features)[None].to(device)
        lengths = torch.tensor([len(features)], device=device)
        if isinstance(self.model, Transducer):
            return self.model.greedy_search(inputs, lengths)[0]
        path = self.model(inputs, lengths)[0][0].argmax(-1)
        return [token for token in path.unique_consecutive().tolist() if token != BLANK]
