import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from icefall_stability import WarmupAnneal, back_off_base_lr


def build(*args, **kwargs):
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))], "lr": lr} for lr in (1.0, 0.1)]
    optimizer = torch.optim.SGD(groups, lr=1.0)
    return optimizer, WarmupAnneal(optimizer, *args, **kwargs)


def rates(optimizer, scheduler, updates):
    """The rate that each of the next updates is made with."""
    used = []
    for _ in range(updates):
        used.append(optimizer.param_groups[0]["lr"])
        assert optimizer.param_groups[1]["lr"] == pytest.approx(used[-1] / 10)
        optimizer.step()
        scheduler.step()
    return used


@given(warmup=st.integers(1, 20), power=st.floats(-2, 0))
def test_rates_follow_the_formula(warmup, power):
    expected = [u / warmup if u <= warmup else (u / warmup) ** power for u in range(1, 31)]
    assert rates(*build(warmup, power=power), 30) == pytest.approx(expected)


def test_warmup_in_epochs_equals_that_many_steps():
    assert rates(*build(warmup_epochs=1.5, steps_per_epoch=4), 9) == rates(*build(6), 9)


def test_plateau_anneals_once_for_each_patience_and_a_new_best_resets_the_count():
    optimizer, scheduler = build(0, power=0, patience=3)
    losses = [5, 6, 6, 4, 4, math.nan, -math.inf, 7, 7, 7]
    annealed = [index for index, loss in enumerate(losses) if scheduler.step_validation(loss)]
    assert annealed == [6, 9]
    assert rates(optimizer, scheduler, 2) == [0.75**2] * 2


def test_no_patience_never_anneals():
    _, scheduler = build(0)
    assert not any(scheduler.step_validation(1.0) for _ in range(10))


def test_state_round_trip_sets_the_rate_of_a_fresh_optimizer():
    first, second = build(4, patience=2), build(4, patience=2)
    rates(*first, 6)
    for loss in (1, 2, 2, 2):
        first[1].step_validation(loss)
    second[1].load_state_dict(first[1].state_dict())
    assert rates(*second, 3) == rates(*first, 3)
    assert second[1].step_validation(2)


def test_back_off_lasts():
    lowered, untouched = build(4), build(4)
    rates(*lowered, 2)
    assert back_off_base_lr(1.0, *lowered) == 0.5
    assert rates(*lowered, 6) == pytest.approx([rate / 2 for rate in rates(*untouched, 8)[2:]])


def test_newer_state_is_refused():
    _, scheduler = build(4)
    with pytest.raises(ValueError, match="newer icefall_stability"):
        scheduler.load_state_dict({**scheduler.state_dict(), "version": 2})


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({}, "either warmup_steps"),
        ({"warmup_epochs": 1}, "steps_per_epoch"),
        ({"warmup_steps": 1, "warmup_epochs": 1, "steps_per_epoch": 5}, "either"),
        ({"warmup_steps": math.nan}, "warm-up is nan"),
        ({"warmup_steps": 1, "power": 0.5}, "power is 0.5"),
        ({"warmup_steps": 1, "patience": -1}, "patience is -1"),
        ({"warmup_steps": 1, "plateau_factor": 1}, "plateau_factor is 1"),
    ],
)
def test_bad_settings_name_their_cause(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        build(**arguments)
