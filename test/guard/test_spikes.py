"""A spike is skipped; a change in the loss or the data is not a failure."""

import pytest
import torch

from icefall_stability.testing import GradientSpike

from .rig import ctc


def times(factor):
    return lambda model, batch: factor * ctc(model, batch)[0]


def test_rejected_step_leaves_no_trace(run):
    run.train(20)
    before = run.fingerprint()
    assert run.step(faults=[GradientSpike(factor=100)]).reason == "spike"
    assert run.fingerprint() == before
    assert run.step().applied and [i["kind"] for i in run.incidents()] == ["spike"]


@pytest.mark.parametrize("factor, applied", [(40, True), (1000, False)])
def test_a_clipper_is_left_to_deal_with_a_lesser_spike(rig, factor, applied):
    plain, clipped = rig(), rig(clip_running=2.0)
    for run in (plain, clipped):
        run.train(20)
    assert not plain.step(loss_fn=times(factor)).applied
    assert clipped.step(loss_fn=times(factor)).applied == applied


def test_long_batches_among_short_ones_are_no_spikes(rig):
    run = rig(lr=1e-4)
    for _ in range(12):
        assert run.step(run.next_batch(tokens=3)).applied
        assert run.step(run.next_batch(tokens=40)).applied


@pytest.mark.parametrize("factor", [5, 100, 0.01])
def test_a_lasting_change_of_the_loss_weights_is_accepted(run, factor):
    run.train(60)
    steps = run.train(200, times(factor))
    assert sum(not step.applied for step in steps) <= 6
    assert {i["kind"] for i in run.incidents()} <= {"spike"}


def test_hard_data_that_keeps_coming_is_learned(rig):
    run = rig(lr=1e-4)
    run.train(20)
    steps = [run.step(loss_fn=times(30 if n % 3 == 0 else 1)) for n in range(90)]
    assert all(step.applied for step in steps[30:]) and run.guard.rollbacks == 0


def test_a_spike_stands_out_from_recent_batches_not_the_first(run):
    run.train(320)
    assert run.step(loss_fn=times(1000)).reason == "spike"


def test_a_loss_whose_weights_creep_up_is_no_decay(rig):
    run = rig(lr=1e-5)
    run.train(30)
    assert all(run.step(loss_fn=times(1 + n / 100)).applied for n in range(150))
    assert not run.incidents()


def with_one_in_twenty(run, change):
    run.train(150)
    steps = []
    for n in range(200):
        batch = run.next_batch()
        batch["inputs"] = change(batch["inputs"]) if n % 20 == 0 else batch["inputs"]
        steps.append(run.step(batch))
    return steps


def test_a_hard_batch_in_twenty_is_data(run):
    steps = with_one_in_twenty(run, lambda inputs: inputs + 0.5 * torch.randn_like(inputs))
    assert sum(not step.applied for step in steps) <= 3 and not run.guard.rollbacks


def test_a_wrong_batch_in_twenty_is_no_runaway(run):
    """It multiplies the gradient norm and the loss, since both were near zero."""
    with_one_in_twenty(run, lambda inputs: inputs.flip(-1))
    assert run.guard.base_lr == 0.01 and run.dev_loss() < 0.1


def test_huge_spikes_are_never_data(run):
    steps = run.train(100, faults=[GradientSpike(n, factor=1e6) for n in range(3, 100, 10)])
    assert [step.reason for step in steps[2::10]] == ["spike"] * 10


def test_spikes_that_keep_coming_are_scaled_down(run):
    steps = run.train(60, faults=[GradientSpike(n, factor=1e6) for n in range(30, 36)])
    assert [step.applied for step in steps[29:35]] == [False] * 3 + [True] * 3
    assert max(state["exp_avg_sq"].max() for state in run.optimizer.state.values()) < 1e3
