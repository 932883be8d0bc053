"""Manifests for the sampler benchmark: real durations, in cuts shaped like icefall's."""

import csv
import gzip
import json
import random
from pathlib import Path

SPEEDS = (1.0, 0.9, 1.1)
WORDS = ["THE", "OF", "AND", "TO", "A", "IN", "WAS", "THAT", "WITH", "MORNING", "LITTLE", "BEFORE"]


def read_durations(folder, part):
    with gzip.open(Path(folder) / f"{part}.tsv.gz", "rt", encoding="utf-8-sig") as lines:
        return [float(row["seconds"]) for row in csv.DictReader(lines, delimiter="\t")]


def enlarged(durations, count):
    """``count`` draws from the real durations, a third each at speed 1, 0.9 and 1.1."""
    rng = random.Random(0)
    return [round(rng.choice(durations) / SPEEDS[n % 3], 4) for n in range(count)]


def write_manifest(path, durations):
    """Shuffled cuts with a recording, features and a transcript of 2.7 words a second."""
    rng = random.Random(0)
    durations = rng.sample(durations, len(durations))
    with gzip.open(path, "wt", compresslevel=1) as out:
        for number, seconds in enumerate(durations):
            text = " ".join(rng.choices(WORDS, k=int(2.7 * seconds)))
            out.write(json.dumps(_cut(number, seconds, text)) + "\n")


def _cut(number, seconds, text):
    speaker, chapter = number % 2338, 100000 + number % 5466
    name = f"{speaker}-{chapter}-{number:07d}"
    span = {"start": 0, "duration": seconds}
    audio = f"/data/LibriSpeech/train-other-500/{speaker}/{chapter}/{name}.flac"
    return {
        "id": f"{name}-{number}",
        **span,
        "channel": 0,
        "supervisions": [
            {"id": name, "recording_id": name, **span, "channel": 0, "text": text}
            | {"language": "English", "speaker": str(speaker)}
        ],
        "features": {
            "type": "kaldi-fbank",
            "num_frames": round(seconds * 100),
            "num_features": 80,
            "frame_shift": 0.01,
            "sampling_rate": 16000,
            **span,
            "storage_type": "lilcom_chunky",
            "storage_path": f"data/fbank/librispeech_feats_train/feats-{number % 15}.lca",
            "storage_key": f"{number * 9973},44721,44012,20993",
            "channels": 0,
        },
        "recording": {
            "id": name,
            "sources": [{"type": "file", "channels": [0], "source": audio}],
            "sampling_rate": 16000,
            "num_samples": round(seconds * 16000),
            "duration": seconds,
            "channel_ids": [0],
        },
        "type": "MonoCut",
    }
