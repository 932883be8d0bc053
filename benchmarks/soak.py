"""One recipe run on two ranks under seeded random faults of every kind, beside a clean one."""

import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from icefall_stability import load_latest_checkpoint, read_quarantine, testing
from icefall_stability.recipe.decode import decode
from icefall_stability.recipe.train import train

from .an4 import arguments

SETTINGS = {"conv_channels": 8, "max_duration": 16.0, "save_every_n": 20, "keep_last_k": 2}
ON_A_CUT = (testing.NanInput, testing.InfLoss, testing.LossError)
# torch's CPU backend keeps a kernel for each of 1,024 shapes, which fills slowly as batches are
# split in new ways, and looks like a leak. A small cache lets a real one show.
ENVIRONMENT = {
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16",
    "LRU_CACHE_CAPACITY": "16",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
COUNTS = {"cut": 45, "forward": 55, "backward": 55, "spike": 40, "weight": 2, "kill": 6}


@dataclass(frozen=True)
class Noted(testing.Fault):
    """Writes down each fault that strikes, and whose cut it hits."""

    fault: testing.Fault = testing.Fault()
    notes: Path = Path()

    def apply(self, batch, loss_fn):
        cuts = batch["supervisions"]["cut"]
        victim = cuts[0].id if cuts and isinstance(self.fault, ON_A_CUT) else None
        with open(self.notes, "a") as file:
            print(json.dumps([self.step, type(self.fault).__name__, victim]), file=file)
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
    rng = random.Random(seed)
    kinds = [kind for kind, count in COUNTS.items() for _ in range(count)]
    faults = [Gauge(rank=0, exp_dir=exp_dir)]
    for kind, step in zip(kinds, rng.sample(range(20, steps), len(kinds))):
        fault = {
            "cut": rng.choice(ON_A_CUT)(),
            "forward": testing.OutOfMemory(),
            "backward": testing.OutOfMemory(in_backward=True),
            "spike": testing.GradientSpike(),
            "weight": testing.NanWeight(),
            "kill": testing.Kill(marker=exp_dir / f"killed-{step}"),
        }[kind]
        faults.append(Noted(step, rng.randrange(2), fault, exp_dir / "struck"))
    return faults


def worker(args):
    exp_dir = args.work_dir / args.arm
    faults = [Gauge(rank=0, exp_dir=exp_dir)]
    if args.arm == "soak":
        faults = plan(len(lines(args.work_dir / "clean" / "gauge")), exp_dir, args.seed)
    train(args.work_dir, exp_dir, faults=faults, console=False, num_epochs=args.epochs, **SETTINGS)


def lines(path):
    return path.read_text().splitlines()


def launch(args, arm):
    exp_dir = args.work_dir / arm
    shutil.rmtree(exp_dir, ignore_errors=True)
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --max-restarts 20 --rdzv-backend c10d"
    loopback = "--rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
    command = [sys.executable, *f"{torchrun} {loopback} -m benchmarks.soak".split(), *sys.argv[1:]]
    start = time.monotonic()
    with open(args.work_dir / f"{arm}.console", "w") as console:
        environment = {**os.environ, **ENVIRONMENT}
        subprocess.run(
            [*command, "--arm", arm], env=environment, stderr=console, check=True, timeout=7200
        )
    steps = len(lines(exp_dir / "gauge"))
    print(f"{arm}: {steps} steps run in {time.monotonic() - start:.0f} s")
    print(f"{arm}: WER {decode(args.work_dir, exp_dir)}", flush=True)
    return exp_dir


def report(exp_dir):
    struck = {tuple(json.loads(line)) for line in lines(exp_dir / "struck")}
    print(f"{len(struck)} faults: {dict(Counter(kind for _, kind, _ in struck))}")
    victims, blamed = {victim for _, _, victim in struck if victim}, read_quarantine(exp_dir)
    print(f"{len(blamed)} cuts in quarantine, {len(blamed - victims)} of them innocent")
    state = load_latest_checkpoint(exp_dir)["stability"]
    gauges = [tuple(map(float, line.split())) for line in lines(exp_dir / "gauge")]
    useful = state["progress"]["updates"]
    print(f"useful steps: {useful} of {len(gauges)} run, {useful / len(gauges):.1%}")
    print(f"rollbacks: {len(state['ledger']['setbacks'])}, base_lr {state['ledger']['base_lr']}")


def growth(exp_dir):
    gauges = [tuple(map(float, line.split())) for line in lines(exp_dir / "gauge")]
    longest = Counter(pid for pid, _, _ in gauges).most_common(1)[0][0]
    memory = [megabytes for pid, megabytes, _ in gauges if pid == longest]
    for name, values in (
        ("memory of its longest-lived rank 0", memory),
        ("disk", [g[2] for g in gauges]),
    ):
        size = len(values) // 4
        peaks = [round(max(values[size * n : size * (n + 1)])) for n in range(4)]
        print(f"{exp_dir.name}: {name}, peak MB in each quarter of {len(values)} steps: {peaks}")


def main():
    args = arguments(__doc__, epochs=28, seed=0, arm="")
    if args.arm:
        return worker(args)
    growth(launch(args, "clean"))
    exp_dir = launch(args, "soak")
    growth(exp_dir)
    report(exp_dir)


if __name__ == "__main__":
    main()
