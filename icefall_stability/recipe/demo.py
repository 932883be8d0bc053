"""The same faulty run twice: in a plain loop as icefall has it, and with the guard."""

from __future__ import annotations

import json
import shutil
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from lhotse import NumpyFilesWriter, load_manifest_lazy

from .. import TrainingAborted, read_text
from . import ranks
from .corpus import SYNTHETIC, Corpus
from .data import learnable_cuts, plain_loader, train_loader
from .decode import error_rate, recognize
from .files import write_manifest
from .losses import Loss, Metrics
from .models import build_model, build_optimizer, build_scheduler
from .prepare import prepare
from .progress import read_checkpoint
from .settings import Settings, resolve
from .tokens import load_tokenizer
from .train import train

_FLAGS: dict[str, Any] = {
    "rnn_type": "relu",
    "conv_channels": 8,
    "hidden_size": 96,
    "dropout": 0.0,
    "base_lr": 0.1,
    "warmup_steps": 10,
    "sortagrad": False,
    "clip_norm": 400.0,
    "num_epochs": 8,
    "enable_spec_aug": False,
    "tensorboard": False,
    "log_interval": 10,
}


@dataclass
class Outcome:
    """How one of the two runs went."""

    ending: str = "finished"
    valid_losses: dict[int, float] = field(default_factory=dict)
    """A frame, after each epoch."""
    wer: float | None = None
    incidents: list[dict[str, Any]] = field(default_factory=list)


def demo(folder: Path) -> bool:
    """Train both runs anew under ``folder``, print them, and say if the guarded one lived."""
    print("Speaking a small synthetic corpus with espeak-ng ...", flush=True)
    corpus = prepare(folder, SYNTHETIC, console=False)
    bad_cut = _plant_nan(corpus)
    settings = resolve(_FLAGS, {}, corpus, 1, ranks.device().type == "cuda")
    print(
        f"Two faults: cut {bad_cut} has NaN features, and base_lr {settings.base_lr} is far too"
        " high for this DeepSpeech2.\nTraining without the guard ...",
        flush=True,
    )
    ranks.take_resources()
    plain = _train_plainly(corpus, settings)
    print("Training with the guard ...", flush=True)
    shutil.rmtree(folder / "exp", ignore_errors=True)
    guarded = _train_guarded(corpus, settings, folder / "exp")
    print(_side_by_side(plain, guarded, settings.num_epochs))
    return guarded.wer is not None


def _plant_nan(corpus: Corpus) -> str:
    """Damage the stored features of one training cut, and return its ID."""
    cuts = list(load_manifest_lazy(corpus.manifest("train")))
    features = cuts[0].load_features()
    features[20:25] = float("nan")
    with NumpyFilesWriter(corpus.work_dir / "data" / "fbank" / "damaged") as storage:
        stored = cuts[0].features
        stored.storage_type, stored.storage_path = storage.name, storage.storage_path
        stored.storage_key = storage.write(cuts[0].id, features)
    write_manifest(corpus.manifest("train"), cuts)
    return cuts[0].id


def _train_plainly(corpus: Corpus, settings: Settings) -> Outcome:
    """The guarded run's weights, batches and rates, stopped after the epoch that kills it."""
    tokenizer = load_tokenizer(corpus.tokenizer)
    loss_fn, outcome = Loss(settings.loss, tokenizer), Outcome()
    torch.manual_seed(settings.seed)
    model = build_model(settings, tokenizer.get_piece_size()).to(ranks.device())
    optimizer = build_optimizer(settings, model)
    scheduler = build_scheduler(settings, optimizer)
    train_dl = train_loader(corpus, settings)
    for epoch in range(1, settings.num_epochs + 1):
        train_dl.sampler.set_epoch(epoch - 1)
        model.train()
        for batch in train_dl:
            loss_fn(model, batch)[0].backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), settings.clip_norm)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            if outcome.ending == "finished" and not all(
                p.isfinite().all() for p in model.parameters()
            ):
                outcome.ending = f"NaN weights from step {scheduler.last_epoch}"
        outcome.valid_losses[epoch] = _dev_loss(model, corpus, settings)
        if outcome.ending != "finished":
            break
    outcome.wer = _test_wer(model, corpus, settings)
    return outcome


def _train_guarded(corpus: Corpus, settings: Settings, exp_dir: Path) -> Outcome:
    outcome = Outcome()
    try:
        train(corpus.work_dir, exp_dir, console=False, **_FLAGS)
    except TrainingAborted as error:
        print(error)
        outcome.ending = "stopped by the guard"
    model = build_model(settings, load_tokenizer(corpus.tokenizer).get_piece_size())
    model.to(ranks.device())
    for epoch in range(1, settings.num_epochs + 1):
        if (exp_dir / f"epoch-{epoch}.pt").exists():
            model.load_state_dict(read_checkpoint(exp_dir / f"epoch-{epoch}.pt")["model"])
            outcome.valid_losses[epoch] = _dev_loss(model, corpus, settings)
    if outcome.ending == "finished":
        outcome.wer = _test_wer(model, corpus, settings)
    incidents = read_text(exp_dir / "stability" / "incidents.jsonl")
    outcome.incidents = [json.loads(line) for line in incidents.split("\n") if line]
    return outcome


@torch.no_grad()
def _dev_loss(model: Any, corpus: Corpus, settings: Settings) -> float:
    loss_fn = Loss(settings.loss, load_tokenizer(corpus.tokenizer))
    batches = plain_loader(learnable_cuts(corpus, settings, "dev"), settings)
    model.eval()
    return sum((loss_fn(model, batch)[1] for batch in batches), Metrics()).per_frame()["loss"]


def _test_wer(model: Any, corpus: Corpus, settings: Settings) -> float:
    cuts = load_manifest_lazy(corpus.manifest(corpus.names("test")[0]))
    return error_rate(recognize(model, load_tokenizer(corpus.tokenizer), cuts, settings, True))[0]


def _side_by_side(plain: Outcome, guarded: Outcome, epochs: int) -> str:
    both = (plain, guarded)
    rows = [("", "without the guard", "with the guard")]
    for epoch in range(1, epochs + 1):
        left, right = (run.valid_losses.get(epoch) for run in both)
        rows.append(
            (
                f"dev loss, epoch {epoch}",
                "(dead)" if left is None else f"{left:.3f}",
                "(stopped)" if right is None else f"{right:.3f}",
            )
        )
    rows.append(("outcome", plain.ending, guarded.ending))
    wers = ["-" if run.wer is None else f"{run.wer:.1f}%" for run in both]
    rows.append(("WER, unseen voices", wers[0], wers[1]))
    lines = ["", *(f"{a:<22}{b:<28}{c}" for a, b, c in rows), "", "What the guard did:"]
    minor: Counter[str] = Counter()
    for incident in guarded.incidents:
        if incident["kind"] in ("quarantine", "pardon", "rollback", "rate_cut", "make_up"):
            lines.append(f"  step {incident['step']}: {incident['kind']}: {incident['message']}")
        else:
            minor[incident["kind"]] += 1
    if minor:
        lines.append("  also: " + ", ".join(f"{count} x {kind}" for kind, count in minor.items()))
    return "\n".join(lines)
