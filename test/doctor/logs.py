"""Made-up runs, logged as icefall logs them, for the faults that no real log at hand shows."""

import json
import math
import random
from datetime import datetime, timedelta


def learning(step):
    return 0.2 + 1.5 / (1 + step / 500)


def make_log(
    loss=learning,
    *,
    steps=8000,
    epoch_size=2000,
    first_step=0,
    scale=lambda step: 16.0,
    valid=None,
    lr=lambda step: 0.03,
    rank=None,
    done=True,
    day=1,
    noise=0.1,
    seed=0,
    after=None,
    **params,
):
    """``after`` maps a step to a further message. ``scale=None`` is fp32."""
    rng = random.Random(seed)
    usual = {"base_lr": 0.045, "max_duration": 1000, "start_epoch": 1, "start_batch": 0}
    params = {**usual, "log_interval": 50, **params}
    lines, total, frames = [], 0.0, 0.0

    def say(step, message):
        time = datetime(2024, 1, day) + timedelta(seconds=step - first_step)
        who = "" if rank is None else f"({rank}/2) "
        lines.append(f"{time},000 INFO [train.py:1] {who}{message}")

    say(first_step, "Training started")
    say(first_step, json.dumps(params, indent=2))
    for step in range(first_step, steps):
        epoch, batch = step // epoch_size + 1, step % epoch_size
        if params.get("start_batch") and epoch == first_step // epoch_size + 1:
            batch = step - first_step
        value = loss(step) * math.exp(rng.gauss(0, noise))
        keep = 0.995 if batch else 0.0
        total = total * keep + (value if math.isfinite(value) else 0.0)  # as MetricsTracker adds
        frames = frames * keep + 1
        if batch % params["log_interval"] == 0:
            say(
                step,
                f"Epoch {epoch}, batch {batch}, loss[loss={value:.4g}, over 9000.00 frames. ],"
                f" tot_loss[loss={total / frames:.4g}, over {9000 * frames:.2f} frames. ],"
                f" batch size: 40, lr: {lr(step):.2e}, "
                + (f"grad_scale: {scale(step)}" if scale else ""),
            )
        if valid and batch == 0:
            say(step, f"Epoch {epoch}, validation: loss={valid(step):.4g}, over 900.00 frames. ")
        if after and step in after:
            say(step, after[step])
        if (step + 1) % 3000 == 0:
            say(step, f"Saving checkpoint to exp/checkpoint-{step + 1}.pt")
        if (step + 1) % epoch_size == 0:
            say(step, f"Saving checkpoint to exp/epoch-{epoch}.pt")
    if done:
        say(steps, "Done!")
    return "\n".join(lines) + "\n"


def kinds(report):
    return [finding["kind"] for finding in report["findings"]]


def decaying(step):
    return learning(min(step, 6500)) * (1 + max(0, step - 6500) / 10_000)
