"""Start or continue a run: find its checkpoint, settle its settings, and train on every rank."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..err import InputError
from . import ranks
from .corpus import Corpus
from .files import sole_writer
from .log import FILE_ONLY, logging_to
from .progress import Progress, starting_checkpoint, tokenizer_checksum
from .settings import Settings, resolve
from .trainer import Trainer

_CHECKPOINT_KEYS = ("model", "scheduler", "sampler")


def train(
    work_dir: Path,
    exp_dir: Path | None = None,
    *,
    world_size: int | None = None,
    start_epoch: int | None = None,
    start_batch: int | None = None,
    faults: Sequence[Any] = (),
    console: bool = True,
    **given: Any,
) -> None:
    """Train on a prepared work dir. Calling it again continues from the latest checkpoint.

    Args:
      exp_dir: By default ``<work_dir>/exp``.
      world_size: How many processes to start. Leave it out under ``torchrun``.
      start_epoch: Go on from ``epoch-<start_epoch - 1>.pt`` instead; 1 starts anew.
      start_batch: Go on from ``checkpoint-<start_batch>.pt`` instead.
      faults: From :mod:`icefall_stability.testing`, to inject.
      console: Whether the log also goes to standard error.
      given: Any fields of :class:`Settings`.

    Raises:
      TrainingAborted: The guard has given up.
    """
    corpus, exp_dir = Corpus.load(work_dir), exp_dir or work_dir / "exp"
    start = (start_epoch, start_batch)
    ranks.launch(partial(_run, corpus, exp_dir, start, faults, console, given), world_size)


def _run(
    corpus: Corpus,
    exp_dir: Path,
    start: tuple[int | None, int | None],
    faults: Sequence[Any],
    console: bool,
    given: dict[str, Any],
) -> None:
    with ExitStack() as stack:
        ranks.on_first(lambda: stack.enter_context(sole_writer(exp_dir)))
        _check_same_data(corpus)
        log = exp_dir / "log" / "log-train"
        stack.enter_context(logging_to(log, ranks.rank(), ranks.world_size(), console))
        checkpoint = starting_checkpoint(exp_dir, *start)
        progress = Progress({}, tokenizer_checksum(corpus))
        if checkpoint is not None:
            progress = Progress.of(checkpoint, corpus)
        on_gpu = ranks.device().type == "cuda"
        settings = resolve(given, progress.settings, corpus, ranks.world_size(), on_gpu)
        progress.settings = dict(vars(settings))

        if progress.epochs_done >= settings.num_epochs:
            logging.info(f"Already trained to epoch {progress.epochs_done}; see --num-epochs.")
        else:
            params = _params(settings, exp_dir, progress, checkpoint)
            logging.info("Training started")
            logging.info(json.dumps(params, indent=2, sort_keys=True), extra=FILE_ONLY)
            logging.info(
                f"Device: {ranks.device()}. For {corpus.hours:.2f} h: {settings.as_flags()}"
            )
            if checkpoint is not None:
                logging.info(f"Loading checkpoint from {checkpoint['filename']}")
            trainer = Trainer(settings, corpus, params, progress, checkpoint, faults)
            del checkpoint
            size = sum(map(torch.numel, trainer.model.parameters()))
            logging.info(f"Number of model parameters: {size}")
            if settings.tensorboard and ranks.rank() == 0:
                from torch.utils.tensorboard import SummaryWriter

                trainer.writer = stack.enter_context(SummaryWriter(str(exp_dir / "tensorboard")))
            trainer.run()
        logging.info("Done!")
        if math.isfinite(progress.best_loss):
            logging.info(
                f"Best validation loss: {progress.best_loss:.4g}, in epoch {progress.best_epoch}"
                f" at step {progress.best_step}: {exp_dir / 'best-valid-loss.pt'}"
            )


def _params(
    settings: Settings, exp_dir: Path, progress: Progress, checkpoint: dict[str, Any] | None
) -> dict[str, Any]:
    """icefall's ``params``, whose entries become the top level of every checkpoint."""
    return {
        **{f"{k}_type" if k in _CHECKPOINT_KEYS else k: v for k, v in vars(settings).items()},
        "exp_dir": str(exp_dir),
        "world_size": ranks.world_size(),
        "start_epoch": progress.epochs_done + 1,
        "cur_epoch": progress.epochs_done + 1,
        "batch_idx_train": checkpoint["batch_idx_train"] if checkpoint else 0,
    }


def _check_same_data(corpus: Corpus) -> None:
    """Each machine prepares its own copy, and ranks with different ones would drift or hang."""
    sizes = {name: part.cuts for name, part in corpus.parts.items() if part.role != "test"}
    first, *others = ranks.gather((sizes, tokenizer_checksum(corpus)))
    for rank, other in enumerate(others, start=1):
        if other != first:
            raise InputError(
                f"Rank {rank} has other cuts or tokens than rank 0 ({other} against {first})."
                " Run `prepare` with the same corpus and flags on every machine."
            )
