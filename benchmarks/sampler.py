"""StableBucketingSampler beside lhotse's DynamicBucketingSampler, with icefall's settings.

    python -m benchmarks.sampler DURATIONS_DIR [--parts train-clean-100] [--sizes 281000]

DURATIONS_DIR holds LibriSpeech's durations as <part>.tsv.gz, with a column "seconds".
Each measurement runs in a new process. Times are CPU seconds; memory is the peak resident size
over that after the imports (Linux only).
"""

import argparse
import multiprocessing
import tempfile
import time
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


def build(name, path, world_size=1, drop_last=True):
    warnings.simplefilter("ignore")
    cuts = load_manifest_lazy(path).filter(has_audio)  # icefall's recipes always filter
    return SAMPLERS[name](cuts, **SETTINGS, drop_last=drop_last, world_size=world_size, rank=0)


def has_audio(cut):
    return cut.duration > 0


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def cost(name, path, brief):
    """One of 8 ranks: the first epoch, a later one, and the first batch after a resume at 90%."""
    imports, began = megabytes("VmRSS"), time.process_time()
    sampler = build(name, path, world_size=8)
    steps = sum(1 for _ in sampler)
    found = {"first epoch, s": time.process_time() - began}
    if brief and name == "lhotse":  # it keeps nothing between epochs, so one is enough
        return {**found, "peak memory, MB": megabytes("VmHWM") - imports}

    began = time.process_time()
    sampler.set_epoch(1)
    for step, _ in enumerate(sampler, start=1):
        if step == steps * 9 // 10:
            state = sampler.state_dict()
    found["later epoch, s"] = time.process_time() - began
    found["peak memory, MB"] = megabytes("VmHWM") - imports
    if not brief:
        del sampler
        began = time.process_time()
        sampler = build(name, path, world_size=8)
        built = time.process_time()
        sampler.load_state_dict(state)
        next(iter(sampler))
        found["resume, from load_state_dict, s"] = time.process_time() - built
        found["resume, with start-up, s"] = time.process_time() - began
    return found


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


def in_new_process(function, *args):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, args)


def compare(title, durations, timed, brief=False):
    found = {name: {} for name in SAMPLERS}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "cuts.jsonl.gz"
        write_manifest(path, durations)
        for name in SAMPLERS:
            if not brief:
                found[name].update(in_new_process(quality, name, path, len(durations)))
            if timed:
                found[name].update(in_new_process(cost, name, path, brief))
    print(f"\n{title}: {len(durations):,} cuts, {sum(durations) / 3600:,.0f} h")
    print(f"{'':40}{'lhotse':>10}{'ours':>10}{'ours/lhotse':>13}")
    for row, ours in found["ours"].items():
        theirs = found["lhotse"].get(row, np.nan)
        ratio = f"{ours / theirs:.3f}" if theirs > 0 else ""
        shown = "-" if np.isnan(theirs) else f"{theirs:.2f}"
        print(f"{row:40}{shown:>10}{ours:10.2f}{ratio:>13}", flush=True)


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
        help="Corpora drawn from train-clean-100. Over a million cuts, only cost is measured.",
    )
    args = parser.parse_args()
    for part in args.parts:
        compare(part, read_durations(args.durations_dir, part), timed=part.startswith("train"))
    for size in args.sizes:
        durations = enlarged(read_durations(args.durations_dir, "train-clean-100"), size)
        compare("speed-perturbed draws", durations, timed=True, brief=size > 1_000_000)


if __name__ == "__main__":
    main()
