"""The time of a step that finds a new bad cut, with an empty quarantine and with a large one."""

from __future__ import annotations

import logging
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import torch

from icefall_stability import Guard, GuardConfig


def milliseconds(in_quarantine: int, steps: int = 100) -> float:
    """The median over steps that each have one cut with NaN among eight."""
    model, times = torch.nn.Linear(80, 1), []
    with tempfile.TemporaryDirectory() as exp_dir:
        path = Path(exp_dir, "stability", "quarantine.txt")
        path.parent.mkdir()
        path.write_text("".join(f"{n}  # unreadable, step 1, 5 s.\n" for n in range(in_quarantine)))
        optimizer = torch.optim.Adam(model.parameters())
        guard = Guard(model, optimizer, exp_dir=exp_dir, config=GuardConfig(max_bad_share=1))
        for step in range(steps):
            cuts = [SimpleNamespace(id=f"{step}-{row}", duration=1.0) for row in range(8)]
            inputs = torch.randn(8, 100, 80)
            inputs[0] = torch.nan
            batch = {"inputs": inputs, "supervisions": {"cut": cuts}}
            start = time.process_time()
            guard.step(batch, lambda model, batch: model(batch["inputs"]).square().sum())
            times.append(time.process_time() - start)
    return 1000 * statistics.median(times)


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    empty, large = milliseconds(0), milliseconds(50_000)
    print(f"Empty: {empty:.1f} ms. With 50,000: {large:.1f} ms, or {large / empty:.2f} times that.")
