"""AN4's utterances of up to two seconds, spelt in letters."""

import itertools
import math
import random
import string
import sys

import kaldialign
import soundfile
import torch
from lhotse import Fbank, FbankConfig

from .model import MEL_BINS

TOKENS = "_ " + string.ascii_uppercase  # the first is CTC's blank
LONGEST_FRAMES = 200
BATCHES_AN_EPOCH, CUTS_A_BATCH = 33, 8


def train_and_test(an4):
    train, test = _read(an4 / "train-clean-5"), _read(an4 / "dev-clean-2", an4 / "test-clean")
    if not (train and test):
        sys.exit(f"{an4} lacks train-clean-5, or dev-clean-2 and test-clean.")
    return train, test


def _read(*folders):
    """(features, text) of each utterance that is short, and has frames enough for CTC."""
    fbank, utterances = Fbank(FbankConfig(num_mel_bins=MEL_BINS)), []
    for listing in sorted(path for folder in folders for path in folder.rglob("*.trans.txt")):
        for line in listing.read_text().splitlines():
            name, text = line.split(" ", 1)
            samples, rate = soundfile.read(listing.with_name(name + ".flac"), dtype="float32")
            features = torch.as_tensor(fbank.extract(samples[None], rate))
            needed = len(text) + sum(a == b for a, b in zip(text, text[1:]))
            subsampled = ((len(features) - 7) // 2 + 1) // 2
            if len(features) <= LONGEST_FRAMES and subsampled >= needed + 2:
                utterances.append((features, text))
    return utterances


def collate(utterances):
    rows, texts = zip(*sorted(utterances, key=lambda utterance: -len(utterance[0])))
    return {
        "inputs": torch.nn.utils.rnn.pad_sequence(rows, True, math.log(1e-10)),
        "supervisions": {"text": list(texts), "num_frames": torch.tensor(list(map(len, rows)))},
    }


class Loader:
    """Batches of like length, in a new order at each pass."""

    def __init__(self, utterances, seed):
        self.utterances, self.seed, self.drawn = utterances, seed, 0

    def __iter__(self):
        rng = random.Random(self.seed * 10**6 + self.drawn)
        chosen = rng.sample(self.utterances, BATCHES_AN_EPOCH * CUTS_A_BATCH)
        chosen.sort(key=lambda utterance: len(utterance[0]) + rng.uniform(0, 20))
        for number in rng.sample(range(BATCHES_AN_EPOCH), BATCHES_AN_EPOCH):
            self.drawn += 1
            yield collate(chosen[number * CUTS_A_BATCH : (number + 1) * CUTS_A_BATCH])


def ctc_loss(model, batch):
    texts = batch["supervisions"]["text"]
    log_probs, lengths = model(batch["inputs"], batch["supervisions"]["num_frames"])
    targets = torch.tensor([TOKENS.index(letter) for text in texts for letter in text])
    loss = torch.nn.functional.ctc_loss(
        log_probs, targets, lengths, torch.tensor(list(map(len, texts))), reduction="sum"
    )
    return loss, {"loss": loss.item(), "frames": int(lengths.sum())}


@torch.no_grad()
def character_error_rate(model, utterances):
    """In percent, by greedy search in fp32."""
    batch = collate(utterances)
    texts = batch["supervisions"]["text"]
    log_probs, lengths = model.eval()(batch["inputs"], batch["supervisions"]["num_frames"])
    errors = 0
    for text, path, length in zip(texts, log_probs.argmax(-1).T.tolist(), lengths):
        heard = [TOKENS[token] for token, _ in itertools.groupby(path[:length]) if token]
        errors += kaldialign.edit_distance(list(text), heard)["total"]
    return 100 * errors / sum(map(len, texts))
