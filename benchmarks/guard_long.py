"""A long run of a small model: what audits cost it, and what sudden faults near its end lose."""

import argparse
import logging
import math
import random
import tempfile
import time

import torch

from icefall_stability import Guard
from icefall_stability.guard.recovery.monitor import Monitor

from .gauntlet.tasks import Regression

FAULTS = {
    "NaN weight": lambda model: model[0].weight.data.fill_(math.nan),
    "dead layer": lambda model: model[0].bias.data.fill_(-100),
    "layer scaled by 5": lambda model: model[2].weight.data.mul_(5),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000, help="before the first fault")
    parser.add_argument("--cuts", type=int, default=64, help="in a batch")
    parser.add_argument("--width", type=int, default=32, help="of the hidden layer")
    args = parser.parse_args()
    steps = args.steps
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    task, events, audits = Regression(random.Random(0)), [], []
    model, audit = task.model(args.width), Monitor.examine

    def timed(*args, **options):
        start = time.process_time()
        result = audit(*args, **options)
        audits.append(time.process_time() - start)
        return result

    Monitor.examine = timed
    batches = [task.batch(n, size=args.cuts) for n in range(997)]
    with tempfile.TemporaryDirectory() as folder:
        optimizer = torch.optim.Adam(model.parameters(), 2e-3)
        guard = Guard(model, optimizer, exp_dir=folder, listeners=[events.append])

        def train(count):
            for _ in range(count):
                guard.step(random.choice(batches), task.loss)

        random.seed(0)
        start = time.process_time()
        train(steps)
        seconds = time.process_time() - start
        incidents = sum(event.level >= logging.WARNING for event in events)
        print(f"{steps} steps of {1000 * seconds / steps:.1f} ms, with {incidents} incidents")
        print(f"{len(audits)} audits took {sum(audits) / seconds:.2%} of the time")
        for name, fault in FAULTS.items():
            events.clear()
            fault(model)
            train(2000)
            back = [(e.step, e.to_step, e.base_lr) for e in events if e.kind == "rollback"]
            print(f"{name}: rollbacks (from, to, rate) {back}; error {task.error(model):.2f}%")


if __name__ == "__main__":
    main()
