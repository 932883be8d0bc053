"""What the recipe adds to icefall's checkpoint keys, and how a run finds its place again."""

from __future__ import annotations

import logging
import math
import zlib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from .. import InputError, RankGroup, load_latest_checkpoint
from .corpus import Corpus
from .files import VERSION, require_known_version
from .settings import Settings

# A checkpoint has the plain names for state dicts.
_RENAMED = {name: f"{name}_type" for name in ("model", "scheduler", "sampler")}

_TIME_TO_LEARN = 100
"""Steps. A shorter run is a smoke test, which may end in its warm-up."""
_LEARNT = 0.9
"""Ratio to the untrained model's validation loss that any real training gets under."""
_HARMED = 1.1
"""The same ratio for a smoke test: BatchNorm's first statistics alone move it by a few percent."""


@dataclass
class Progress:
    """The ``progress`` entry of a checkpoint."""

    epochs_done: int = 0
    batches_done: int = 0
    """In the epoch after those."""
    batches_seen: int = 0
    """In all epochs. Unlike ``batch_idx_train``, a rollback leaves it."""
    tot_loss: dict[str, float] = field(default_factory=dict)
    updates_since_validation: int | None = None
    """None before the first validation."""
    valid_loss: float = math.inf
    best_loss: float = math.inf
    best_epoch: int = 0
    best_step: int = 0
    best_weights: dict[str, Any] | None = None
    """Only with --return-to-best. best-valid-loss.pt will not do: after a kill it can be ahead
    of the checkpoint, and other machines cannot read it."""
    hidden_states: list[list[float]] = field(default_factory=lambda: [[]])
    """Zipformer's, one for each rank."""

    @classmethod
    def of(cls, checkpoint: dict[str, Any]) -> Progress:
        """Those that the guard writes have none: an epoch's file is at that epoch's end, and any
        other starts its epoch again."""
        ends_epoch = Path(checkpoint["filename"]).name.startswith("epoch-")
        done = checkpoint["cur_epoch"] - (not ends_epoch)
        return cls(**checkpoint.get("progress", {"epochs_done": done}))


def failure_to_learn(progress: Progress, untrained_loss: float | None, steps: int) -> str | None:
    """What is wrong with a finished model that is no better than it was before training."""
    limit = _LEARNT if steps >= _TIME_TO_LEARN else _HARMED
    is_stale = bool(progress.updates_since_validation)  # a signal has cut the last one short
    if untrained_loss is None or is_stale or progress.valid_loss < limit * untrained_loss:
        return None
    return (
        f"Its validation loss is {progress.valid_loss:.4g}, no better than the untrained model's"
        f" {untrained_loss:.4g}. Train anew with --start-epoch 1 and another --base-lr, most"
        " likely a lower one; `train --overfit 10` tests the model and the data."
    )


def as_params(settings: Settings, corpus: Corpus) -> dict[str, Any]:
    """Plain entries of icefall's ``params``, which become a checkpoint's top level."""
    return {
        **{_RENAMED.get(name, name): value for name, value in vars(settings).items()},
        "recipe_version": VERSION,
        "tokenizer_checksum": tokenizer_checksum(corpus),
    }


def saved_settings(checkpoint: dict[str, Any], corpus: Corpus) -> dict[str, Any]:
    """The settings in a checkpoint, which must be this recipe's and have this corpus's tokens."""
    path = checkpoint["filename"]
    if "recipe_version" not in checkpoint:
        raise InputError(f"{path} is not from this recipe. Give another --exp-dir.")
    require_known_version(checkpoint["recipe_version"], path)
    if checkpoint["tokenizer_checksum"] != tokenizer_checksum(corpus):
        raise InputError(
            f"{path} was trained with other tokens than {corpus.tokenizer}. Give the --work-dir"
            " that it was trained in, or a new --exp-dir."
        )
    saved = {"finetune_ckpt": "", **checkpoint}  # the first releases stored none
    return {spec.name: saved[_RENAMED.get(spec.name, spec.name)] for spec in fields(Settings)}


def tokenizer_checksum(corpus: Corpus) -> int:
    return zlib.crc32(corpus.tokenizer.read_bytes())


def starting_checkpoint(
    exp_dir: Path, start_epoch: int | None, start_batch: int | None
) -> dict[str, Any] | None:
    """The checkpoint that icefall's two flags name, or else the latest. All ranks call it."""
    if start_batch is not None:
        path = exp_dir / f"checkpoint-{start_batch}.pt"
    elif start_epoch is None:
        return load_latest_checkpoint(exp_dir)
    elif start_epoch == 1:
        return None
    else:
        path = exp_dir / f"epoch-{start_epoch - 1}.pt"
    logging.info(f"Loading checkpoint from {path}")
    return RankGroup().on_rank_zero(lambda: read_checkpoint(path))


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.exists():
        there = sorted(other.name for other in path.parent.glob("*.pt"))
        raise InputError(f"There is no {path}. That folder has: {', '.join(there) or 'none'}.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=False)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is damaged ({error}). Choose another checkpoint.") from None
    return {**checkpoint, "filename": str(path)}
