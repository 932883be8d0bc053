"""A corpus of tones, one pitch a letter, that a very small model learns in seconds."""

import os
import random
import sys
from pathlib import Path

import numpy as np
import soundfile
import torch

from icefall_stability.recipe.parts import read_parts
from icefall_stability.recipe.sources import Commands
from icefall_stability.testing import Fault

ROOT = Path(__file__).resolve().parents[2]
COMMAND = [sys.executable, "-m", "icefall_stability"]
ENV = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
SMALL = {"conv_channels": 4, "hidden_size": 24, "num_layers": 1, "max_duration": 4.0}
QUICK = {**SMALL, "tensorboard": False}

_PITCHES = {"A": 400, "B": 1000, "C": 2500}


class Interrupt(Fault):
    def apply(self, batch, loss_fn):
        raise KeyboardInterrupt


def tones(text, rate=16000):
    time = np.arange(int(0.16 * rate)) / rate
    gap = np.zeros(int(0.12 * rate))
    pieces = [np.r_[gap, 0.3 * np.sin(2 * np.pi * _PITCHES[word] * time)] for word in text.split()]
    audio = np.concatenate([*pieces, gap])
    return audio + np.random.default_rng(len(audio)).normal(0, 0.003, len(audio))


def write_corpus(root, train=12, dev=6, test=6):
    rng = random.Random(0)
    counts = {"train-tones": train, "dev-tones": dev, "test-tones": test}
    for speaker, (part, count) in enumerate(counts.items(), start=1):
        if count:
            chapter = root / part / str(speaker) / "7"
            chapter.mkdir(parents=True)
            texts = {
                f"{speaker}-7-{index:04d}": " ".join(rng.choices("ABC", k=rng.randint(2, 4)))
                for index in range(count)
            }
            for name, text in texts.items():
                soundfile.write(chapter / f"{name}.flac", tones(text), 16000)
            lines = "".join(f"{name} {text}\n" for name, text in texts.items())
            (chapter / f"{speaker}-7.trans.txt").write_text(lines)
    return root


def read_corpus(root):
    return read_parts(root, Commands(allowed=False, output_dir=root))


def write_noise(root):
    """MUSAN's layout, with one recording shorter than any cut and one at another rate."""
    for folder, seconds, rate in (("noise/free-sound", 0.55, 16000), ("music/fma", 12, 8000)):
        (root / folder).mkdir(parents=True)
        noise = np.random.default_rng(0).normal(0, 0.1, int(seconds * rate))
        soundfile.write(root / folder / "0000.wav", noise, rate)
    return root


def as_flags(settings):
    return [str(w) for k, v in settings.items() for w in ("--" + k.replace("_", "-"), v)]


def load(path):
    return torch.load(path, map_location="cpu", weights_only=False)


def same_weights(first, second):
    first, second = load(first)["model"], load(second)["model"]
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def log_of(exp_dir):
    return "".join(path.read_text() for path in sorted((exp_dir / "log").iterdir()))


def assert_onnx_agrees(path, model):
    """On batches of other sizes and lengths than the one that was traced."""
    import onnxruntime

    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    torch.manual_seed(0)
    for lengths in map(torch.tensor, ([10], [23], [100], [301, 58, 202], [4503])):
        x = torch.randn(len(lengths), lengths.max(), 80) - 8
        theirs, counts = session.run(None, {"x": x.numpy(), "x_lens": lengths.numpy()})
        with torch.no_grad():
            ours, our_counts = model.eval()(x, lengths)
        assert counts.tolist() == our_counts.tolist()
        for row, count in enumerate(counts):
            np.testing.assert_allclose(theirs[row, :count], ours[row, :count], atol=2e-3)
