"""What the recipe adds to icefall's checkpoint keys, and how a run finds its place again."""

from __future__ import annotations

import logging
import math
import zlib
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from .. import InputError, RankGroup, load_checkpoint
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
    untrained_loss: float | None = None
    """The first validation's, unless the run fine-tunes."""

    def end_epoch(self, epoch: int) -> None:
        self.epochs_done, self.batches_done, self.tot_loss = epoch, 0, {}


def failure_to_learn(progress: Progress, steps: int) -> str | None:
    """What is wrong with a finished model that is no better than it was before training."""
    untrained_loss = progress.untrained_loss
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


def named_checkpoint(
    exp_dir: Path, start_epoch: int | None, start_batch: int | None
) -> dict[str, Any] | None:
    """The checkpoint that icefall's two flags name, if they name one. All ranks call it."""
    if start_batch:
        path = exp_dir / f"checkpoint-{start_batch}.pt"
    elif start_epoch and start_epoch > 1:
        path = exp_dir / f"epoch-{start_epoch - 1}.pt"
    else:
        return None
    logging.info(f"Loading checkpoint from {path}")
    return RankGroup().on_rank_zero(lambda: load_checkpoint(path))
