"""AN4 in memory, and one small DeepSpeech2 trained by the stock loop or by the guard."""

import argparse
import functools
import json
import logging
import math
import os
import random
import tempfile
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import kaldialign
import torch
from lhotse import CutSet, load_manifest
from lhotse.dataset import SpecAugment
from torch.utils.data import DataLoader, Dataset

from icefall_stability import (
    BatchShuffleSampler,
    Guard,
    GuardConfig,
    StableBucketingSampler,
    check_grad_scale,
)
from icefall_stability.recipe.corpus import Corpus
from icefall_stability.recipe.ds2 import DeepSpeech2
from icefall_stability.recipe.losses import Loss, model_inputs
from icefall_stability.recipe.prepare import prepare
from icefall_stability.recipe.tokens import load_tokenizer


def arguments(description, **more):
    """The flags that all benchmarks on AN4 share; ``more`` are further ones with defaults."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("an4", type=Path, help="AN4 in LibriSpeech's layout")
    parser.add_argument("--work-dir", type=Path, default=Path("build/an4"), help="for features")
    parser.add_argument("--jobs", type=int, default=2, help="runs side by side")
    for name, default in more.items():
        parser.add_argument("--" + name.replace("_", "-"), type=type(default), default=default)
    args = parser.parse_args()
    if "RANK" not in os.environ:
        prepare(args.work_dir, args.an4, vocab_size=0, speed_perturb=False)
    return args


def side_by_side(function, cases, args):
    """``function(speech, *case)`` for each case, in order, one thread a process."""
    with ProcessPoolExecutor(args.jobs, torch.multiprocessing.get_context("spawn")) as pool:
        yield from pool.map(functools.partial(_one, function, args.work_dir), cases)


def _one(function, work_dir, case):
    return function(load(work_dir), *case)


@functools.cache
def load(work_dir):
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    return Speech(Corpus.load(work_dir))


class Speech:
    def __init__(self, corpus):
        self.tokenizer = load_tokenizer(corpus.tokenizer)
        self.cuts = {
            role: CutSet.from_cuts(load_manifest(corpus.manifest(corpus.names(role)[0])))
            for role in ("train", "dev", "test")
        }
        self.features = {
            cut.id: torch.tensor(cut.load_features()) for cuts in self.cuts.values() for cut in cuts
        }

    def batch(self, cuts):
        cuts = sorted(cuts, key=lambda cut: -cut.duration)
        rows = [self.features[cut.id] for cut in cuts]
        supervisions = {
            "text": [cut.supervisions[0].text for cut in cuts],
            "sequence_idx": torch.arange(len(cuts)),
            "start_frame": torch.zeros(len(cuts), dtype=torch.long),
            "num_frames": torch.tensor([len(row) for row in rows]),
            "cut": cuts,
        }
        inputs = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        return {"inputs": inputs, "supervisions": supervisions}


class Batches(Dataset):
    def __init__(self, speech, augment):
        self.speech = speech
        self.masks = SpecAugment(None, 2, 15, 10, 20) if augment else lambda inputs: inputs

    def __getitem__(self, cuts):
        batch = self.speech.batch(cuts)
        return {**batch, "inputs": self.masks(batch["inputs"])}


@dataclass(frozen=True)
class Setup:
    rnn: str = "lstm"
    channels: int = 8
    hidden: int = 128
    lr: float = 3e-3
    schedule: str = "cosine"
    """From the full rate down to zero; or "one-cycle"; or "anneal", by 1.1 an epoch."""
    epochs: int = 20
    batch: int = 16
    sampler: str = "bucketing"
    sortagrad: bool = False
    clip: object = 5.0
    augment: bool = True
    amp: object = None
    seed: int = 0


class Training:
    """One run, with Adam."""

    def __init__(self, speech, setup, guarded, **config):
        self.speech, self.setup = speech, setup
        torch.manual_seed(setup.seed)
        random.seed(setup.seed)
        tokens = speech.tokenizer.get_piece_size()
        self.model = DeepSpeech2(tokens, setup.channels, setup.hidden, 2, setup.rnn)
        self.loss = Loss("ctc", speech.tokenizer)
        self.sampler = self._sampler()
        self.reset_optimizer()
        self.scaler = torch.amp.GradScaler("cpu", 1.0, enabled=setup.amp == torch.float16)
        self.params = {"base_lr": setup.lr, "batch_idx_train": 0, "num_epochs": setup.epochs}
        self.folder, self.guard = tempfile.TemporaryDirectory(), None
        if guarded:
            self.guard = Guard(
                *(self.model, self.optimizer, self.scheduler, self.scaler),
                exp_dir=self.folder.name,
                params=self.params,
                amp_dtype=setup.amp,
                config=GuardConfig(clip_norm=setup.clip, **config),
            )

    def _sampler(self):
        setup, cuts = self.setup, self.speech.cuts["train"]
        shared = {"sortagrad": setup.sortagrad, "seed": setup.seed, "world_size": 1, "rank": 0}
        if setup.sampler != "bucketing":
            return BatchShuffleSampler(cuts, setup.batch, setup.sampler, **shared)
        seconds = setup.batch * sum(cut.duration for cut in cuts) / len(cuts)
        return StableBucketingSampler(cuts, max_duration=seconds, shuffle=True, **shared)

    def reset_optimizer(self):
        setup, schedulers = self.setup, torch.optim.lr_scheduler
        self.optimizer = torch.optim.Adam(self.model.parameters(), setup.lr)
        per_epoch = self.sampler.num_batches
        steps = setup.epochs * (per_epoch + 2)
        if setup.schedule == "one-cycle":
            self.scheduler = schedulers.OneCycleLR(self.optimizer, setup.lr, steps)
        elif setup.schedule == "anneal":
            self.scheduler = schedulers.StepLR(self.optimizer, per_epoch, 1 / 1.1)
        else:
            self.scheduler = schedulers.CosineAnnealingLR(self.optimizer, steps)

    def batches(self, epochs=None):
        """Yields (epoch, number in the epoch, batch), with those that the guard makes up."""
        dataset = Batches(self.speech, self.setup.augment)
        # With a generator of its own, the loader takes no draw from SpecAugment's.
        loader = DataLoader(dataset, None, sampler=self.sampler, generator=torch.Generator())
        for epoch in epochs or range(self.setup.epochs):
            self.params["cur_epoch"] = epoch + 1
            self.sampler.set_epoch(epoch)
            for number, batch in enumerate(self.guard.batches(loader) if self.guard else loader):
                yield epoch, number, batch

    def step(self, batch, loss_fn=None, model=None):
        """Returns (loss a frame, gradient norm); NaN for a step that was not applied."""
        loss_fn = loss_fn or self.loss
        self.params["batch_idx_train"] += 1
        if self.guard:
            step = self.guard.step(batch, loss_fn)
            info, norm = step.info, step.grad_norm
        else:
            amp = self.setup.amp
            with torch.autocast("cpu", amp or torch.bfloat16, enabled=amp is not None):
                loss, info = loss_fn(model or self.model, batch)
            self.scaler.scale(loss).backward()
            self.scaler.unscale_(self.optimizer)
            norm = float(torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.setup.clip))
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.scheduler.step()
            self.optimizer.zero_grad()
        check_grad_scale(self.scaler, self.params["batch_idx_train"])
        return (info["loss"] / info["frames"] if info else math.nan), norm

    def is_dead(self):
        return not all(value.isfinite().all() for value in self.model.state_dict().values())

    def updates(self):
        """Those that the present weights have had."""
        return max(int(state["step"]) for state in self.optimizer.state.values())

    def incidents(self):
        path = Path(self.folder.name, "stability", "incidents.jsonl")
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def kinds(self):
        return dict(Counter(incident["kind"] for incident in self.incidents()))

    @torch.no_grad()
    def score(self, role):
        """(loss a frame, WER in percent) on the dev or the test set."""
        self.model.eval()
        batch = self.speech.batch(self.speech.cuts[role])
        info = self.loss(self.model, batch)[1]
        log_probs, lengths = self.model(*model_inputs(self.model, batch))
        self.model.train()
        errors = words = 0
        for text, best, n in zip(batch["supervisions"]["text"], log_probs.argmax(-1), lengths):
            heard = self.speech.tokenizer.decode(
                [t for t in best[:n].unique_consecutive().tolist() if t]
            )
            errors += kaldialign.edit_distance(text.split(), heard.split())["total"]
            words += len(text.split())
        return info["loss"] / info["frames"], 100 * errors / words
