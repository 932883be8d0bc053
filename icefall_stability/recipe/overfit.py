"""Learn a few utterances by heart, to tell a broken loss or pipeline from an unstable run."""

from __future__ import annotations

import itertools
import logging
import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from lhotse import CutSet

from .. import InputError, TrainingAborted
from . import ranks
from .corpus import Corpus
from .data import learnable_cuts, plain_loader
from .decode import recognize
from .log import logging_to
from .losses import Loss, Metrics
from .models import build_guard, build_model, build_optimizer, build_scaler, build_scheduler
from .recognizer import Recognizer
from .scoring import error_rate
from .settings import Settings, resolve
from .tokens import load_tokenizer
from .zipformer import HiddenState

_ZERO = 0.01  # a frame
_PASSES = 1000


def overfit(work_dir: Path, utterances: int, **given: Any) -> bool:
    """Train a new model on the first ``utterances`` alone, with no augmentation. Saves nothing.

    ``given`` are fields of :class:`Settings`; ``num_epochs`` counts passes over the utterances.

    Returns:
      Whether the loss has reached zero and the transcripts decode exactly.
    """
    corpus = Corpus.load(work_dir)
    ranks.take_resources()
    given = {"num_epochs": _PASSES, **given}
    settings = resolve(given, {}, corpus, 1, ranks.device().type == "cuda")
    plain: dict[str, Any] = {"dropout": 0.0, "warmup_steps": 20, "lr_power": 0.0, "num_workers": 0}
    settings = replace(settings, **{k: v for k, v in plain.items() if k not in given})
    with logging_to(), tempfile.TemporaryDirectory() as exp_dir:
        cuts = list(itertools.islice(learnable_cuts(corpus, settings, "train"), max(utterances, 0)))
        if not 0 < utterances == len(cuts):
            raise InputError(f"--overfit is {utterances}; give a few of the training cuts, say 10.")
        try:
            verdict = _learn(corpus, settings, CutSet.from_cuts(cuts), exp_dir)
        except TrainingAborted as error:
            verdict = f"training broke down. {str(error).splitlines()[0]}"
    if verdict is None:
        print(
            f"Overfit on {utterances} utterances: the loss reached zero and they decode exactly."
            " The features, tokens, model and loss work together; if a full run fails, look at"
            " its rate, batch size and bad cuts."
        )
    else:
        print(
            f"Overfit on {utterances} utterances: the loss did NOT reach zero: {verdict}\nTry"
            " --overfit 1 and another --base-lr. If that fails too, suspect the features, the"
            " transcripts or the loss, and not instability."
        )
    return verdict is None


def _learn(corpus: Corpus, settings: Settings, cuts: CutSet, exp_dir: str) -> str | None:
    """None on success, or else how it ended."""
    tokenizer = load_tokenizer(corpus.tokenizer)
    loss_fn = Loss(settings.loss, tokenizer)
    torch.manual_seed(settings.seed)
    model = build_model(settings, tokenizer.get_piece_size()).to(ranks.device())
    HiddenState(model).set_batch_count(math.inf)  # where Zipformer drops and skips the least
    optimizer = build_optimizer(settings, model)
    scheduler, scaler = build_scheduler(settings, optimizer), build_scaler(settings)
    params: dict[str, Any] = {"exp_dir": exp_dir, "base_lr": settings.base_lr, "batch_idx_train": 0}
    guard = build_guard(settings, model, optimizer, scheduler, scaler, params)
    batches = list(plain_loader(cuts, settings))
    for number in range(1, settings.num_epochs + 1):
        model.train()
        for batch in batches:
            params["batch_idx_train"] += 1
            guard.step(batch, loss_fn)
        if number % 10 and number < settings.num_epochs:
            continue
        model.eval()
        with torch.no_grad():
            losses = sum((loss_fn(model, batch)[1] for batch in batches), Metrics()).per_frame()
        loss = losses.get("pruned_loss", losses["loss"])  # the simple loss has a floor
        logging.info(f"Pass {number}: loss {loss:.4g} a frame")
        if loss < _ZERO or number == settings.num_epochs:
            recognizer = Recognizer(model, tokenizer, settings, corpus.has_words)
            rate, _ = error_rate(recognize(recognizer, cuts))
            if loss < _ZERO and rate == 0:
                return None
    return f"it is {loss:.4g} a frame after {number} passes, with {rate:g}% errors."
