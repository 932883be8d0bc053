"""State and the rate in force survive a restart."""

import json
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from icefall_stability import Guard
from icefall_stability.testing import GradientSpike, InfLoss, NanWeight, OutOfMemory

from .rig import Eden, Net, ctc, fail_again, make_batch


def warm_then_cosine(optimizer):
    parts = [
        lr_scheduler.LinearLR(optimizer, 0.5, total_iters=3),
        lr_scheduler.CosineAnnealingLR(optimizer, 500),
    ]
    return lr_scheduler.SequentialLR(optimizer, parts, [3])


SCHEDULERS = [
    None,
    Eden,
    partial(Eden, old=True),
    partial(lr_scheduler.ExponentialLR, gamma=0.999),
    partial(lr_scheduler.LambdaLR, lr_lambda=lambda n: 1 / (1 + n / 100)),
    lambda o: lr_scheduler.OneCycleLR(o, [g["lr"] for g in o.param_groups], total_steps=500),
    warm_then_cosine,
]
pytestmark = pytest.mark.filterwarnings("ignore:The epoch parameter")


def rates(run):
    return [group["lr"] for group in run.optimizer.param_groups]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("stop", [15, 33, 35, 40])
def test_resume_equals_no_interruption(rig, scheduler, stop):
    faults = [OutOfMemory(5), InfLoss(12), GradientSpike(17), NanWeight(33), NanWeight(36)]
    options = {"scheduler": scheduler, "snapshot_every": 10, "clip_running": 1.2}
    whole, first = rig(**options), rig(**options)
    whole.train(55, faults=faults)
    first.train(stop, faults=faults)
    checkpoint = first.checkpoint()
    checkpoint["stability"] = json.loads(json.dumps(checkpoint["stability"]))
    second = rig(first.exp_dir, **options, checkpoint=checkpoint)
    second.train(55 - stop, faults=faults)
    assert torch.equal(second.weights(), whole.weights()) and rates(second) == rates(whole)
    assert (second.guard.rollbacks, second.guard.base_lr) == (2, whole.guard.base_lr)
    assert not second.incidents("resume")


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("guarded_before", [True, False])
def test_a_lower_rate_wins(rig, scheduler, guarded_before):
    first = rig(lr=0.045, scheduler=scheduler)
    first.train(6)
    checkpoint = first.checkpoint()
    if not guarded_before:
        del checkpoint["stability"]
    second = rig(lr=0.02, scheduler=scheduler, checkpoint=checkpoint)
    first.train(2), second.train(2)
    assert rates(second) == pytest.approx([rate * 0.02 / 0.045 for rate in rates(first)])
    assert second.guard.base_lr == 0.02
    (incident,) = second.incidents()
    assert "base_lr 0.02 is in force, in place of the checkpoint's 0.045" in incident["message"]


def test_a_back_off_after_the_last_checkpoint_survives(rig):
    first = rig(scheduler=Eden)
    first.train(5)
    checkpoint = first.checkpoint()
    fail_again(first, 3, lasting=1)
    first.step()
    second = rig(first.exp_dir, scheduler=Eden, checkpoint=checkpoint)
    assert (second.guard.base_lr, second.guard.rollbacks) == (0.0025, 3)
    assert second.scheduler.base_lrs == [0.00125, 0.0025]
    assert rig(first.exp_dir).guard.base_lr == 0.01  # a fresh start is a new run


@pytest.mark.parametrize("load_first", [True, False])
@pytest.mark.parametrize("scheduler", SCHEDULERS[1:4])
def test_without_params_in_either_order(rig, scheduler, load_first):
    first = rig(scheduler=scheduler)
    fail_again(first, 2)
    first.train(2)
    saved = first.checkpoint()
    model = Net()
    weight, *rest = model.parameters()
    optimizer = torch.optim.Adam([{"params": [weight], "lr": 0.005}, {"params": rest}], lr=0.01)
    schedule = scheduler(optimizer)
    for now in (load_first, not load_first):
        if now:
            optimizer.load_state_dict(saved["optimizer"])
            schedule.load_state_dict(saved["scheduler"])
        else:
            guard = Guard(model, optimizer, schedule, exp_dir=first.exp_dir)
            guard.load_state_dict(first.guard.state_dict())
    guard.step(make_batch(1), ctc), first.step()
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx(rates(first))


