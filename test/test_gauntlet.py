"""A slice of the gauntlet, with its toy tasks and Adam, on seeds that the rules were tuned on.

It keeps what works from breaking. The benchmark reports on other seeds, misses included.
"""

import pytest

from benchmarks.gauntlet.trial import Trial
from benchmarks.gauntlet.verdicts import is_as_good, is_touched

SEEDS = [seed for seed in range(40) if Trial(seed).steps == 400][:10]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_run_ends_as_its_twin_does(seed):
    trial = Trial(seed)
    twin, run = trial.run(guarded=False, faulty=False), trial.run(guarded=True)
    assert is_as_good(run, twin), (trial.describe(), run, twin)
    assert trial.fault or not is_touched(run, twin), (trial.describe(), run)


def test_a_rate_above_base_lr_is_no_warm_up():
    """It leaves a regression noisy, at under the rise of the loss that a warm-up may cause."""
    trial = Trial(6607)
    trial.fault, trial.steps, trial.at = "rate stays high", 600, 450
    twin, run = trial.run(guarded=False, faulty=False), trial.run(guarded=True)
    assert run["last_lr"] < trial.lr and is_as_good(run, twin), (run, twin)
