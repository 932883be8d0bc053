"""One recipe run on two ranks under seeded random faults of every kind, beside clean ones."""

import errno
import json
import math
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile
from lhotse import MonoCut
from scipy.signal import lfilter

from icefall_stability import load_latest_checkpoint, read_quarantine, testing
from icefall_stability.recipe.decode import decode
from icefall_stability.recipe.prepare import prepare
from icefall_stability.recipe.train import train

from .an4 import arguments

SETTINGS = {
    "conv_channels": 4,
    "hidden_size": 64,
    "max_duration": 8.0,
    "save_every_n": 20,
    "keep_last_k": 2,
    "tensorboard": False,
}
# torch's CPU backend keeps a kernel for each of 1,024 shapes, which fills slowly as batches are
# split in new ways, and looks like a leak. A small cache lets a real one show.
ENVIRONMENT = {
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16",
    "LRU_CACHE_CAPACITY": "16",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
COUNTS = {
    "bad cut": 45,
    "out of memory in forward": 55,
    "out of memory in backward": 55,
    "spike": 40,
    "NaN weight": 2,
    "SIGKILL": 6,
    "glitch": 20,
    "device outage": 1,
    "storage outage": 4,
    "bad noise": 2,
    "dead layer": 2,
    "SIGTERM": 3,
    "shifted transcripts": 2,
}
ON_A_CUT = (testing.NanInput, testing.InfLoss, testing.LossError)
NOISES = 20
DEVICE_OUTAGE_STEPS = 10
STORAGE_OUTAGE_SECONDS = 3
SHIFTED_STEPS = 40
OTHER_FLAGS = {"max_duration": 8.5, "save_every_n": 15}
"""Those of every second start."""


@dataclass(frozen=True)
class BrokenDevice(testing.Fault):
    """Every pass of this step gives NaN, whatever the weights and the batch."""

    def apply(self, batch, loss_fn):
        def faulty(model, part):
            loss, info = loss_fn(model, part)
            return loss * math.nan, info

        return batch, faulty


@dataclass(frozen=True)
class ShiftedTranscripts(testing.Fault):
    """As when a file of transcripts is off by one line."""

    def apply(self, batch, loss_fn):
        texts = batch["supervisions"]["text"]
        about = {**batch["supervisions"], "text": texts[1:] + texts[:1]}
        return {**batch, "supervisions": about}, loss_fn


@dataclass(frozen=True)
class Mark(testing.Fault):
    """Touches a file, by which ``simulate_storage`` tells all ranks and later starts of a fault."""

    path: Path = Path()

    def apply(self, batch, loss_fn):
        self.path.touch()
        return batch, loss_fn


def simulate_storage(exp_dir):
    """Just after ``outage`` is touched, no features load. After ``nan-<ID>`` or ``gone-<ID>``,
    that recording's are NaN, or missing."""
    load, outage = MonoCut.load_features, exp_dir / "outage"

    def load_features(cut):
        if outage.exists() and time.time() < outage.stat().st_mtime + STORAGE_OUTAGE_SECONDS:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        if (exp_dir / f"gone-{cut.recording_id}").exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), cut.recording_id)
        return load(cut) * (math.nan if (exp_dir / f"nan-{cut.recording_id}").exists() else 1)

    MonoCut.load_features = load_features


@dataclass(frozen=True)
class Noted(testing.Fault):
    """Writes down each fault that strikes, and the cuts or the noise that it spoils."""

    kind: str = ""
    fault: testing.Fault = testing.Fault()
    notes: Path = Path()

    def apply(self, batch, loss_fn):
        cuts = batch["supervisions"]["cut"]
        victims = []
        if self.kind == "bad cut":
            victims = [cut.id for cut in cuts[:1]]
        elif self.kind == "bad noise":
            victims = [self.fault.path.name.partition("-")[2]]
        elif self.kind == "shifted transcripts":
            victims = [cut.id for cut in cuts]
        with open(self.notes, "a") as file:
            print(json.dumps([self.step, self.kind, victims]), file=file)
        return self.fault.apply(batch, loss_fn)


@dataclass(frozen=True)
class Gauge(testing.Fault):
    """No fault: at each step it notes the memory in use, and the disk that the guard uses."""

    exp_dir: Path = Path()

    def apply(self, batch, loss_fn):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        files = [*self.exp_dir.glob("stability/snapshots/*"), *self.exp_dir.glob("checkpoint-*")]
        disk = sum(path.stat().st_size for path in files)
        with open(self.exp_dir / "gauge", "a") as file:
            print(os.getpid(), pages * os.sysconf("SC_PAGE_SIZE") / 1e6, disk / 1e6, file=file)
        return batch, loss_fn


def plan(steps, exp_dir, seed):
    rng, faults = random.Random(seed), []
    kinds = [(kind, number) for kind, count in COUNTS.items() for number in range(count)]
    for (kind, number), step in zip(kinds, rng.sample(range(20, steps), len(kinds))):
        marker, rank = exp_dir / f"killed-{step}", rng.randrange(2)
        fault = {
            "bad cut": rng.choice(ON_A_CUT)(),
            "out of memory in forward": testing.OutOfMemory(),
            "out of memory in backward": testing.OutOfMemory(in_backward=True),
            "spike": testing.GradientSpike(),
            "NaN weight": testing.NanWeight(),
            "SIGKILL": testing.Kill(marker=marker),
            "glitch": testing.Glitch(),
            "device outage": BrokenDevice(),
            "storage outage": Mark(path=exp_dir / "outage"),
            "bad noise": Mark(path=exp_dir / f"{('nan', 'gone')[number % 2]}-noise-{number}"),
            "dead layer": testing.DeadLayer(),
            "SIGTERM": testing.Kill(marker=marker, signal=signal.SIGTERM),
            "shifted transcripts": ShiftedTranscripts(),
        }[kind]
        if kind == "device outage":
            faults += [BrokenDevice(step + n, rank) for n in range(1, DEVICE_OUTAGE_STEPS)]
        # A model that collapses does so on all ranks, and all of them read a spoilt corpus.
        rank = None if kind in ("dead layer", "shifted transcripts") else rank
        lasts = SHIFTED_STEPS if kind == "shifted transcripts" else 1
        faults += [Noted(step + n, rank, kind, fault, exp_dir / "struck") for n in range(lasts)]
    return faults