def test_a_rate_annealed_by_hand_is_kept(rig):
    first = rig()
    first.train(3)
    for group in first.optimizer.param_groups:
        group["lr"] /= 1.1
    second = rig(checkpoint=first.checkpoint())
    second.step()
    assert rates(second) == rates(first)


@pytest.mark.parametrize("lacks", ["optimizer", "scheduler"])
def test_a_partial_checkpoint_gets_a_loud_warning(rig, lacks, caplog):
    first = rig(scheduler=Eden)
    first.train(3)
    rig(scheduler=Eden, checkpoint={**first.checkpoint(), lacks: None})
    assert f"THE CHECKPOINT HAS NO {lacks.upper()} STATE" in caplog.text


def test_a_rate_that_jumps_gets_a_loud_warning(rig, caplog):
    scheduler = partial(lr_scheduler.ExponentialLR, gamma=0.8)
    first = rig(scheduler=scheduler)
    first.train(10)
    checkpoint = {**first.checkpoint(), "optimizer": None, "scheduler": None}
    rig(scheduler=scheduler, checkpoint=checkpoint).step()
    assert "THE LEARNING RATE JUMPED ON LOAD" in caplog.text


def test_an_optimizer_that_the_script_has_not_loaded_is_loaded(rig):
    first = rig(scheduler=Eden)
    first.train(3)
    checkpoint = first.checkpoint()
    second = rig(scheduler=Eden, checkpoint={**checkpoint, "optimizer": None, "scheduler": None})
    second.guard.resume(checkpoint)
    first.train(2), second.train(2)
    assert second.fingerprint() == first.fingerprint()


def test_foreign_states_are_refused_by_name(run):
    state = run.guard.state_dict()
    for bad, cause in (
        ({**state, "version": 99}, "Upgrade"),
        (run.checkpoint(), "not a guard's state"),
        ({"version": 1}, "damaged"),
    ):
        with pytest.raises(ValueError, match=cause):
            run.guard.load_state_dict(bad)


@pytest.mark.parametrize("old, in_force", [(True, 0.02), (False, 0.045)])
def test_a_higher_rate_does_what_it_does_without_the_guard(rig, old, in_force):
    first = rig(lr=0.02, scheduler=partial(Eden, old=old))
    first.train(3)
    second = rig(lr=0.045, scheduler=partial(Eden, old=old), checkpoint=first.checkpoint())
    second.step()
    assert second.guard.base_lr == second.scheduler.base_lrs[1] == in_force


@pytest.mark.parametrize("scheduler", SCHEDULERS[2:])
def test_a_lower_rate_wins_on_a_stock_checkpoint_without_resume(rig, scheduler):
    run = rig(lr=0.045, scheduler=scheduler)
    for _ in range(6):
        run.stock_step()
    before, params = rates(run), {"base_lr": 0.02}
    guard = Guard(run.model, run.optimizer, run.scheduler, exp_dir=run.exp_dir, params=params)
    guard.step(make_batch(1), ctc)
    assert rates(run) == pytest.approx([rate * 0.02 / 0.045 for rate in before], rel=0.2)


def test_the_guard_counts_if_the_script_does_not(rig):
    run = rig(scheduler=Eden)
    for number in range(5):
        run.guard.step(make_batch(number), ctc)
    assert run.scheduler.batch == 4


def test_a_state_with_a_count_of_clean_steps_loads(run):
    run.train(3)
    state = run.guard.state_dict()
    run.guard.load_state_dict({**state, "counts": {**state["counts"], "clean_steps": 3}})
    assert run.guard.state_dict()["counts"] == state["counts"]
