"""Does a smaller batch buy WER at the cost of stability?"""

import itertools
import math
import statistics
from pathlib import Path

from . import plots
from .an4 import Setup, Training, arguments, side_by_side

BATCHES = (4, 16, 64)
RAMP_STEPS = 200


def wer(speech, batch, epochs, seed):
    run = Training(speech, Setup("lstm", 4, 96, 5e-3, batch=batch, epochs=epochs, seed=seed), False)
    for _, _, next_batch in run.batches():
        run.step(next_batch)
    return run.score("dev")[1]


def fatal_rate(speech, batch, epochs, seed):
    """The rate at which a ReLU RNN turns NaN, as the rate climbs from 0.001 to 0.3."""
    run = Training(speech, Setup("relu", 4, 96, 1e-3, batch=batch, epochs=99, seed=seed), False)
    for step, (_, _, next_batch) in zip(range(RAMP_STEPS), run.batches()):
        rate = run.optimizer.param_groups[0]["lr"] = 1e-3 * 300 ** (step / RAMP_STEPS)
        run.step(next_batch)
        if run.is_dead():
            return rate
    return math.inf


def main():
    args = arguments(__doc__, seeds=3, epochs=16, plot=Path("docs/images/batch-size.png"))
    cases = list(itertools.product(BATCHES, [args.epochs], range(args.seeds)))
    figure, axes = plots.panels(2)
    for panel, measure, label in zip(axes, (wer, fatal_rate), ("dev WER (%)", "rate at first NaN")):
        results = side_by_side(measure, cases, args)
        for batch in BATCHES:
            values = list(itertools.islice(results, args.seeds))
            each = ", ".join(f"{value:.3g}" for value in values)
            print(f"batch {batch}: {label} {statistics.mean(values):.3g} ({each})", flush=True)
            panel.plot([batch] * args.seeds, values, "o", color="C0", alpha=0.7)
        panel.set(xscale="log", xlabel="mean cuts a batch", ylabel=label, ylim=(0, None))
        panel.set_xticks(BATCHES, BATCHES)
        panel.minorticks_off()
    plots.save(figure, args.plot)


if __name__ == "__main__":
    main()
