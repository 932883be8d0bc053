"""The guard's own time on the host, which a GPU would wait for, beside the stock loop."""

import argparse
import copy
import random
import statistics
import sys
import tempfile
import time

import torch
from torch import nn

import icefall_stability
from icefall_stability import Guard

from .gauntlet.tasks import ToyCtc
from .guard_cost import median_ratio, take_turns


def wide_model():
    """2.1 M parameters."""
    layers = [nn.Conv1d(16, 1024, 3, padding=1), nn.ReLU(), nn.Conv1d(1024, 1024, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv1d(1024, 1024, 1), nn.ReLU(), nn.Conv1d(1024, 12, 1))


def functions_entered(work):
    """How many of the package's functions, comprehensions aside, and in how many files."""
    home, entered = icefall_stability.__path__[0], set()

    def note(frame, event, argument):
        code = frame.f_code
        if event == "call" and code.co_filename.startswith(home) and code.co_name[0] != "<":
            entered.add(code)

    sys.setprofile(note)
    work()
    sys.setprofile(None)
    return len(entered), len({code.co_filename for code in entered})


def compare(task, model, cuts, steps):
    models = [model, copy.deepcopy(model)]
    optimizers = [torch.optim.Adam(model.parameters(), 1e-3) for model in models]
    batches = [task.batch(number, size=cuts) for number in range(steps + 1)]

    def stock_step(number):
        task.loss(models[0], batches[number]).backward()
        optimizers[0].step()
        optimizers[0].zero_grad()

    with tempfile.TemporaryDirectory() as folder:
        params = {"base_lr": 1e-3, "batch_idx_train": 0}
        guard = Guard(models[1], optimizers[1], exp_dir=folder, params=params)

        def guarded_step(number):
            params["batch_idx_train"] += 1
            guard.step(batches[number], task.loss)

        before, after = take_turns([stock_step, guarded_step], steps, time.process_time)
        functions, files = functions_entered(lambda: guarded_step(steps))
    more = statistics.median(b - a for a, b in zip(before, after))
    print(
        f"{sum(p.numel() for p in model.parameters())} parameters, {cuts} cuts: a stock step takes"
        f" {1000 * statistics.median(before):.2f} ms. Guarded / stock ="
        f" {median_ratio(before, after):.3f} at the median ({1000 * more:.2f} ms more). A step"
        f" enters {functions} functions in {files} files."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs=2, default=[1010, 210], help="small, large")
    steps = parser.parse_args().steps
    torch.set_num_threads(1)
    torch.manual_seed(0)
    task = ToyCtc(random.Random(0))
    task.batch_norm = False
    compare(task, task.model(), cuts=8, steps=steps[0])
    if steps[1]:
        compare(task, wide_model(), cuts=64, steps=steps[1])


if __name__ == "__main__":
    main()
