"""What the guard's sampling of activations costs a healthy run of the small Zipformer."""

import argparse
import contextlib
import logging
import random
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch

from icefall_stability.guard.reporting.activations import ActivationHistory

from . import speech
from .model import tensor_cores
from .runs import CASES, Run, guarded

PASSES = 3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("an4", type=Path, help="AN4 in LibriSpeech's layout")
    an4 = parser.parse_args().an4
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    run = Run(CASES["healthy"], 0, *speech.train_and_test(an4))

    spy = mock.patch.object(
        ActivationHistory, "sampling", autospec=True, side_effect=ActivationHistory.sampling
    )
    with spy as sampling, tempfile.TemporaryDirectory() as folder:
        result = guarded(run, Path(folder, "log"))["guarded"]
    share = sampling.call_count / result["drawn"]
    print(f"{sampling.call_count} of {result['drawn']} steps sampled; weights {result['weights']}")

    run.model.train()
    history = ActivationHistory(run.model, torch.device("cpu"))
    ratios = []
    with tensor_cores(run.case.largest):
        for n, batch in enumerate(batch for _ in range(PASSES) for batch in run.loader):
            ways = {"plain": contextlib.nullcontext(), "sampled": history.sampling(n)}
            order = sorted(ways, reverse=n % 2)
            seconds = {way: _time_a_pass(run, batch, n, ways[way]) for way in order}
            ratios.append(seconds["sampled"] / seconds["plain"])
    extra = statistics.median(ratios) - 1
    print(
        f"A sampled forward and backward pass takes {extra:.1%} longer: {extra * share:.2%} in all"
    )


def _time_a_pass(run, batch, seed, context):
    random.seed(seed)  # Zipformer skips modules at random
    torch.manual_seed(seed)
    run.optimizer.zero_grad()
    began = time.process_time()
    with context:
        with torch.autocast("cpu", run.case.dtype):
            loss, _ = speech.ctc_loss(run.model, batch)
        loss.backward()
    return time.process_time() - began


if __name__ == "__main__":
    main()
