"""check-data on a manifest of LibriSpeech's size, beside lhotse merely reading it.

python -m benchmarks.check_data [--cuts 281000]

The cuts are made up: LibriSpeech's durations and speaking rate, and 90,000 invented words
with Zipf's frequencies.
"""

import argparse
import gzip
import itertools
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from .doctor import cost

LHOTSE = """
import sys, time, lhotse
began = time.process_time()
for cut in lhotse.load_manifest_lazy(sys.argv[1]): pass
print(time.process_time() - began)
"""
TRAIN_BPE = """
import sys, sentencepiece
sentencepiece.SentencePieceTrainer.train(
    input=sys.argv[1], model_prefix=sys.argv[1], vocab_size=500, minloglevel=2, num_threads=1
)
"""


def make_cut(index, seconds, text, speaker):
    name, samples = f"{speaker}-{index}", round(seconds * 16000)
    span = {"start": 0, "duration": seconds}
    return {
        "id": name,
        **span,
        "channel": 0,
        "supervisions": [
            {"id": name, "recording_id": name, **span, "channel": 0, "text": text}
            | {"language": "English", "speaker": str(speaker)}
        ],
        "features": {"type": "kaldi-fbank", "num_frames": samples // 160, "num_features": 80}
        | {"frame_shift": 0.01, "sampling_rate": 16000, **span, "storage_type": "lilcom_chunky"}
        | {"storage_path": "data/fbank/feats-0.lca", "storage_key": f"{index},44000,43000,21000"}
        | {"channels": 0},
        "recording": {
            "id": name,
            "sources": [{"type": "file", "channels": [0], "source": f"download/{name}.flac"}],
            "sampling_rate": 16000,
            "num_samples": samples,
            "duration": seconds,
            "channel_ids": [0],
        },
        "type": "MonoCut",
    }


def write_corpus(manifest, transcripts, size):
    rng, letters = random.Random(0), "EEEETTTAAAOOOIINNSSHHRRDLCUMWFGYPBVK"
    words = sorted(
        ("".join(rng.choices(letters, k=rng.randint(2, 11))) for _ in range(90_000)), key=len
    )
    weights = list(itertools.accumulate(1 / rank for rank in range(1, len(words) + 1)))
    with gzip.open(manifest, "wt", 1) as cuts, transcripts.open("w") as texts:
        for index in range(size):
            seconds = round(rng.uniform(12, 17) if rng.random() < 0.75 else rng.uniform(2, 12), 2)
            text = " ".join(rng.choices(words, cum_weights=weights, k=round(2.75 * seconds)))
            print(json.dumps(make_cut(index, seconds, text, rng.randrange(2338))), file=cuts)
            if index < 3000:
                print(text, file=texts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuts", type=int, default=281_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        manifest, transcripts = Path(folder, "cuts.jsonl.gz"), Path(folder, "text")
        write_corpus(manifest, transcripts, args.cuts)
        subprocess.run([sys.executable, "-c", TRAIN_BPE, transcripts], check=True)
        peer = float(subprocess.check_output([sys.executable, "-c", LHOTSE, manifest]))
        print(f"lhotse reads {args.cuts:,} cuts in {peer:.1f} CPU-s, not counting its import")
        for name, flags in ("characters", []), ("BPE", ["--bpe-model", f"{transcripts}.model"]):
            seconds, megabytes = cost("-m", "icefall_stability", "check-data", manifest, *flags)
            print(f"{name}: {seconds:.1f} CPU-s, {seconds / peer:.2f} of that; {megabytes:.0f} MB")


if __name__ == "__main__":
    main()
