"""Small lhotse cuts."""

import math
import random

from lhotse import Features, MonoCut, SupervisionSegment
from lhotse.utils import compute_num_frames

WORDS = ["THE", "QUICK", "BROWN", "FOX", "JUMPS", "OVER", "A", "LAZY", "DOG", "LOOKS", "SEEN"]


def make_cut(name, seconds=5.0, *texts, speaker=None, num_features=80):
    """One supervision for each text, one after the other. The features are on no disk."""
    frames = compute_num_frames(seconds, 0.01, 16000) if math.isfinite(seconds) else 0
    features = Features(
        "fbank",
        frames,
        num_features,
        0.01,
        16000,
        0.0,
        seconds,
        "numpy_files",
        "gone",
        "x.npy",
        name,
        0,
    )
    span = seconds / max(1, len(texts))
    speech = [
        SupervisionSegment(f"{name}-{i}", name, i * span, span, text=text, speaker=speaker)
        for i, text in enumerate(texts)
    ]
    return MonoCut(name, 0.0, seconds, 0, speech, features)


def make_corpus(size=40):
    rng = random.Random(0)
    durations = [round(rng.uniform(2, 12), 2) for _ in range(size)]
    return [
        make_cut(f"cut-{i}", s, " ".join(rng.choices(WORDS, k=int(2.5 * s))), speaker=f"s{i % 7}")
        for i, s in enumerate(durations)
    ]


def named(report):
    return {(p["cut_id"], p["kind"]) for p in report["problems"]}
