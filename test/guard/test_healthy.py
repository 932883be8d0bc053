"""A healthy run is left bit for bit as it would have been."""

import json
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from icefall_stability import Guard, GuardConfig

from .rig import Eden, Net, ctc, fingerprint, make_batch

SCHEDULERS = [
    None,
    Eden,
    partial(lr_scheduler.OneCycleLR, max_lr=[0.005, 0.01], total_steps=100),
    partial(lr_scheduler.ExponentialLR, gamma=0.99),
]


def train_stock(stock, steps, **options):
    for _ in range(steps):
        stock.stock_step(**options)
    return stock.fingerprint()


@pytest.mark.parametrize("scheduler", SCHEDULERS)
@pytest.mark.parametrize("clip", [None, 5.0])
def test_identical_to_the_stock_loop(rig, scheduler, clip):
    options = {"scheduler": scheduler, "net": partial(Net, dropout=0.1)}
    expected = train_stock(rig(**options), 60, clip=clip), torch.rand(1)
    run = rig(**options, clip_norm=clip)
    assert all(step.applied for step in run.train(60))
    assert (run.fingerprint(), torch.rand(1)) == expected
    assert not run.incidents()


@pytest.mark.filterwarnings("ignore:Detected call of")
@pytest.mark.parametrize("scheduler", SCHEDULERS[1:3])
def test_fp16_overflow_is_routine(rig, fp16, scheduler):
    stock = rig(**fp16(2.0**20, growth_interval=5), scheduler=scheduler)
    expected = train_stock(stock, 40, clip=5.0)
    run = rig(**fp16(2.0**20, growth_interval=5), scheduler=scheduler, clip_norm=5.0)
    calls = []
    steps = run.train(40, lambda model, batch: calls.append(model.training) or ctc(model, batch))
    assert {step.reason for step in steps} == {"overflow", None}
    assert run.fingerprint() == expected
    assert run.scaler.state_dict() == stock.scaler.state_dict()
    assert sum(calls) == 40 and not run.incidents()


def test_bf16(rig):
    expected = train_stock(rig(amp_dtype=torch.bfloat16), 20)
    run = rig(amp_dtype=torch.bfloat16)
    run.train(20)
    assert run.fingerprint() == expected


@pytest.mark.parametrize("scale", [3.0, 2.0**60, 2.0**118])
def test_any_scale_under_bf16_is_the_stock_one(rig, fp16, scale):
    """The norm of the scaled gradient overflows long before the gradient does."""
    stock, run = (
        rig(**{**fp16(scale, growth_interval=1), "amp_dtype": torch.bfloat16}, clip_norm=5.0)
        for _ in "ab"
    )
    expected = train_stock(stock, 12, clip=5.0)
    assert any(step.reason for step in run.train(12)) == (scale > 2.0**100)
    assert run.fingerprint() == expected and not run.incidents()
    assert run.scaler.state_dict() == stock.scaler.state_dict()


def test_a_sum_that_overflows_at_a_large_scale_is_skipped(rig, fp16):
    run = rig(**fp16(2.0**127), accumulate=2, clip_running=2.0)
    before = run.weights()
    run.train(2, lambda model, batch: model.out.bias.sum())
    assert torch.equal(run.weights(), before) and run.scaler.get_scale() == 2.0**126
    assert not run.incidents()


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_accumulation_equals_one_large_batch(rig, reduction):
    options = {"net": partial(Net, norm=False), "optimizer": torch.optim.SGD, "lr": 1e-3}
    run, stock = rig(**options, accumulate=3, loss_reduction=reduction), rig(**options)
    assert [(s.counted, s.applied) for s in run.train(3)] == [(True, False)] * 2 + [(True, True)]
    total = sum(ctc(stock.model, make_batch(n))[0] for n in (1, 2, 3))
    stock.stock_step(loss_fn=lambda *_: (total / (3 if reduction == "mean" else 1), None))
    torch.testing.assert_close(run.weights(), stock.weights())


def test_accumulation_survives_a_change_of_scale(rig, fp16):
    runs = [rig(**fp16(), accumulate=2, optimizer=torch.optim.SGD, lr=1e-3) for _ in "ab"]
    for run, scale in zip(runs, (1.0, 4.0)):
        run.step()
        run.scaler.update(scale)
        assert run.step().applied
    torch.testing.assert_close(runs[0].weights(), runs[1].weights(), atol=1e-4, rtol=0)


def test_a_script_that_accumulates_by_its_own_count(rig):
    run, stock = rig(loss_reduction="mean"), rig()
    for number in range(1, 12):
        update = number in (2, 5, 6, 11)
        run.params["batch_idx_train"] += update
        assert run.guard.step(make_batch(number), ctc, update=update).applied == update
        ctc(stock.model, make_batch(number))[0].backward()
        if update:
            stock.optimizer.step(), stock.optimizer.zero_grad()
    assert run.fingerprint() == stock.fingerprint()
    assert run.guard.state_dict()["progress"]["step"] == 4


def test_an_update_is_made_although_its_last_batch_is_rejected(rig):
    run, plain = rig(), rig()
    run.guard.step(make_batch(1), ctc, update=False), plain.step()
    step = run.guard.step(make_batch(2), lambda m, b: ctc(m, b)[0] * torch.nan, update=True)
    assert (step.applied, step.counted) == (True, False)
    assert run.fingerprint() == plain.fingerprint()


def test_flush_applies_what_is_held(rig):
    run, plain = rig(accumulate=4), rig()
    run.step(), plain.step()
    assert run.guard.flush() and not run.guard.flush()
    assert run.fingerprint() == plain.fingerprint()


def test_running_clip_follows_the_median(rig):
    run = rig(optimizer=torch.optim.SGD, lr=1e-6, clip_running=1.5)
    median = torch.tensor([step.grad_norm for step in run.train(9)]).median()
    gradients = []
    run.optimizer.step = lambda: gradients.extend(
        p.grad.flatten() + 0 for p in run.model.parameters()
    )
    step = run.step(loss_fn=lambda model, batch: 4 * ctc(model, batch)[0])
    assert step.grad_norm > 3 * median
    torch.testing.assert_close(torch.cat(gradients).norm(), 1.5 * median)


def test_any_batch_and_no_params(tmp_path):
    model = torch.nn.Linear(2, 1)
    guard = Guard(model, torch.optim.SGD(model.parameters(), 0.1), exp_dir=tmp_path)
    loss_fn = lambda model, batch: model(batch[0]).square().sum()  # noqa: E731
    assert guard.step((torch.ones(3, 2),), loss_fn).applied
    before = fingerprint(model)
    assert not guard.step((torch.full((3, 2), torch.nan),), loss_fn).applied
    assert fingerprint(model) == before and guard.base_lr == 0.1


def test_a_mask_of_infinities_is_no_fault(rig):
    def net():
        model = Net()
        model.register_buffer("mask", torch.full((3,), -torch.inf))
        return model

    assert all(step.applied for step in rig(net=net).train(3))


def test_params_stay_printable(run):
    run.train(3)
    assert json.loads(json.dumps(run.params))["stability"]["version"] == 3


def test_refusals(tmp_path):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(ValueError, match="one optimizer"):
        Guard(model, [optimizer, optimizer], exp_dir=tmp_path)
    with pytest.raises(ValueError, match="accumulate is 0; give a whole number"):
        GuardConfig(accumulate=0)
    with pytest.raises(TypeError, match="one number"):
        Guard(model, optimizer, exp_dir=tmp_path).step(make_batch(0), lambda m, b: m(b["inputs"]))
