"""One run, drawn from a seed: a task, an optimizer, a schedule, a length, and a fault or none."""

import hashlib
import json
import math
import random
import tempfile
from pathlib import Path

import torch
from torch import nn

from .tasks import DeepSpeech2OnAn4, Regression, ToyCtc

EPOCH = 100
SCHEDULES = {
    "constant": lambda done: 1.0,
    "warm-up": lambda done: min(0.1 + 6 * done, 1) / (1 + 9 * done**2) ** 0.25,
    "one-cycle": lambda done: 0.04 + 0.96 * max(min(done / 0.3, (1 - done) / 0.7), 0),
    "cosine": lambda done: 0.51 + 0.49 * math.cos(math.pi * min(done, 1)),
    "restarts": lambda done: 0.51 + 0.49 * math.cos(math.pi * (2.999 * done % 1)),
}
DATA = ["plain", "plain", "rare hard corpus", "harder later", "loss reweighted"]
# Each with the range of its size, which is drawn on a log scale, and of the steps that it lasts.
FAULTS = {
    "NaN weight": (1, 1, 1),
    "layer dies": (1, 1, 1),
    "layer scaled": (10, 1e4, 1),
    "weights scrambled": (1, 10, 1),
    "weights decay": (0.02, 0.1, 60),
    "rate surges": (30, 1000, 20),
    "rate stays high": (30, 100, 1),
    "loud cut": (100, 1e8, 1),
    "NaN input": (1, 1, 1),
    "gradient spikes": (1e3, 1e8, 6),
    "optimizer state": (1, 1, 1),
    "device fails": (1, 1, 30),
}


class Trial:
    """Without ``speech`` or ``scaled_adam``, a toy task or Adam takes their share of the seeds."""

    def __init__(self, seed, speech=None, scaled_adam=None):
        rng, self.seed = random.Random(seed), seed
        torch.manual_seed(seed)
        kind, toy = rng.random(), rng.choice([ToyCtc, ToyCtc, Regression])(rng)
        self.task = DeepSpeech2OnAn4(speech) if speech and kind < 0.06 else toy
        self.scaled_adam = scaled_adam if rng.random() < 0.35 else None
        self.lr = (0.04 if self.scaled_adam else self.task.adam_lr) * 2 ** rng.uniform(-1, 1)
        self.schedule, self.data = rng.choice(list(SCHEDULES)), rng.choice(DATA)
        self.steps = self.task.lengths[rng.randrange(6) % len(self.task.lengths)]
        self.fine_tunes, self.clips = rng.random() < 0.25, rng.random() < 0.3
        self.fault = rng.choice(list(FAULTS)) if rng.random() < 2 / 3 else None
        least, most, longest = FAULTS.get(self.fault, (1, 1, 1))
        self.size = least * (most / least) ** rng.random()
        self.lasts = longest if self.fault == "weights decay" else rng.randint(1, longest)
        self.at, self.layer = rng.randint(1, self.steps), rng.random()

    def describe(self):
        optimizer = "ScaledAdam" if self.scaled_adam else "Adam"
        keys = "seed lr schedule data steps fine_tunes clips fault size lasts at".split()  # noqa: SIM905
        drawn = {key: getattr(self, key) for key in keys}
        return {"task": type(self.task).__name__, "optimizer": optimizer, **drawn}

    def run(self, guarded, faulty=True):
        """Train, and return the held-out error and what the guard did."""
        from icefall_stability import Guard, GuardConfig, TrainingAborted

        self.drawn, self.faulty = 0, faulty
        model, optimizer = self._start()
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: self._rate(n))
        clip = 100.0 if self.clips and not self.scaled_adam else None
        params = {"base_lr": self.lr, "batch_idx_train": 0, "num_epochs": self.steps // EPOCH}
        with tempfile.TemporaryDirectory() as folder:
            options = {"exp_dir": folder, "params": params, "config": GuardConfig(clip_norm=clip)}
            guard = Guard(model, optimizer, scheduler, **options) if guarded else None
            stopped = False
            ends = TrainingAborted if guard else (RuntimeError, AssertionError)  # ScaledAdam's
            try:
                for epoch in range(1, params["num_epochs"] + 1):
                    params["cur_epoch"] = epoch
                    for batch in guard.batches(self) if guard else self:
                        params["batch_idx_train"] += 1
                        self._strike(model, optimizer, batch)
                        if guard:
                            guard.step(batch, self._loss)
                        else:
                            _stock_step(self._loss(model, batch), model, optimizer, clip)
                            scheduler.step()
            except ends:
                stopped = True
            path = Path(folder, "stability", "incidents.jsonl")
            lines = path.read_text().splitlines() if path.exists() else []
        error = self.task.error(model.eval())
        weights = b"".join(t.numpy().tobytes() for t in model.state_dict().values())
        return {
            "error": error if math.isfinite(error) else math.inf,
            "stopped": stopped,
            "drawn": self.drawn,
            "last_lr": guard.base_lr if guard else self.lr,
            "incidents": sorted({json.loads(line)["kind"] for line in lines}),
            "weights": hashlib.sha256(weights).hexdigest()[:16],
        }

    def __iter__(self):
        for _ in range(EPOCH):
            self.drawn += 1
            number, hardness = self.seed * 10**5 + self.drawn, 1.0
            if self.data == "rare hard corpus" and random.Random(number).random() < 0.05:
                hardness = 2.5
            elif self.data == "harder later" and self.drawn > self.steps / 2:
                hardness = 1.3
            yield self.task.batch(number, hardness)

    def _start(self):
        torch.manual_seed(self.seed)
        model = self.task.model()
        if self.fine_tunes:  # from a model that has converged on easier data
            optimizer = torch.optim.Adam(model.parameters(), self.task.adam_lr)
            for n in range(250):
                batch = self.task.batch(2**29 + n, hardness=0.7)
                _stock_step(self.task.loss(model, batch), model, optimizer, None)
        if self.scaled_adam:
            return model, self.scaled_adam(model.named_parameters(), self.lr, clipping_scale=2.0)
        return model, torch.optim.Adam(model.parameters(), self.lr)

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
        if self.fault == "NaN weight":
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
        elif self.fault == "optimizer state":
            for state in optimizer.state.values():
                state.get("exp_avg_sq", torch.zeros(1)).fill_(math.inf)


def _stock_step(loss, model, optimizer, clip):
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(model.parameters(), clip)
    optimizer.step()
    optimizer.zero_grad()
