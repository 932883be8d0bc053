"""Write a run's averaged model for use without its work dir, for this recipe or for ONNX."""

from __future__ import annotations

import inspect
import io
import logging
import re
import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from .. import InputError, atomic_write
from .averaging import epoch_files, load_average
from .corpus import Corpus
from .exported import to_bytes
from .log import logging_to
from .recognizer import Recognizer
from .tokens import tokens_of
from .zipformer import forget_positions

_CHECKPOINT = re.compile(r"(epoch-\d+|checkpoint-\d+|best-\w+-loss)\.pt")


def export(
    work_dir: Path,
    output: Path,
    exp_dir: Path | None = None,
    epoch: int | None = None,
    avg: int | None = None,
    onnx: bool = False,
) -> None:
    """Write the model that ``decode`` scores with the same ``epoch`` and ``avg``."""
    if output.is_dir() or output.name == "tokens.txt" or _CHECKPOINT.fullmatch(output.name):
        raise InputError(
            f"--output {output} is a folder, or has the name of a checkpoint or of the tokens."
            " Give a file such as model.pt, or model.onnx with --onnx."
        )
    if output.suffix == ".onnx" and not onnx:
        raise InputError(f"To write {output} in ONNX's format, add --onnx.")
    corpus = Corpus.load(work_dir, with_features=False)
    with logging_to(console=False):
        paths = epoch_files(exp_dir or work_dir / "exp", epoch, avg)
    with logging_to():
        recognizer = load_average(corpus, paths)
        try:
            files = _onnx_files(recognizer, output) if onnx else {output: to_bytes(recognizer)}
            for path, content in files.items():
                with atomic_write(path) as file:
                    file.write(content)
                logging.info(f"Wrote {path}")
        except OSError as error:
            raise InputError(f"Cannot write {output}: {error}. Give another --output.") from None


def _onnx_files(recognizer: Recognizer, output: Path) -> dict[Path, bytes]:
    if recognizer.settings.loss == "pruned-rnnt":
        raise InputError("--onnx is for CTC models, and this is a transducer. Leave the flag out.")
    if find_spec("onnx") is None:
        raise InputError("--onnx needs the onnx package. Run `pip install onnx onnxruntime`.")
    lines = (f"{token} {number}\n" for number, token in enumerate(tokens_of(recognizer.tokenizer)))
    tokens, table = output.with_name("tokens.txt"), "".join(lines).encode()
    if tokens.exists() and tokens.read_bytes() != table:
        raise InputError(f"{tokens} is another model's. Give an --output in another folder.")
    return {output: _to_onnx(recognizer.model), tokens: table}


def _to_onnx(model: torch.nn.Module) -> bytes:
    """With the inputs and outputs of icefall's CTC models."""
    forget_positions(model)
    # The tracing exporter is the one that every torch from 1.13 on has.
    has_choice = "dynamo" in inspect.signature(torch.onnx.export).parameters
    tracing: dict[str, Any] = {"dynamo": False} if has_choice else {}
    buffer: Any = io.BytesIO()
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the tracer warns of every assertion on a shape
        torch.onnx.export(
            model.eval(),
            (torch.zeros(1, 100, 80), torch.tensor([100])),
            buffer,
            opset_version=14,
            input_names=["x", "x_lens"],
            output_names=["log_probs", "log_probs_len"],
            dynamic_axes={
                "x": {0: "N", 1: "T"},
                "x_lens": {0: "N"},
                "log_probs": {0: "N", 1: "T_out"},
                "log_probs_len": {0: "N"},
            },
            **tracing,
        )
    return buffer.getvalue()
