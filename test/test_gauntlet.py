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


@pytest.mark.parametrize("fault", ["shifted targets", "other features"])
@pytest.mark.parametrize("seed, at, lasts", [(9088, 40, 64), (8619, 37, 67)])
def test_bad_data_at_the_start_does_not_become_the_yardstick(seed, fault, at, lasts):
    """It fills the reference, and the model gets worse on that as it learns the good data."""
    trial = Trial(seed)
    trial.fault, trial.at, trial.lasts = fault, at, lasts
    twin, run = trial.run(guarded=False, faulty=False), trial.run(guarded=True)
    assert run["last_lr"] == trial.lr and is_as_good(run, twin), (run, twin)


@pytest.mark.parametrize("seed", [7684, 7874])
def test_a_corpus_that_is_only_harder_is_trained_on(seed):
    """It doubles the loss on the earlier data, but what the model has learnt still serves on it."""
    trial = Trial(seed)
    assert (trial.data, trial.fault) == ("new corpus", None)
    twin, run = trial.run(guarded=False, faulty=False), trial.run(guarded=True)
    assert not is_touched(run, twin), run


@pytest.mark.parametrize("seed", [8363, 10432])
def test_a_young_run_does_not_wait_for_damage_to_heal(seed):
    """It would soon be back at the level of its best snapshot, and stay behind for good."""
    trial = Trial(seed)
    assert trial.fault and trial.at < 120
    twin, run = trial.run(guarded=False, faulty=False), trial.run(guarded=True)
    assert run["went_back_to"] and is_as_good(run, twin), (run, twin)


def test_a_rate_above_base_lr_is_no_warm_up():
    """It leaves a regression noisy, at under the rise of the loss that a warm-up may cause."""
    trial = Trial(6607)
    trial.fault, trial.steps, trial.at = "rate stays high", 600, 450
    twin, run = trial.run(guarded=False, faulty=False), trial.run(guarded=True)
    assert run["last_lr"] < trial.lr and is_as_good(run, twin), (run, twin)
