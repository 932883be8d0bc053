"""One run, drawn from a seed: a task, an optimizer, a schedule, a length, and a fault or none."""

import hashlib
import json
import math
import os
import random
import signal
import tempfile
from pathlib import Path

import torch
from torch import nn

from .tasks import DeepSpeech2OnAn4, Regression, ToyCtc

EPOCH = 100
LONG_RUN = 20_000
SCHEDULES = {
    "constant": lambda done: 1.0,
    "warm-up": lambda done: min(0.1 + 6 * done, 1) / (1 + 9 * done**2) ** 0.25,
    "one-cycle": lambda done: 0.04 + 0.96 * max(min(done / 0.3, (1 - done) / 0.7), 0),
    "cosine": lambda done: 0.51 + 0.49 * math.cos(math.pi * min(done, 1)),
    "restarts": lambda done: 0.51 + 0.49 * math.cos(math.pi * (2.999 * done % 1)),
}
DATA = ["plain", "plain", "rare hard corpus", "harder later", "loss reweighted", "new corpus"]
# Each with the range of its size, which is drawn on a log scale, and of the steps that it lasts.
FAULTS = {
    "NaN weight": (1, 1, 1, 1),
    "layer dies": (1, 1, 1, 1),
    "layer scaled": (10, 1e4, 1, 1),
    "weights scrambled": (1, 10, 1, 1),
    "weights decay": (0.02, 0.1, 60, 60),
    "rate surges": (30, 1000, 1, 20),
    "rate stays high": (30, 100, 1, 1),
    "loud cut": (100, 1e8, 1, 1),
    "NaN input": (1, 1, 1, 1),
    "gradient spikes": (1e3, 1e8, 1, 6),
    "optimizer state": (1, 1, 1, 1),
    "device fails": (1, 1, 1, 30),
    "shifted targets": (1, 1, 20, 70),
    "other features": (1, 1, 20, 70),
    "flaky host": (60, 150, 200, 500),  # a NaN weight once in so many steps
}


