"""Do tail batches cause spikes at epoch boundaries?"""

import itertools
import statistics
from pathlib import Path

from . import plots
from .an4 import Setup, Training, arguments, side_by_side

SAMPLERS = ("instance_shuffle", "batch_shuffle", "batch_shuffle_clipped", "bucketing")
BATCHES = (8, 32)
EDGE = 2  # batches on either side of a boundary


def train(speech, setup):
    """The worst loss near a boundary over the epoch's median, and the same in mid-epoch."""
    run, epochs = Training(speech, setup, guarded=False), [[] for _ in range(setup.epochs)]
    for epoch, _, batch in run.batches():
        epochs[epoch].append(run.step(batch)[0])
    edges, middles = [], []
    for before, after in zip(epochs[1:], epochs[2:]):  # the first epoch falls too fast to judge
        level, half = statistics.median(before + after), len(after) // 2
        edges.append(max(before[-EDGE:] + after[:EDGE]) / level)
        middles.append(max(after[half - EDGE : half + EDGE]) / level)
    return statistics.mean(edges), statistics.mean(middles), run.score("dev")[0]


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
    print("| Batch | Sampler | SortaGrad | At boundaries | Mid-epoch | Dev loss |")
    for batch, name, sort in arms:
        edges, middles, losses = zip(*itertools.islice(results, args.seeds))
        cells = [
            f"{statistics.mean(v):.2f} ± {statistics.stdev(v):.2f}"
            for v in (edges, middles, losses)
        ]
        print(f"| {batch} | {name} | {sort} | {' | '.join(cells)} |", flush=True)
        panel, x = axes[BATCHES.index(batch)], SAMPLERS.index(name)
        first = name == SAMPLERS[0] and not sort
        panel.plot(
            [x - 0.12] * args.seeds,
            edges,
            "o",
            color="C3",
            alpha=0.7,
            label="at boundaries" if first else None,
        )
        panel.plot(
            [x + 0.12] * args.seeds,
            middles,
            "o",
            color="C0",
            alpha=0.7,
            label="mid-epoch" if first else None,
        )
    for panel, batch in zip(axes, BATCHES):
        names = ["instance", "batch", "batch, clipped", "ours"]
        panel.set(title=f"batch of {batch}", xticks=range(len(SAMPLERS)), xticklabels=names)
    axes[0].set_ylabel("worst of 4 batches' loss / median")
    axes[0].legend()
    plots.save(figure, args.plot)


if __name__ == "__main__":
    main()
