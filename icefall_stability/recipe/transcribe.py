"""Audio files to text."""

from __future__ import annotations

from pathlib import Path

from . import ranks
from .audio import read_recording
from .averaging import epoch_files, load_average
from .corpus import Corpus
from .exported import load_exported
from .features import feature_blocks
from .log import logging_to
from .recognizer import Recognizer


def load_recognizer(model: Path) -> Recognizer:
    """From an exported file, or from a work dir as ``decode`` would."""
    ranks.take_resources()
    if model.is_dir():
        with logging_to(console=False):
            corpus = Corpus.load(model, with_features=False)
            recognizer = load_average(corpus, epoch_files(model / "exp"))
    else:
        recognizer = load_exported(model)
    recognizer.model.to(ranks.device())
    return recognizer


def transcribe(recognizer: Recognizer, audio: Path) -> str:
    """The text of one file. Raises BadAudio if it cannot be read to its end."""
    return recognizer.text(feature_blocks(read_recording(audio)))