class Trial:
    """Without ``speech`` or ``scaled_adam``, a toy task or Adam takes their share of the seeds."""

    def __init__(self, seed, speech=None, scaled_adam=None):
        rng, self.seed = random.Random(seed), seed
        torch.manual_seed(seed)
        kind, toy = rng.random(), rng.choice([ToyCtc, ToyCtc, Regression])(rng)
        self.task = DeepSpeech2OnAn4(speech) if speech and kind < 0.03 else toy
        self.scaled_adam = scaled_adam if rng.random() < 0.35 else None
        self.lr = (0.04 if self.scaled_adam else self.task.adam_lr) * 2 ** rng.uniform(-1, 1)
        self.schedule, self.data = rng.choice(list(SCHEDULES)), rng.choice(DATA)
        self.steps = self.task.lengths[rng.randrange(6) % len(self.task.lengths)]
        self.steps = LONG_RUN if kind > 0.99 else self.steps
        self.fine_tunes, self.clips = rng.random() < 0.25, rng.random() < 0.3
        self.fault = rng.choice(list(FAULTS)) if rng.random() < 2 / 3 else None
        least, most, shortest, longest = FAULTS.get(self.fault, (1, 1, 1, 1))
        self.size = least * (most / least) ** rng.random()
        self.lasts = rng.randint(shortest, longest)
        self.at, self.layer = rng.randint(1, self.steps), rng.random()
        self.validates = rng.random() < 0.5
        self.preempted_at = rng.randint(1, self.steps) if rng.random() < 0.3 else None

    def describe(self):
        optimizer = "ScaledAdam" if self.scaled_adam else "Adam"
        keys = ("seed", "lr", "schedule", "data", "steps", "fine_tunes", "clips")
        keys += ("fault", "size", "lasts", "at", "preempted_at")
        drawn = {key: getattr(self, key) for key in keys}
        return {"task": type(self.task).__name__, "optimizer": optimizer, **drawn}

    def run(self, guarded, faulty=True, reordered=False):
        """Train, and return the held-out error and what the guard did.

        A ``reordered`` run gets other batches from the fault's step on, as after any rollback.
        """
        self.drawn, self.faulty, self.began_at_step, self.last_lr = 0, faulty, None, self.lr
        self.reordered = reordered
        with tempfile.TemporaryDirectory() as folder:
            if guarded:
                model, stopped = self._run_guarded(folder)
            else:
                model, stopped = self._run_stock()
            path = Path(folder, "stability", "incidents.jsonl")
            incidents = list(
                map(json.loads, path.read_text().splitlines() if path.exists() else [])
            )
        error = self.task.error(model.eval())
        weights = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
        return {
            "error": error if math.isfinite(error) else math.inf,
            "stopped": stopped,
            "drawn": self.drawn,
            "last_lr": self.last_lr,
            "incidents": sorted({incident["kind"] for incident in incidents} - {"preempted"}),
            "began_at_step": self.began_at_step,
            "went_back_to": [i["to_step"] for i in incidents if i["kind"] == "rollback"],
            "weights": hashlib.sha256(weights).hexdigest()[:16],
        }

    def _run_stock(self):
        model, optimizer, scheduler = self._start()
        try:
            for _ in range(self.steps // EPOCH):
                for _ in range(EPOCH):
                    batch = self._next_batch()
                    self._strike(model, optimizer, batch)
                    _stock_step(self._loss(model, batch), model, optimizer, self._clip())
                    scheduler.step()
        except (RuntimeError, AssertionError):  # ScaledAdam's
            return model, True
        return model, False

    def _run_guarded(self, folder):
        """After a pre-emption, the same job starts again."""
        from icefall_stability import Guard, GuardConfig, TrainingAborted

        model, optimizer, scheduler = self._start()
        epochs = self.steps // EPOCH
        params = {"base_lr": self.lr, "batch_idx_train": 0, "start_epoch": 1, "num_epochs": epochs}
        config = GuardConfig(clip_norm=self._clip())
        guard = Guard(model, optimizer, scheduler, exp_dir=folder, params=params, config=config)
        guard.resume_unfinished()
        dev = [self.task.batch(2**28 + n) for n in range(2)]
        try:
            for epoch in range(params["start_epoch"], epochs + 1):
                params["cur_epoch"] = epoch
                for _ in guard.batches(range(EPOCH)):
                    batch = self._next_batch()
                    params["batch_idx_train"] += 1
                    if self.drawn == self.at:
                        self.began_at_step = params["batch_idx_train"]
                    self._strike(model, optimizer, batch)
                    guard.step(batch, self._loss)
                    if self.drawn == self.preempted_at:
                        os.kill(os.getpid(), signal.SIGTERM)
                if self.validates:
                    model.eval()
                    guard.validate(dev, self.task.loss)
                    model.train()
        except SystemExit:
            return self._run_guarded(folder)
        except TrainingAborted:
            return model, True
        finally:
            self.last_lr = min(self.last_lr, guard.base_lr)
        return model, False

    def _next_batch(self):
        self.drawn += 1
        number, hardness = self.seed * 10**5 + self.drawn, 1.0
        if self.reordered and self.drawn >= self.at:
            number += LONG_RUN
        if self.data == "rare hard corpus" and random.Random(number).random() < 0.05:
            hardness = 2.5
        elif self.data == "harder later" and self.drawn > self.steps / 2:
            hardness = 1.3
        batch = self.task.batch(number, hardness)
        if self.data == "new corpus" and self.drawn > self.steps / 2:
            self.task.move_to_new_corpus(batch)
        return batch

    def _clip(self):
        return 100.0 if self.clips and not self.scaled_adam else None

    def _start(self):
        torch.manual_seed(self.seed)
        model = self.task.model()
        if self.fine_tunes:  # from a model that has converged on easier data
            optimizer = torch.optim.Adam(model.parameters(), self.task.adam_lr)
            for n in range(250):
                batch = self.task.batch(2**29 + n, hardness=0.7)
                _stock_step(self.task.loss(model, batch), model, optimizer, None)
        if self.scaled_adam:
            optimizer = self.scaled_adam(model.named_parameters(), self.lr, clipping_scale=2.0)
        else:
            optimizer = torch.optim.Adam(model.parameters(), self.lr)
        return (
            model,
            optimizer,
            torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: self._rate(n)),
        )

    def _is_on(self, fault):
        return self.faulty and self.fault == fault and 0 <= self.drawn - self.at < self.lasts

    def _rate(self, updates):
        # A fault in the schedule comes back after a rollback. The others pass.
        stays = self.faulty and self.fault == "rate stays high" and updates >= self.at
        factor = self.size if stays or self._is_on("rate surges") else 1
        return SCHEDULES[self.schedule](updates / self.steps) * factor

    def _loss(self, model, batch):
        weight = 4 if self.data == "loss reweighted" and self.drawn > self.steps / 3 else 1
        if self._is_on("gradient spikes"):
            weight *= self.size
        return self.task.loss(model, batch) * (math.nan if self._is_on("device fails") else weight)

    @torch.no_grad()
    def _strike(self, model, optimizer, batch):
        if not self._is_on(self.fault):
            return
        matrices = [p for p in model.parameters() if p.dim() > 1]
        weight = matrices[int(self.layer * len(matrices))]
        is_flaky = self.fault == "flaky host" and (self.drawn - self.at) % int(self.size) == 0
        if self.fault == "NaN weight" or is_flaky:
            weight.view(-1)[0] = math.nan
        elif self.fault == "layer dies":  # the last bias before the first nonlinearity
            norms = [m for m in model.modules() if isinstance(m, (nn.BatchNorm1d, nn.BatchNorm2d))]
            (norms[0] if norms else model[0]).bias.fill_(-100)
        elif self.fault == "layer scaled":
            weight *= self.size
        elif self.fault == "weights scrambled":
            noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(self.seed))
            weight += self.size * weight.std() * noise
        elif self.fault == "weights decay":
            for matrix in matrices:
                matrix *= 1 - self.size
        elif self.fault in ("loud cut", "NaN input"):
            batch["inputs"][0] *= self.size if self.fault == "loud cut" else math.nan
        elif self.fault == "shifted targets":
            self.task.shift_targets(batch)
        elif self.fault == "other features":
            batch["inputs"] = batch["inputs"].flip(2)
        elif self.fault == "optimizer state":
            for state in optimizer.state.values():
                state.get("exp_avg_sq", torch.zeros(1)).fill_(math.inf)


def _stock_step(loss, model, optimizer, clip):
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    optimizer.zero_grad()
