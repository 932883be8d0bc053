"""Where a run stands, beyond what icefall's own checkpoint keys say, and how it is found again."""

from __future__ import annotations

import math
import pickle
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .. import load_latest_checkpoint
from ..err import InputError
from . import ranks
from .corpus import Corpus
from .files import VERSION, check_version


@dataclass
class Progress:
    """The ``recipe`` entry of a checkpoint."""

    settings: dict[str, Any]
    tokenizer: int
    """A checksum of the tokens that the model's outputs stand for."""
    epochs_done: int = 0
    batches_done: int = 0
    """In the epoch after those."""
    tot_loss: dict[str, float] = field(default_factory=dict)
    updates_since_validation: int | None = None
    """None before the first validation."""
    best_loss: float = math.inf
    best_epoch: int = 0
    best_step: int = 0
    best_weights: dict[str, Any] | None = None
    """Only with --return-to-best. best-valid-loss.pt will not do: after a kill it can be ahead
    of the checkpoint, and other machines cannot read it."""
    hidden_states: list[list[float]] = field(default_factory=list)
    """Zipformer's, one for each rank."""

    def as_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **vars(self)}

    @classmethod
    def of(cls, checkpoint: dict[str, Any], corpus: Corpus) -> Progress:
        path = checkpoint["filename"]
        if "recipe" not in checkpoint:
            raise InputError(f"{path} is not from this recipe. Give another --exp-dir.")
        content = dict(checkpoint["recipe"])
        check_version(content.pop("version"), path)
        if content["tokenizer"] != tokenizer_checksum(corpus):
            raise InputError(
                f"{path} was trained with other tokens than {corpus.tokenizer}. Give the"
                " --work-dir that it was trained in, or a new --exp-dir."
            )
        return cls(**content)


def tokenizer_checksum(corpus: Corpus) -> int:
    return zlib.crc32(corpus.tokenizer.read_bytes())


def starting_checkpoint(
    exp_dir: Path, start_epoch: int | None, start_batch: int | None
) -> dict[str, Any] | None:
    """The checkpoint that icefall's two flags name, or else the latest. All ranks call it."""
    if start_batch:
        return ranks.on_first(lambda: read_checkpoint(exp_dir / f"checkpoint-{start_batch}.pt"))
    if start_epoch is None:
        return load_latest_checkpoint(exp_dir)
    if start_epoch < 1:
        raise InputError(f"--start-epoch is {start_epoch}; epochs count from 1.")
    path = exp_dir / f"epoch-{start_epoch - 1}.pt"
    return ranks.on_first(lambda: read_checkpoint(path)) if start_epoch > 1 else None


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.exists():
        there = sorted(other.name for other in path.parent.glob("*.pt"))
        raise InputError(f"There is no {path}. That folder has: {', '.join(there) or 'none'}.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=False)
    except (OSError, RuntimeError, EOFError, ValueError, pickle.UnpicklingError) as error:
        raise InputError(f"{path} is damaged ({error}). Choose another checkpoint.") from None
    return {**checkpoint, "filename": str(path)}
