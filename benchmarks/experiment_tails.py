"""Do tail batches cause spikes at epoch boundaries?"""

import itertools
import statistics
from pathlib import Path

import numpy as np

from . import plots
from .an4 import Setup, Training, arguments, side_by_side

SAMPLERS = {
    "instance_shuffle": "instance",
    "batch_shuffle": "batch",
    "batch_shuffle_clipped": "batch, clipped",
    "bucketing": "ours",
}
BATCHES = (8, 32)
MEASURES = ("loss a frame", "loss a cut", "gradient norm")
NEAR, AROUND = 2, 12  # batches on either side of a point


def train(speech, setup):
    """Returns the measures at each step, the steps that begin an epoch, and the dev loss."""
    run, rows, starts = Training(speech, setup, guarded=False), [], []
    for epoch, number, batch in run.batches():
        if epoch and not number:
            starts.append(len(rows))
        loss, norm = run.step(batch)
        rows.append((loss, loss * float(batch["supervisions"]["num_frames"].float().mean()), norm))
    return np.array(rows), starts, run.score("dev")[0]


def excess(rows, starts):
    """How far the batches at a boundary stand out, over how far any others do. 1 is no spike.

    Each is judged by its own neighbours, since the loss falls all the time.
    """

    def height(step):
        worst = rows[step - NEAR : step + NEAR].max(0)
        return worst / np.median(rows[step - AROUND : step + AROUND], 0)

    steps = range(starts[0] // 2, len(rows) - AROUND)
    others = [step for step in steps if all(abs(step - start) >= 2 * NEAR for start in starts)]
    return np.mean([*map(height, starts)], 0) / np.mean([*map(height, others)], 0)


def main():
    args = arguments(__doc__, seeds=3, epochs=5, plot=Path("docs/images/tails.png"))
    arms = list(itertools.product(BATCHES, SAMPLERS, (False, True)))
    small = {"channels": 4, "hidden": 48, "lr": 5e-3, "augment": False, "schedule": "anneal"}
    cases = [
        (Setup(**small, epochs=args.epochs, batch=batch, sampler=name, sortagrad=sort, seed=seed),)
        for batch, name, sort in arms
        for seed in range(args.seeds)
    ]
    results = side_by_side(train, cases, args)
    figure, axes = plots.panels(len(BATCHES), sharey=True)
    print(f"| Batch | Sampler | SortaGrad | {' | '.join(MEASURES)} | dev loss |")
    for batch, name, sort in arms:
        runs = list(itertools.islice(results, args.seeds))
        columns = list(zip(*((*excess(rows, starts), dev) for rows, starts, dev in runs)))
        cells = [f"{statistics.mean(v):.2f} ± {statistics.stdev(v):.2f}" for v in columns]
        print(f"| {batch} | {name} | {sort} | {' | '.join(cells)} |", flush=True)
        for number, (measure, values) in enumerate(zip(MEASURES, columns)):
            x = list(SAMPLERS).index(name) + 0.25 * (number - 1) + 0.08 * (sort - 0.5)
            axes[BATCHES.index(batch)].plot(
                [x] * len(values),
                values,
                f"C{number}{'x' if sort else 'o'}",
                alpha=0.7,
                label=measure if (batch, name, sort) == arms[0] else None,
            )
    for panel, batch in zip(axes, BATCHES):
        panel.axhline(1, color="grey", linewidth=1)
        panel.set(title=f"batch of {batch}")
        panel.set_xticks(range(len(SAMPLERS)), SAMPLERS.values())
    axes[0].set_ylabel("at boundaries / elsewhere")
    figure.legend(loc="outside lower center", ncols=len(MEASURES), frameon=False)
    plots.save(figure, args.plot)


if __name__ == "__main__":
    main()