def worker(args):
    exp_dir = args.work_dir / args.arm
    faults, seed = [Gauge(rank=0, exp_dir=exp_dir)], 0
    if args.arm == "faults":
        faults += plan(len(gauges(args.work_dir / "clean-0")), exp_dir, args.seed)
        simulate_storage(exp_dir)
    else:
        seed = int(args.arm.removeprefix("clean-"))
    settings = {**SETTINGS, "num_epochs": args.epochs, "seed": seed, "guard_continue": True}
    if int(os.environ["TORCHELASTIC_RESTART_COUNT"]) % 2:
        settings.update(OTHER_FLAGS)
    train(args.work_dir, exp_dir, faults=faults, console=False, **settings)


def add_noise(work_dir):
    """Synthetic noises, from white to a rumble, for the recipe to mix into half of the cuts."""
    folder, rng = work_dir / "noise", np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for number in range(NOISES):
        samples = lfilter([1], [1, -number / NOISES], rng.normal(0, 0.02, 8 * 16000))
        soundfile.write(folder / f"{number:02}.wav", samples, 16000)
    prepare(work_dir, musan_dir=folder, console=False)


def launch(args, arm):
    exp_dir = args.work_dir / arm
    shutil.rmtree(exp_dir, ignore_errors=True)
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --max-restarts 20 --rdzv-backend c10d"
    loopback = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    command = [sys.executable, *f"{torchrun} {loopback} -m benchmarks.soak".split(), *sys.argv[1:]]
    with open(args.work_dir / f"{arm}.console", "w") as console:
        environment = {**os.environ, **ENVIRONMENT}
        subprocess.run(
            [*command, "--arm", arm], env=environment, stderr=console, check=True, timeout=7200
        )
    print(f"{arm}: WER {decode(args.work_dir, exp_dir)}")
    return exp_dir


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def gauges(exp_dir):
    """For each step that was run: rank 0's process, its memory, and the disk."""
    return np.loadtxt(exp_dir / "gauge")


def report_steps(exp_dir):
    last, run = load_latest_checkpoint(exp_dir), len(gauges(exp_dir))
    updates, seen = last["stability"]["progress"]["updates"], last["progress"]["batches_seen"]
    status = json.loads((exp_dir / "stability" / "status.json").read_text())
    print(f"  useful steps: {updates} updates of {run} steps run, {updates / run:.1%}")
    print(
        f"  the others: {run - seen} run again after a restart, {status['steps_lost']} lost and"
        f" {status['steps_made_up']} made up, {last['batch_idx_train'] - updates} skipped"
    )
    incidents = json_lines(exp_dir / "stability" / "incidents.jsonl")
    print(f"  incidents: {dict(Counter(incident['kind'] for incident in incidents))}")
    for i in (i for i in incidents if i["kind"] == "rollback"):
        print(f"  rollback {i['step']} -> {i['to_step']}: {i['cause']}, base_lr {i['base_lr']}")
    print(f"  {status['state']} at base_lr {status['base_lr']}: {status['verdict']}")


def report_blame(exp_dir):
    struck = json_lines(exp_dir / "struck")
    kinds = Counter(kind for _, kind in {(step, kind) for step, kind, _ in struck})
    print(f"  steps at which a fault struck: {dict(kinds)}")
    incidents = json_lines(exp_dir / "stability" / "incidents.jsonl")
    blamed = {cut for i in incidents if i["kind"] == "quarantine" for cut in i["cuts"]}
    victims = {cut for _, _, cuts in struck for cut in cuts}
    shifted = {cut for _, kind, cuts in struck if kind == "shifted transcripts" for cut in cuts}
    print(f"  {len(blamed)} cuts and noises blamed; innocent: {sorted(blamed - victims)}")
    print(f"  spoilt and never blamed: {sorted(victims - shifted - blamed)}")
    print(f"  in quarantine at the end: {sorted(read_quarantine(exp_dir))}")


def report_growth(exp_dir):
    pids, memory, disk = gauges(exp_dir).T
    longest = memory[pids == Counter(pids).most_common(1)[0][0]]
    for name, values in (("memory of the longest-lived rank 0", longest), ("disk", disk)):
        peaks = [round(quarter.max()) for quarter in np.array_split(values, 4)]
        print(f"  {name}, peak MB in each quarter of {len(values)} steps: {peaks}", flush=True)


def main():
    """``--seed`` draws the faults. Their run is clean-0's but for them, and needs its length."""
    args = arguments(__doc__, epochs=14, seed=0, arms="clean-0,faults,clean-1,clean-2", arm="")
    if args.arm:
        return worker(args)
    add_noise(args.work_dir)
    for arm in args.arms.split(","):
        exp_dir = launch(args, arm)
        report_steps(exp_dir)
        if arm == "faults":
            report_blame(exp_dir)
        report_growth(exp_dir)


if __name__ == "__main__":
    main()
