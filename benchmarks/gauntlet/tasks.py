"""Three small tasks. Each has a model, endless batches, a loss, and a held-out error in percent."""

from types import SimpleNamespace

import kaldialign
import torch
from torch import nn

BATCH = 8


def as_batch(number, inputs, frames, **more):
    cuts = [SimpleNamespace(id=f"{number}-{row}", duration=1.0) for row in range(len(inputs))]
    return {"inputs": inputs, "supervisions": {"num_frames": frames, "cut": cuts, **more}}


def token_errors(log_probs, lengths, references):
    best = log_probs.argmax(-1)
    heard = [[t for t in b[:n].unique_consecutive().tolist() if t] for b, n in zip(best, lengths)]
    wrong = sum(kaldialign.edit_distance(r, h)["total"] for r, h in zip(references, heard))
    return 100 * wrong / sum(map(len, references))


class ToyCtc:
    """Each token is three noisy frames of its template, and one of silence."""

    lengths, adam_lr = (400, 600, 900), 4e-3

    def __init__(self, rng):
        self.templates = torch.randn(12, 16)
        self.noise, self.batch_norm = rng.uniform(0.6, 1.3), rng.random() < 0.5

    def model(self):
        norm = nn.BatchNorm1d(32) if self.batch_norm else nn.Identity()
        layers = [nn.Conv1d(16, 32, 3, padding=1), norm, nn.ReLU(), nn.Conv1d(32, 32, 1), nn.ReLU()]
        return nn.Sequential(*layers, nn.Conv1d(32, 12, 1))

    def batch(self, number, hardness=1.0, size=BATCH):
        generator, count = torch.Generator().manual_seed(number), 4 + number % 4
        tokens = torch.randint(1, 12, (size, count), generator=generator)
        clean = self.templates[(tokens[..., None] * torch.tensor([1, 1, 1, 0])).flatten(1)]
        inputs = clean + self.noise * hardness * torch.randn(clean.shape, generator=generator)
        return as_batch(number, inputs, torch.full([size], 4 * count), tokens=tokens)

    def shift_targets(self, batch):
        batch["supervisions"]["tokens"] = batch["supervisions"]["tokens"].roll(1, 0)

    def move_to_new_corpus(self, batch):
        """Another microphone gives a few features an offset, in every other cut."""
        batch["inputs"][::2, :, :2] += 3.0

    def _log_probs(self, model, batch):
        return model(batch["inputs"].transpose(1, 2)).transpose(1, 2).log_softmax(-1)

    def loss(self, model, batch):
        tokens, frames = (batch["supervisions"][key] for key in ("tokens", "num_frames"))
        log_probs = self._log_probs(model, batch).transpose(0, 1)
        counts = torch.full_like(frames, tokens.shape[1])
        return nn.functional.ctc_loss(log_probs, tokens, frames, counts, reduction="sum")

    @torch.no_grad()
    def error(self, model):
        batch = self.batch(2**30 + 3, size=300)
        tokens, frames = (batch["supervisions"][key] for key in ("tokens", "num_frames"))
        return token_errors(self._log_probs(model, batch), frames, tokens.tolist())


class Regression:
    """A random network is the teacher. The error is a share of the targets' variance."""

    lengths, adam_lr = (400, 800, 1200), 5e-3

    def __init__(self, rng):
        self.inner, self.outer = torch.randn(8, 6) / 2, torch.randn(6, 1)
        self.noise = rng.uniform(0.05, 0.5)

    def model(self, width=32):
        return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 1))

    def batch(self, number, hardness=1.0, size=BATCH):
        generator = torch.Generator().manual_seed(number)
        inputs = torch.randn(size, 20, 8, generator=generator)
        noise = self.noise * hardness * torch.randn(size, 20, 1, generator=generator)
        targets = self._teacher(inputs) + noise
        return as_batch(number, inputs, torch.full([size], 20), targets=targets)

    def shift_targets(self, batch):
        batch["supervisions"]["targets"] = batch["supervisions"]["targets"].roll(1, 0)

    def move_to_new_corpus(self, batch):
        """The same teacher, on inputs of a wider range."""
        about, narrow = batch["supervisions"], batch["inputs"]
        batch["inputs"] = 2 * narrow
        about["targets"] += self._teacher(batch["inputs"]) - self._teacher(narrow)

    def _teacher(self, inputs):
        return (inputs @ self.inner).tanh() @ self.outer

    def loss(self, model, batch):
        return (model(batch["inputs"]) - batch["supervisions"]["targets"]).square().sum()

    @torch.no_grad()
    def error(self, model):
        batch = self.batch(2**30, size=300)
        targets = batch["supervisions"]["targets"]
        return float(100 * self.loss(model, batch) / targets.numel() / targets.var())


class DeepSpeech2OnAn4:
    """The recipe's model at its smallest, on AN4's utterances of up to two seconds."""

    lengths, adam_lr = (600,), 5e-3

    def __init__(self, speech):
        from icefall_stability.recipe.losses import Loss

        self.speech, self._loss = speech, Loss("ctc", speech.tokenizer)
        self.train, *held_out = ([c for c in s if c.duration <= 2] for s in speech.cuts.values())
        self.held_out = sum(held_out, [])

    def model(self):
        from icefall_stability.recipe.ds2 import DeepSpeech2

        return DeepSpeech2(self.speech.tokenizer.get_piece_size(), 4, 64, 1, "lstm")

    def batch(self, number, hardness=1.0):
        generator = torch.Generator().manual_seed(number)
        rows = torch.randperm(len(self.train), generator=generator)[:BATCH]
        batch = self.speech.batch([self.train[row] for row in rows])
        batch["inputs"] += hardness * 0.5 * torch.randn(batch["inputs"].shape, generator=generator)
        batch["supervisions"]["cut"] = as_batch(number, rows, None)["supervisions"]["cut"]
        return batch

    def shift_targets(self, batch):
        texts = batch["supervisions"]["text"]
        batch["supervisions"]["text"] = texts[1:] + texts[:1]

    def move_to_new_corpus(self, batch):
        batch["inputs"][::2, :, :10] += 3.0

    def loss(self, model, batch):
        return self._loss(model, batch)[0]

    @torch.no_grad()
    def error(self, model):
        from icefall_stability.recipe.losses import model_inputs

        batch = self.speech.batch(self.held_out)
        texts = self.speech.tokenizer.encode(batch["supervisions"]["text"])
        return token_errors(*model(*model_inputs(model, batch)), texts)
