"""Start a run from an exported model, whose architecture and tokens it keeps."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from lhotse import load_manifest_lazy

from .. import InputError, atomic_write
from .corpus import Corpus
from .exported import architecture, load_exported
from .settings import flag
from .tokens import unspellable


def adopt_pretrained(
    corpus: Corpus, exp_dir: Path, checkpoint: dict[str, Any] | None, given: dict[str, Any]
) -> tuple[Corpus, dict[str, Any]]:
    """The corpus with the run's tokens, and the flags with those that the exported model sets.

    A run that has a checkpoint needs the exported model no more. All ranks call it.
    """
    if given.get("finetune_ckpt"):
        given = {**given, "finetune_ckpt": str(Path(given["finetune_ckpt"]))}
    path = (checkpoint or given).get("finetune_ckpt")
    if not path:
        return corpus, given
    corpus = corpus.with_tokens_of(exp_dir)
    if checkpoint and corpus.tokenizer.exists():
        return corpus, given
    pretrained = load_exported(Path(path))
    if not checkpoint:
        given = _with_architecture(given, architecture(pretrained.settings), path)
        _check_spelling(corpus, pretrained.tokenizer, path)
        logging.info(f"Fine-tuning {path}, with its tokens.")
    with atomic_write(corpus.tokenizer) as file:
        file.write(pretrained.tokenizer.serialized_model_proto())
    return corpus, given


def _with_architecture(given: dict[str, Any], fixed: dict[str, Any], path: str) -> dict[str, Any]:
    for name, value in fixed.items():
        if given.get(name, value) != value and (given[name], value) != ("k2-ctc", "ctc"):
            raise InputError(
                f"{path} has {flag(name)} {value}, so it cannot be fine-tuned with {given[name]}."
                " Leave the flag out."
            )
    return {**fixed, **given}


def _check_spelling(corpus: Corpus, tokenizer: Any, path: str) -> None:
    for name in corpus.names("train", "dev", "test"):
        found = unspellable(tokenizer, load_manifest_lazy(corpus.manifest(name)))
        if found and name == "train" and found.share > 0.5:
            raise InputError(
                f"{path} would learn little but <unk>. In the training part, {found} Write the"
                " text as the model's was, in a new work dir, or train without --finetune-ckpt."
            )
        if found:
            logging.warning(f"In {name}, {found} These characters become <unk>.")
