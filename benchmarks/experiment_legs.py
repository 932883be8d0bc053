"""Training in three legs: reloading the model alone, against a full resume."""

import itertools
import statistics
import tempfile
from pathlib import Path

from icefall_stability import load_latest_checkpoint, save_checkpoint

from . import plots
from .an4 import Setup, Training, arguments, side_by_side

ARMS = ("model alone", "full resume")


def train(speech, setup, arm):
    """The rate falls by 1.1 an epoch, as in deepspeech.torch."""
    leg, losses = setup.epochs // 3, []
    with tempfile.TemporaryDirectory() as exp_dir:
        for first in range(0, 3 * leg, leg):
            run = Training(speech, setup, guarded=True)
            if checkpoint := load_latest_checkpoint(exp_dir):
                run.model.load_state_dict(checkpoint["model"])
                if arm == "full resume":
                    run.optimizer.load_state_dict(checkpoint["optimizer"])
                    run.scheduler.load_state_dict(checkpoint["scheduler"])
                    run.params["batch_idx_train"] = checkpoint["batch_idx_train"]
                    run.guard.resume(checkpoint)
            for epoch in range(first, first + leg):
                steps = [run.step(batch)[0] for _, _, batch in run.batches([epoch])]
                losses.append(statistics.mean(loss for loss in steps if loss == loss))
            path = Path(exp_dir, f"epoch-{first + leg}.pt")
            save_checkpoint(path, run.model, None, run.params, run.optimizer, run.scheduler)
    return losses, run.score("dev")[1]


def main():
    args = arguments(__doc__, seeds=3, epochs=24, plot=Path("docs/images/legs.png"))
    cases = [
        (Setup("lstm", 4, 96, 8e-3, "anneal", args.epochs, seed=seed), arm)
        for arm in ARMS
        for seed in range(args.seeds)
    ]
    results = side_by_side(train, cases, args)
    figure, (curves, finals) = plots.panels(2)
    for number, arm in enumerate(ARMS):
        losses, wers = zip(*itertools.islice(results, args.seeds))
        each = ", ".join(f"{wer:.1f}" for wer in wers)
        last = statistics.mean(curve[-1] for curve in losses)
        print(f"{arm}: dev WER {statistics.mean(wers):.1f} ({each}), last training loss {last:.3f}")
        for seed, curve in enumerate(losses):
            label = None if seed else arm
            curves.plot(range(1, len(curve) + 1), curve, color=f"C{3 - 3 * number}", label=label)
        finals.plot([number] * args.seeds, wers, "o", color=f"C{3 - 3 * number}")
    curves.set(xlabel="epoch", ylabel="training loss a frame", yscale="log")
    curves.legend()
    finals.margins(y=0.5)
    finals.set(
        ylabel="dev WER (%)", xticks=[0, 1], xticklabels=ARMS, xlim=(-0.5, 1.5), ylim=(0, None)
    )
    plots.save(figure, args.plot)


if __name__ == "__main__":
    main()
