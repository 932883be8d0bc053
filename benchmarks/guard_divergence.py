"""Nothing injected: a ReLU-RNN DeepSpeech2 at ten times its rate, stock and guarded."""

import statistics
from dataclasses import replace

from icefall_stability import TrainingAborted

from .an4 import Setup, Training, arguments, side_by_side


def train(speech, setup, guarded):
    run = Training(speech, setup, guarded)
    steps = 0
    try:
        for steps, (_, _, batch) in enumerate(run.batches(), start=1):
            run.step(batch)
            if not guarded and run.is_dead():
                return None, f"NaN weights at step {steps}"
    except TrainingAborted:
        return None, f"stopped at step {steps}"
    returns = [f"{i['step']}->{i['to_step']}" for i in run.incidents() if i["kind"] == "rollback"]
    wer = run.score("test")[1]
    note = f"WER {wer:.1f} (dev {run.score('dev')[1]:.1f}) after {steps} steps"
    note += f", {run.updates()} updates"
    if guarded:
        note += f", base_lr {run.guard.base_lr:.2g}, rollbacks {returns}, {run.kinds()}"
        note += f", {len(run.guard.quarantined)} in quarantine"
    return wer, note


def main():
    args = arguments(__doc__, seeds=5, epochs=20, tuned_lr=3e-3)
    tuned = Setup(rnn="relu", lr=args.tuned_lr, epochs=args.epochs)
    tenfold = replace(tuned, lr=10 * tuned.lr)
    late = replace(tenfold, schedule="one-cycle")
    arms = {
        "tenfold, stock": (tenfold, False, args.seeds),
        "tenfold, guarded": (tenfold, True, args.seeds),
        "tuned, guarded": (tuned, True, args.seeds),
        "late (one-cycle to tenfold), stock": (late, False, 1),
        "late (one-cycle to tenfold), guarded": (late, True, 1),
    }
    for name, (setup, guarded, seeds) in arms.items():
        cases = [(replace(setup, seed=seed), guarded) for seed in range(seeds)]
        wers = []
        for seed, (wer, note) in enumerate(side_by_side(train, cases, args)):
            print(f"{name}, seed {seed}: {note}", flush=True)
            wers += [] if wer is None else [wer]
        mean = f", mean WER {statistics.mean(wers):.1f}" if wers else ""
        print(f"== {name}: {len(wers)} of {seeds} finished{mean}", flush=True)


if __name__ == "__main__":
    main()
