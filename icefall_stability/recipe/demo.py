"""Two faulty runs, each twice: in a plain loop as icefall has it, and with the guard."""

from __future__ import annotations

import json
import math
import shutil
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from lhotse import NumpyFilesWriter, load_manifest_lazy

from .. import TrainingAborted, load_checkpoint, read_text
from ..testing import DeadLayer, Fault, inject
from . import ranks
from .corpus import SYNTHETIC, Corpus
from .data import learnable_cuts, plain_loader, train_loader
from .decode import recognize
from .files import write_manifest
from .losses import Loss, Metrics
from .models import build_model, build_optimizer, build_scheduler
from .prepare import prepare
from .recognizer import Recognizer
from .scoring import error_rate
from .settings import Settings, resolve
from .tokens import load_tokenizer
from .train import train

_FLAGS: dict[str, Any] = {
    "rnn_type": "relu",
    "conv_channels": 8,
    "hidden_size": 96,
    "dropout": 0.0,
    "warmup_steps": 10,
    "sortagrad": False,
    "clip_norm": 400.0,
    "num_epochs": 6,
    "enable_spec_aug": False,
    "tensorboard": False,
    "log_interval": 10,
}
_GOOD_LR = 0.01
_TOO_HIGH_LR = 0.1
_ACCIDENT_AT = 0.6
"""Share of the run: by then the model has something to lose."""
_BAD_CUT = "damaged"
_SHOWN_IN_FULL = ("quarantine", "pardon", "rollback", "rate_cut", "make_up")


@dataclass
class Outcome:
    """How one run went."""

    ending: str = "finished"
    valid_losses: dict[int, float] = field(default_factory=dict)
    """A frame, after each epoch."""
    wer: float | None = None
    incidents: list[dict[str, Any]] = field(default_factory=list)
    status: dict[str, Any] = field(default_factory=dict)
    """The guard's ``status.json``."""


def demo(folder: Path) -> bool:
    """Train all runs anew under ``folder``, print them, and say if the guarded ones lived."""
    print("Speaking a small synthetic corpus with espeak-ng ...", flush=True)
    corpus = prepare(folder, SYNTHETIC, console=False)
    ranks.take_resources()
    manifest = corpus.manifest("train")
    cuts = [cut for cut in load_manifest_lazy(manifest) if cut.id != _BAD_CUT]

    write_manifest(manifest, cuts)
    settings = _settings(corpus, _GOOD_LR)
    steps = train_loader(corpus, settings).sampler.num_batches * settings.num_epochs
    accident = DeadLayer(step=round(_ACCIDENT_AT * steps))
    print(f"\n1. An accident: the first layer dies at step {accident.step}. The loss stays finite.")
    first = _compare(corpus, settings, folder / "exp-accident", [accident])

    write_manifest(manifest, [_with_nan(cuts[0], corpus), *cuts])
    print(f"\n2. base_lr {_TOO_HIGH_LR} is far too high, and cut {_BAD_CUT!r} has NaN features.")
    second = _compare(corpus, _settings(corpus, _TOO_HIGH_LR), folder / "exp", [])
    return first and second


def _settings(corpus: Corpus, base_lr: float) -> Settings:
    return resolve({**_FLAGS, "base_lr": base_lr}, {}, corpus, 1, ranks.device().type == "cuda")


def _with_nan(cut: Any, corpus: Corpus) -> Any:
    """A copy of the cut, whose stored features are damaged."""
    features = cut.load_features()
    features[20:25] = math.nan
    with NumpyFilesWriter(corpus.work_dir / "data" / "fbank" / _BAD_CUT) as storage:
        stored = replace(
            cut.features,
            storage_type=storage.name,
            storage_path=storage.storage_path,
            storage_key=storage.write(_BAD_CUT, features),
        )
    return replace(cut, id=_BAD_CUT, features=stored)


def _compare(corpus: Corpus, settings: Settings, exp_dir: Path, faults: Sequence[Fault]) -> bool:
    print("Training without the guard ...", flush=True)
    plain = _train_plainly(corpus, settings, faults)
    print("Training with the guard ...", flush=True)
    shutil.rmtree(exp_dir, ignore_errors=True)
    guarded = _train_guarded(corpus, settings, exp_dir, faults)
    print(f"\n{_side_by_side(plain, guarded, settings)}\n\n{_account(guarded)}", flush=True)
    return guarded.wer is not None


