"""The exported model: one file with the weights, the tokens and the settings."""

from __future__ import annotations

import io
import zipfile
from pathlib import Path
from typing import Any

import sentencepiece
import torch

from .. import InputError
from .features import FEATURES
from .files import VERSION, require_known_version
from .models import build_model
from .recognizer import Recognizer
from .settings import Settings, check_flags
from .tokens import tokens_of

_FORMAT = "icefall_stability model"


def architecture(settings: Settings) -> dict[str, Any]:
    """The settings that the shapes of the weights depend on."""
    names = ("model", "size", "rnn_type", "conv_channels", "hidden_size", "num_layers")
    shape = {name: getattr(settings, name) for name in names if not settings.idle_because(name)}
    return {**shape, "loss": "pruned-rnnt" if settings.loss == "pruned-rnnt" else "ctc"}


def to_bytes(recognizer: Recognizer) -> bytes:
    """The file's content. It has no floats or bytes, which torch 1.13's safe loader refuses."""
    tokenizer = recognizer.tokenizer
    content = {
        "format": _FORMAT,
        "version": VERSION,
        "model": dict(recognizer.model.state_dict()),
        "settings": architecture(recognizer.settings),
        "features": FEATURES,
        "tokens": tokens_of(tokenizer),
        "bpe_model": torch.tensor(list(tokenizer.serialized_model_proto()), dtype=torch.uint8),
        "has_words": recognizer.has_words,
    }
    buffer = io.BytesIO()
    torch.save(content, buffer)
    return buffer.getvalue()


def load_exported(path: Path) -> Recognizer:
    """Read such a file to the CPU. Whoever made it, none of its code is run."""
    if not path.is_file():
        raise InputError(f"There is no file {path}. Give one that `export` has written.")
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():  # torch.load does not compare the checksums
                raise ValueError("a checksum is wrong")
        content = torch.load(path, map_location="cpu", weights_only=True)
        if content.get("format") != _FORMAT:
            raise ValueError("it holds something else")
        require_known_version(content["version"], path)
        return _recognizer(content)
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        # torch's own message advises the unsafe loader.
        cause = error if type(error) is ValueError else type(error).__name__
        raise InputError(
            f"{path} is damaged, or is no exported model ({cause}). Make one from a work dir with"
            " `icefall-stability export`, without --onnx."
        ) from None


def _recognizer(content: dict[str, Any]) -> Recognizer:
    if content["features"] != FEATURES:
        raise ValueError("it needs other features than this recipe computes")
    check_flags(content["settings"])
    settings = Settings(**content["settings"])
    proto = content["bpe_model"].numpy().tobytes()
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=proto)
    model = build_model(settings, tokenizer.get_piece_size())
    model.load_state_dict(content["model"])
    return Recognizer(model, tokenizer, settings, content["has_words"])
