"""False alarms: count the guard's interventions in healthy runs on real speech."""

import torch

from .an4 import Setup, Training, arguments, side_by_side

# Small batches have the noisiest gradients, so they are the hardest test of the spike rule.
RUNS = [
    Setup("lstm", 4, 64, 3e-3, "one-cycle", batch=4, epochs=17, augment=False, seed=2),
    Setup("lstm", 4, 48, 2e-3, batch=4, epochs=17, clip=None, seed=1),
    Setup("lstm", 4, 48, 1e-3, batch=2, epochs=12, sampler="instance_shuffle", seed=5),
    Setup("relu", 4, 48, 1e-3, batch=3, epochs=9, clip=None, seed=4),
    Setup("gru", 4, 32, 2e-3, batch=3, epochs=5, sampler="batch_shuffle", sortagrad=True, seed=3),
    Setup("relu", 4, 48, 1e-3, "anneal", batch=4, epochs=4, amp=torch.bfloat16, seed=6),
]


def train(speech, setup):
    run = Training(speech, setup, guarded=True)
    losses = [run.step(batch)[0] for _, _, batch in run.batches()]
    return len(losses), run.incidents(), f"dev WER {run.score('dev')[1]:.1f}"


def main():
    args = arguments(__doc__)
    total = interventions = 0
    results = side_by_side(train, [(setup,) for setup in RUNS], args)
    for setup, (steps, incidents, note) in zip(RUNS, results):
        print(f"{setup}\n  {steps} steps, {note}, {len(incidents)} incidents", flush=True)
        for incident in incidents:
            print(f"  {incident['kind']} at step {incident['step']}: {incident['message']}")
        total, interventions = total + steps, interventions + len(incidents)
    print(f"{interventions} incidents in {total} steps")


if __name__ == "__main__":
    main()
