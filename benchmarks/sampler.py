"""The batches of StableBucketingSampler and DynamicBucketingSampler, with icefall's settings.

    python -m benchmarks.sampler DURATIONS_DIR [--parts train-clean-100] [--sizes 281000]

DURATIONS_DIR holds LibriSpeech's durations as <part>.tsv.gz, with a column "seconds".
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
from lhotse import load_manifest_lazy
from lhotse.dataset import DynamicBucketingSampler

from icefall_stability import StableBucketingSampler

from .sampler_corpus import enlarged, read_durations, write_manifest

CAP = 1000
SETTINGS = {"max_duration": CAP, "num_buckets": 30, "buffer_size": 150_000, "shuffle": True}
SAMPLERS = {"lhotse": DynamicBucketingSampler, "ours": StableBucketingSampler}


def build(name, path, world_size=1, drop_last=True, rank=0):
    warnings.simplefilter("ignore")
    cuts = load_manifest_lazy(path).filter(is_trainable)  # icefall's recipes always filter
    return SAMPLERS[name](cuts, **SETTINGS, drop_last=drop_last, world_size=world_size, rank=rank)


def is_trainable(cut):
    """icefall's test, with words for tokens. It rejects none of these cuts."""
    frames = ((cut.num_frames - 7) // 2 + 1) // 2
    return cut.duration > 0 and frames >= len(cut.supervisions[0].text.split())


def quality(name, path, total):
    """Two epochs on one rank, and one more each for drop_last=False and for 8 ranks."""
    sampler, epochs = build(name, path), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        epochs.append([{cut.id: cut.duration for cut in batch} for batch in sampler])
    everything = [[cut.duration for cut in batch] for batch in build(name, path, drop_last=False)]
    padded = np.array([len(batch) * max(batch) for batch in everything])
    audio = np.array([sum(batch) for batch in everything])
    found = {
        "padding, %": 100 * (1 - audio.sum() / padded.sum()),
        "largest cut count": max(map(len, everything)),
        "least-full batch, % audio": 100 * audio.min() / CAP,
        "largest padded batch, %": 100 * padded.max() / CAP,
        "cuts lost on 1 rank, %": 100 * (1 - sum(map(len, epochs[0])) / total),
        "cuts lost on 8 ranks, %": 100 * (1 - kept_on_8_ranks(name, path) / total),
    }
    if min(map(len, epochs)) >= 50:
        found.update(variety(*epochs))
    return found


def kept_on_8_ranks(name, path):
    sampler = build(name, path, world_size=8)
    if name == "ours":
        return sampler.remaining_cuts
    # lhotse builds all ranks' batches at each step: count them without seven more passes.
    iter(sampler)
    sizes = list(iter(lambda: len(sampler._next_batch()), None))
    return sum(sizes[: len(sizes) // 8 * 8])


def variety(first, second):
    means = [np.array([np.mean(list(b.values())) for b in epoch]) for epoch in (first, second)]
    shared = min(map(len, means))
    home = {cut: number for number, batch in enumerate(second) for cut in batch}
    again = pairs = 0
    for batch in first:
        together = np.unique([home[cut] for cut in batch if cut in home], return_counts=True)[1]
        again += (together * (together - 1)).sum()
        pairs += len(batch) * (len(batch) - 1)
    end = means[0][-len(first) // 20 :]
    return {
        "order: correlation of two epochs": np.corrcoef(means[0][:shared], means[1][:shared])[0, 1],
        "batch-mates who meet again, %": 100 * again / pairs,
        "mean duration of the last 5%, % of all": 100 * end.mean() / means[0].mean(),
    }


def compare(title, durations):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cuts.jsonl.gz"
        write_manifest(path, durations)
        found = {name: quality(name, path, len(durations)) for name in SAMPLERS}
    print(f"\n{title}: {len(durations):,} cuts, {sum(durations) / 3600:,.0f} h")
    print(f"{'':40}{'lhotse':>10}{'ours':>10}")
    for row, ours in found["ours"].items():
        print(f"{row:40}{found['lhotse'].get(row, np.nan):10.2f}{ours:10.2f}", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("durations_dir", type=Path)
    parser.add_argument("--parts", nargs="*", default=["train-clean-100"])
    parser.add_argument(
        "--sizes",
        nargs="*",
        type=int,
        default=[281_000],
        help="Corpora drawn from train-clean-100.",
    )
    args = parser.parse_args()
    for part in args.parts:
        compare(part, read_durations(args.durations_dir, part))
    for size in args.sizes:
        durations = enlarged(read_durations(args.durations_dir, "train-clean-100"), size)
        compare("speed-perturbed draws", durations)


if __name__ == "__main__":
    main()
