"""Each fault, once, in the stock loop and under the guard: survival, cost and final loss."""

import itertools
import math
import statistics
from dataclasses import replace

import torch

from icefall_stability import testing

from .an4 import Setup, Training, arguments, side_by_side

AT = 80
SETUP = Setup(channels=4, hidden=48, lr=5e-3, batch=8, epochs=2, augment=False)


class Unalignable(testing.Fault):
    def apply(self, batch, loss_fn):
        batch["supervisions"]["text"][0] *= 50
        return batch, loss_fn


class HugeInput(testing.Fault):
    def apply(self, batch, loss_fn):
        batch["inputs"][0, 0, 0] = torch.inf
        return batch, loss_fn


FAULTS = {
    "none": testing.Fault(AT),
    "NaN features in one cut": testing.NanInput(AT),
    "infinite features in one cut": HugeInput(AT),
    "more tokens than frames": Unalignable(AT),
    "the loss raises on one cut": testing.LossError(AT),
    "out of memory in forward": testing.OutOfMemory(AT),
    "out of memory in backward": testing.OutOfMemory(AT, in_backward=True),
    "gradient spike": testing.GradientSpike(AT),
    "one pass goes wrong": testing.Glitch(AT),
    "NaN weight": testing.NanWeight(AT),
    "dead layer, finite loss": testing.DeadLayer(AT),
}


def train(speech, name, guarded, seed):
    """Returns (outcome, steps wasted, updates short of the plan, dev loss)."""
    run, planned = Training(speech, replace(SETUP, seed=seed), guarded), 0
    for step, (_, number, batch) in enumerate(run.batches(), start=1):
        planned += run.sampler.num_batches if number == 0 else 0
        try:
            run.step(*testing.inject([FAULTS[name]], step, batch, run.loss))
        except (RuntimeError, AssertionError):
            return "crashes", None, None, None
        if run.is_dead():
            return "trains on as NaN", None, None, None
    loss, updates = run.score("dev")[0], run.updates()
    return "finishes" if math.isfinite(loss) else "NaN", step - updates, planned - updates, loss


def cells(results):
    outcomes, wasted, short, losses = zip(*results)
    if set(outcomes) != {"finishes"}:
        return f"{', '.join(sorted(set(outcomes)))} | | |"
    loss = f"{statistics.mean(losses):.2f} ({min(losses):.2f} to {max(losses):.2f})"
    return f"finishes | {max(wasted)} | {max(short)} | {loss}"


def main():
    args = arguments(__doc__, seeds=3)
    cases = list(itertools.product(FAULTS, (False, True), range(args.seeds)))
    results = side_by_side(train, cases, args)
    figures = "Steps wasted | Updates short | Dev loss"
    print(f"| Fault | Stock | {figures} | Guarded | {figures} |")
    for name in FAULTS:
        stock, guarded = (cells(itertools.islice(results, args.seeds)) for _ in range(2))
        print(f"| {name} | {stock} | {guarded} |", flush=True)


if __name__ == "__main__":
    main()
