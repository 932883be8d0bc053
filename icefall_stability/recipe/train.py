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

from .. import InputError, RankGroup, load_latest_checkpoint, sole_writer
from ..testing import Fault
from . import ranks
from .corpus import Corpus
from .finetune import adopt_pretrained
from .log import FILE_ONLY, logging_to
from .progress import (
    as_params,
    named_checkpoint,
    saved_settings,
    tokenizer_checksum,
)
from .settings import resolve
from .trainer import Trainer


def train(
    work_dir: Path,
    exp_dir: Path | None = None,
    *,
    world_size: int | None = None,
    start_epoch: int | None = None,
    start_batch: int | None = None,
    faults: Sequence[Fault] = (),
    console: bool = True,
    **given: Any,
) -> None:
    """Train on a prepared work dir. The same call goes on with an unfinished run.

    Args:
      exp_dir: By default ``<work_dir>/exp``.
      world_size: How many processes to start. Leave it out under ``torchrun``.
      start_epoch: Go on from ``epoch-<start_epoch - 1>.pt`` instead; 1 starts anew.
      start_batch: Go on from ``checkpoint-<start_batch>.pt`` instead.
      faults: From :mod:`icefall_stability.testing`, to inject. Their ``step`` counts batches
        from 1 through the whole run, and no rollback rewinds it.
      console: Whether the log also goes to standard error.
      given: Any fields of :class:`Settings`, and ``guard_<field>`` for any of ``GuardConfig``.

    Raises:
      InputError: The exp dir holds a run with other settings, and ``guard_continue`` is not set.
      TrainingAborted: The guard has given up, or the model ends no better than untrained.
    """
    corpus, exp_dir = Corpus.load(work_dir), exp_dir or work_dir / "exp"
    start = (start_epoch, start_batch)
    ranks.launch(partial(_run, corpus, exp_dir, start, faults, console, given), world_size)


def _run(
    corpus: Corpus,
    exp_dir: Path,
    start: tuple[int | None, int | None],
    faults: Sequence[Fault],
    console: bool,
    given: dict[str, Any],
) -> None:
    group = RankGroup()
    with ExitStack() as stack:
        group.on_rank_zero(lambda: stack.enter_context(sole_writer(exp_dir)))
        _check_same_data(corpus, group)
        log = exp_dir / "log" / "log-train"
        stack.enter_context(logging_to(log, group.rank, group.world_size, console))
        of_guard = {name: value for name, value in given.items() if name.startswith("guard_")}
        given = {name: value for name, value in given.items() if name not in of_guard}
        start_epoch, start_batch = start
        if start_epoch == 1 and not start_batch:
            of_guard["guard_auto_resume"] = False
        # Settings that are left out keep their values from the run so far.
        checkpoint = latest = named_checkpoint(exp_dir, start_epoch, start_batch)
        if checkpoint is None and of_guard.get("guard_auto_resume", True):
            latest = load_latest_checkpoint(exp_dir)
        corpus, given = adopt_pretrained(corpus, exp_dir, latest, given)
        earlier = saved_settings(latest, corpus) if latest else {}
        untrained_loss = latest.get("untrained_loss") if latest else None  # from before 0.2.0
        settings = resolve(given, earlier, corpus, group.world_size, ranks.device().type == "cuda")
        del latest

        params = {
            **as_params(settings, corpus),
            **of_guard,
            "exp_dir": str(exp_dir),
            "world_size": group.world_size,
            "start_batch": start_batch or 0,
            "start_epoch": start_epoch or 1,
            "batch_idx_train": 0,
        }
        logging.info("Training started")
        logging.info(json.dumps(params, indent=2, sort_keys=True), extra=FILE_ONLY)
        logging.info(f"Device: {ranks.device()}")
        logging.info(f"Settings for {corpus.hours:.2f} h of speech: {settings.as_flags()}")
        writer = None
        if settings.tensorboard and group.rank == 0:
            from torch.utils.tensorboard import SummaryWriter

            writer = stack.enter_context(SummaryWriter(str(exp_dir / "tensorboard")))
        trainer = Trainer(settings, corpus, params, checkpoint, faults, writer)
        del checkpoint
        progress = trainer.progress
        progress.untrained_loss = progress.untrained_loss or untrained_loss
        size = sum(map(torch.numel, trainer.model.parameters()))
        logging.info(f"Number of model parameters: {size}")
        trainer.run()
        if settings.finetune_ckpt and progress.best_epoch and not progress.best_step:
            logging.warning(f"No validation loss was under that of {settings.finetune_ckpt}.")
        logging.info("Done!")
        if math.isfinite(progress.best_loss):
            logging.info(
                f"Best validation loss: {progress.best_loss:.4g}, in epoch {progress.best_epoch}"
                f" at step {progress.best_step}: {exp_dir / 'best-valid-loss.pt'}"
            )


def _check_same_data(corpus: Corpus, group: RankGroup) -> None:
    """Each machine prepares its own copy, and ranks with different ones would drift or hang."""
    sizes = {name: part.cuts for name, part in corpus.parts.items() if part.role != "test"}
    first, *others = group.gather((sizes, tokenizer_checksum(corpus)))
    for rank, other in enumerate(others, start=1):
        if other != first:
            raise InputError(
                f"Rank {rank} has other cuts or tokens than rank 0 ({other} against {first})."
                " Run `prepare` with the same corpus and flags on every machine."
            )
