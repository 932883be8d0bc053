"""Small corpora and datasets for the sampler tests."""

import numpy as np
from lhotse import AudioSource, CutSet, MonoCut, Recording, SupervisionSegment


def make_cuts(durations, prefix="cut"):
    cuts = []
    for number, seconds in enumerate(durations):
        name, seconds = f"{prefix}-{number:05d}", round(float(seconds), 2)
        source = AudioSource("file", [0], f"{name}.flac")
        recording = Recording(name, [source], 16000, round(seconds * 16000), seconds)
        spoken = SupervisionSegment(name, name, 0, seconds, text="naïve 文本")
        cuts.append(MonoCut(name, 0, seconds, 0, [spoken], recording=recording))
    return CutSet(cuts)


def speech(count, seed=0):
    """Durations shaped like LibriSpeech's: most near 14 s, the others spread below."""
    rng = np.random.default_rng(seed)
    long = rng.random(count) < 0.7
    return np.where(long, rng.normal(14.5, 1.2, count), rng.uniform(1.5, 13, count)).round(2)


def lazy(cuts, path):
    cuts.to_file(path)
    return CutSet.from_jsonl_lazy(path)


def ids(batches):
    return [[cut.id for cut in batch] for batch in batches]


def flat(batches):
    return [name for batch in batches for name in batch]


class Ids:
    """A dataset whose batches are lists of cut IDs."""

    def __getitem__(self, cuts):
        return [cut.id for cut in cuts]
