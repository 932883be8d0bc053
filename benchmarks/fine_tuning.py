"""Fine-tune the top of a pretrained wav2vec2 on AN4 at several rates, with nothing injected.

It needs ``pip install transformers``, and downloads facebook/wav2vec2-base-960h.
"""

import argparse
import copy
import logging
import random
import tempfile
from pathlib import Path

import kaldialign
import soundfile
import torch
from torch import nn
from transformers import AutoTokenizer, Wav2Vec2ForCTC

from icefall_stability import Guard, TrainingAborted

MODEL = "facebook/wav2vec2-base-960h"
EPOCHS, EPOCH, BATCH = 4, 50, 3
LONGEST = 2.2
"""Seconds."""


class Head(nn.Module):
    """The last transformer layer and the output layer. All below them is frozen."""

    def __init__(self, pretrained):
        super().__init__()
        self.layer = copy.deepcopy(pretrained.wav2vec2.encoder.layers[-1])
        self.output = copy.deepcopy(pretrained.lm_head)

    def forward(self, hidden):
        hidden = self.layer(hidden)
        return self.output(hidden[0] if isinstance(hidden, tuple) else hidden).log_softmax(-1)


class Task:
    def __init__(self, an4):
        self.pretrained = Wav2Vec2ForCTC.from_pretrained(MODEL).eval()
        self.ids = AutoTokenizer.from_pretrained(MODEL).get_vocab()
        self.train = self._encode(an4 / "train-clean-5", most=200)
        self.test = self._encode(an4 / "test-clean", most=45)

    @torch.no_grad()
    def _encode(self, part, most):
        utterances = []
        for listing in sorted(part.rglob("*.trans.txt")):
            for line in listing.read_text().splitlines():
                name, text = line.split(" ", 1)
                audio, rate = soundfile.read(listing.with_name(f"{name}.flac"), dtype="float32")
                if len(audio) <= LONGEST * rate and len(utterances) < most:
                    audio = torch.tensor((audio - audio.mean()) / audio.std())
                    layers = self.pretrained.wav2vec2(audio[None], output_hidden_states=True)
                    utterances.append((layers.hidden_states[-2][0], text))
        return utterances

    def batch(self, rng):
        hidden, texts = zip(*rng.sample(self.train, BATCH))
        about = {"text": list(texts), "num_frames": torch.tensor([len(h) for h in hidden])}
        return {"inputs": nn.utils.rnn.pad_sequence(hidden, True), "supervisions": about}

    def loss(self, model, batch):
        texts, frames = (batch["supervisions"][key] for key in ("text", "num_frames"))
        targets = torch.tensor([self.ids[c] for text in texts for c in text.replace(" ", "|")])
        counts = torch.tensor([len(text) for text in texts])
        log_probs = model(batch["inputs"]).transpose(0, 1)
        return nn.functional.ctc_loss(log_probs, targets, frames, counts, reduction="sum")

    @torch.no_grad()
    def wer(self, model):
        letters, wrong, words = {n: letter for letter, n in self.ids.items()}, 0, 0
        for hidden, text in self.test:
            best = model.eval()(hidden[None])[0].argmax(-1).unique_consecutive().tolist()
            heard = "".join(letters[n] for n in best if n).replace("|", " ").split()
            wrong += kaldialign.edit_distance(text.split(), heard)["total"]
            words += len(text.split())
        return 100 * wrong / words


def fine_tune(task, lr, seed, guarded):
    """The WER, and what the guard did."""
    torch.manual_seed(seed)
    rng, model = random.Random(seed), Head(task.pretrained).train()
    optimizer = torch.optim.Adam(model.parameters(), lr)
    if not guarded:
        for _ in range(EPOCHS * EPOCH):
            task.loss(model, task.batch(rng)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return f"{task.wer(model):.1f}"
    params, ending = {"base_lr": lr, "batch_idx_train": 0, "num_epochs": EPOCHS}, "finished"
    with tempfile.TemporaryDirectory() as folder:
        guard = Guard(model, optimizer, exp_dir=folder, params=params)
        try:
            for epoch in range(1, EPOCHS + 1):
                params["cur_epoch"] = epoch
                for _ in guard.batches(range(EPOCH)):
                    params["batch_idx_train"] += 1
                    guard.step(task.batch(rng), task.loss)
        except TrainingAborted:
            ending = "stopped"
    return f"{task.wer(model):.1f} ({ending}, {guard.rollbacks} rollbacks, at {guard.base_lr:.2g})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("an4", type=Path, help="AN4 in LibriSpeech's layout")
    parser.add_argument("--rates", type=float, nargs="+", default=[1e-4, 1e-3, 3e-3])
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    task = Task(args.an4)
    print(f"As it comes: {task.wer(Head(task.pretrained)):.1f}% WER\n")
    print("| Rate | Seed | Stock | Guarded |\n|--:|--:|--:|---|")
    for lr in args.rates:
        for seed in args.seeds:
            stock, guarded = (fine_tune(task, lr, seed, guarded) for guarded in (False, True))
            print(f"| {lr:g} | {seed} | {stock} | {guarded} |", flush=True)


if __name__ == "__main__":
    main()