def _train_plainly(corpus: Corpus, settings: Settings, faults: Sequence[Fault]) -> Outcome:
    """The guarded run's weights, batches and rates, stopped after an epoch that ends in NaN."""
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
            batch, faulty = inject(faults, scheduler.last_epoch + 1, batch, loss_fn)
            faulty(model, batch)[0].backward()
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


def _train_guarded(
    corpus: Corpus, settings: Settings, exp_dir: Path, faults: Sequence[Fault]
) -> Outcome:
    outcome = Outcome()
    try:
        train(
            corpus.work_dir,
            exp_dir,
            faults=faults,
            console=False,
            base_lr=settings.base_lr,
            **_FLAGS,
        )
    except TrainingAborted as error:
        print(error)
        outcome.ending = "stopped by the guard"
    model = build_model(settings, load_tokenizer(corpus.tokenizer).get_piece_size())
    model.to(ranks.device())
    for epoch in range(1, settings.num_epochs + 1):
        if (exp_dir / f"epoch-{epoch}.pt").exists():
            model.load_state_dict(load_checkpoint(exp_dir / f"epoch-{epoch}.pt")["model"])
            outcome.valid_losses[epoch] = _dev_loss(model, corpus, settings)
    if outcome.ending == "finished":
        outcome.wer = _test_wer(model, corpus, settings)
    incidents = read_text(exp_dir / "stability" / "incidents.jsonl")
    outcome.incidents = [json.loads(line) for line in incidents.split("\n") if line]
    outcome.status = json.loads(read_text(exp_dir / "stability" / "status.json"))
    return outcome


@torch.no_grad()
def _dev_loss(model: Any, corpus: Corpus, settings: Settings) -> float:
    loss_fn = Loss(settings.loss, load_tokenizer(corpus.tokenizer))
    batches = plain_loader(learnable_cuts(corpus, settings, "dev"), settings)
    model.eval()
    return sum((loss_fn(model, batch)[1] for batch in batches), Metrics()).per_frame()["loss"]


def _test_wer(model: Any, corpus: Corpus, settings: Settings) -> float:
    cuts = load_manifest_lazy(corpus.manifest(corpus.names("test")[0]))
    recognizer = Recognizer(model, load_tokenizer(corpus.tokenizer), settings, corpus.has_words)
    return error_rate(recognize(recognizer, cuts))[0]


def _side_by_side(plain: Outcome, guarded: Outcome, settings: Settings) -> str:
    both = (plain, guarded)
    rows = [("", "without the guard", "with the guard")]
    for epoch in range(1, settings.num_epochs + 1):
        left, right = (run.valid_losses.get(epoch) for run in both)
        rows.append(
            (
                f"dev loss, epoch {epoch}",
                "(dead)" if left is None else f"{left:.3f}",
                "(stopped)" if right is None else f"{right:.3f}",
            )
        )
    rows.append(("outcome", plain.ending, guarded.ending))
    rows.append(("base_lr at the end", f"{settings.base_lr:g}", f"{guarded.status['base_lr']:g}"))
    wers = ["-" if run.wer is None else f"{run.wer:.1f}%" for run in both]
    rows.append(("WER, unseen voices", wers[0], wers[1]))
    return "\n".join(f"{a:<22}{b:<28}{c}" for a, b, c in rows)


def _account(guarded: Outcome) -> str:
    lines, status = [], guarded.status
    minor: Counter[str] = Counter()
    for incident in guarded.incidents:
        if incident["kind"] in _SHOWN_IN_FULL:
            first_line = incident["message"].partition("\n")[0]
            lines.append(f"step {incident['step']}: {incident['kind']}: {first_line}")
        else:
            minor[incident["kind"]] += 1
    if minor:
        lines.append("also: " + ", ".join(f"{count} x {kind}" for kind, count in minor.items()))
    lines.append(
        f"step {status['step']}: verdict: {status['verdict']}"
        f" Of {status['steps_lost']} lost steps, {status['steps_made_up']} were made up."
    )
    indents: dict[str, Any] = {"initial_indent": "  ", "subsequent_indent": "      "}
    wrapped = (textwrap.fill(line, 100, break_on_hyphens=False, **indents) for line in lines)
    return "\n".join(["What the guard did:", *wrapped])
