"""The error, the scaler check and the back-off."""

import argparse
import pickle
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch
from torch.optim import lr_scheduler

import icefall_stability
from icefall_stability import (
    GradScaleTooSmallError,
    back_off_base_lr,
    check_grad_scale,
    next_base_lr,
    raise_grad_scale_is_too_small_error,
)
from icefall_stability.grad_scale import set_scale

from .guard.rig import Eden, ScaledAdam


def message(params):
    with pytest.raises(RuntimeError) as caught:
        raise_grad_scale_is_too_small_error(7.6e-06, params=params)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.grad_scale) == (GradScaleTooSmallError, 7.6e-06)
    assert str(copy).startswith("grad_scale is too small, exiting: 7.6e-06\n")
    return str(copy)


def test_the_error_is_specific_to_the_run():
    params = {"base_lr": 0.045, "world_size": 2, "max_duration": 300, "encoder_dim": "192,256"}
    text = message(params)
    for part in ("--base-lr 0.04 ", "2 x 300 = 600 s", "15% of", "--num-epochs", "dim=192,256"):
        assert part in text
    assert message(argparse.Namespace(**params)) == text
    assert "already at or under 0.02" in message({"base_lr": 0.02})
    assert "initial_lr: 0.003" in message({"initial_lr": 0.003})


@pytest.mark.parametrize("rate, lower", [(0.045, 0.04), (0.02, 0.01), (0.0045, 0.00225)])
def test_the_helpers_agree_on_the_next_rate(rate, lower):
    optimizer = ScaledAdam(torch.nn.Linear(1, 1).parameters(), lr=rate)
    assert back_off_base_lr(rate, optimizer) == lower
    assert f"--base-lr {lower} (now {rate})" in message({"base_lr": rate, "batch_idx_train": 9000})
    assert next_base_lr(rate) == (lower if rate > 0.02 else None)


@pytest.mark.parametrize(
    "params, blames_the_rate",
    [
        ({"base_lr": 0.0045, "batch_idx_train": 100}, False),
        ({"base_lr": 0.045, "batch_idx_train": 100}, True),
        ({"initial_lr": 0.003, "batch_idx_train": 100}, True),
        ({"initial_lr": 0.0001, "batch_idx_train": 100}, False),
    ],
)
def test_a_collapse_at_once_at_a_tiny_rate_points_to_precision(params, blames_the_rate):
    text = message(params)
    assert ("-lr " in text, "k2" in text) == (blames_the_rate, not blames_the_rate)
    assert "--use-fp16 0" in text and "--use-bf16" not in text
    assert "--use-bf16 1" in message({**params, "use_bf16": False})
    assert "--use-fp16" not in message({**params, "use_bf16": True})


@pytest.mark.parametrize("params", [None, {}, {"base_lr": None, "max_duration": "auto"}])
def test_the_error_works_with_anything_missing(params):
    assert "by 0.005" in message(params)


@pytest.fixture
def scaler():
    if not hasattr(torch.amp, "GradScaler"):
        pytest.skip("this torch has no GradScaler for the CPU")

    def make(scale, used=True):
        made = torch.amp.GradScaler("cpu", init_scale=scale)
        if used:
            made.scale(torch.ones(()))
        return made

    return make


@pytest.mark.parametrize(
    "growth, doubled_at",
    [
        ("eager", [0, 25, 100, 200, 400, 800]),
        ("standard", [0, 100, 200, 300, 400, 800]),
        ("cautious", [0, 400, 800, 1200]),
    ],
)
@pytest.mark.parametrize("used", [True, False])
def test_growth_rules(scaler, growth, doubled_at, used):
    live = scaler(0.5, used)
    seen = [n for n in range(2000) if check_grad_scale(live, n, growth=growth) < live.get_scale()]
    assert seen == doubled_at


def test_warns_saves_once_and_raises(scaler, caplog):
    live, saved = scaler(2.0**-8), []
    check = partial(check_grad_scale, live, save_bad_model=lambda suffix="": saved.append(suffix))
    assert check(1) == check(2) == 2.0**-8
    assert caplog.text.count("Grad scale is small: 0.00390625") == 2
    live.update(2.0**-17)
    with pytest.raises(GradScaleTooSmallError, match="--base-lr 0.03 "):
        check(3, params={"base_lr": 0.035})
    assert saved == ["-first-warning", ""]


@pytest.mark.parametrize(
    "medians, flags",
    [
        ([900, 300, 100, 110, 105], {"--use-fp16"}),
        ([900, 300, 100, 250, 700], {"--base-lr"}),
        ([900, 40, *range(150, 175)], {"--use-fp16"}),  # it rose long ago, as healthy runs do
        ([900, 300, 100, 140, 180], {"--use-fp16", "--base-lr"}),
        ([900, 300], {"--use-fp16", "--base-lr"}),
    ],
)
def test_the_error_tells_the_kinds_apart_by_the_gradient_norm(scaler, medians, flags):
    live, weight = scaler(1.0), torch.ones(1, requires_grad=True)
    optimizer = ScaledAdam([weight], lr=0.045)
    check = partial(check_grad_scale, live, params={"base_lr": 0.045}, optimizer=optimizer)
    for median in medians:
        optimizer.state[weight]["model_norm_threshold"] = 2.0 * median
        for batch_idx in range(1, 25):
            check(batch_idx)
    live.update(1e-6)
    with pytest.raises(GradScaleTooSmallError) as caught:
        check(1)
    assert {flag for flag in ("--use-fp16", "--base-lr") if flag in str(caught.value)} == flags


def test_a_failed_save_does_not_hide_the_error(scaler, tmp_path):
    save = lambda suffix="": (tmp_path / "gone" / "bad.pt").touch()  # noqa: E731
    with pytest.raises(GradScaleTooSmallError):
        check_grad_scale(scaler(1e-6), 1, save_bad_model=save)


def test_the_ladder():
    rates = [0.05]
    while rates[-1]:
        rates.append(next_base_lr(rates[-1]))
    assert rates == [0.05, 0.045, 0.04, 0.035, 0.03, 0.025, 0.02, None]
    with pytest.raises(ValueError, match="positive"):
        next_base_lr(float("nan"))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind, new", [(ScaledAdam, 0.04), (torch.optim.Adam, 0.0225)])
@pytest.mark.parametrize(
    "make",
    [
        lambda o: None,
        Eden,
        partial(Eden, old=True),
        partial(lr_scheduler.StepLR, step_size=2),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda n: 1 / (n + 1)),
        partial(lr_scheduler.CosineAnnealingLR, T_max=20, eta_min=0.001),
        partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=4),
        partial(lr_scheduler.OneCycleLR, max_lr=[0.045, 0.0045], total_steps=20),
        partial(lr_scheduler.CyclicLR, base_lr=0.001, max_lr=0.045, cycle_momentum=False),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.9)], [5]
        ),
    ],
)
def test_back_off_scales_the_whole_schedule(kind, new, make):
    def schedule(back_off):
        a, b = torch.nn.Linear(1, 1).parameters()
        optimizer = kind([{"params": [a]}, {"params": [b], "lr": 0.0045}], lr=0.045)
        scheduler, rates = make(optimizer), []
        for n in range(10):
            if n == 3 and back_off:
                assert back_off_base_lr(0.045, optimizer, scheduler) == new
            rates.append([group["lr"] for group in optimizer.param_groups])
            if scheduler is not None:
                (getattr(scheduler, "step_batch", None) or scheduler.step)()
        return torch.tensor(rates[3:])

    torch.testing.assert_close(schedule(True), schedule(False) * new / 0.045, atol=0, rtol=1e-5)


def test_light_imports_leave_torch_alone():
    code = (
        "import sys, icefall_stability.cli; from icefall_stability import check_grad_scale;"
        "sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("name", icefall_stability.__all__)
def test_public_names_have_doctests(name):
    assert ">>>" in getattr(icefall_stability, name).__doc__


def test_the_hooks_of_a_first_warning_go_once_the_scale_has_recovered():
    with mock.patch("torch.cuda.is_available"):  # or torch turns the scaler off
        scaler = torch.cuda.amp.GradScaler(init_scale=0.001)
    model, calls = torch.nn.Linear(1, 1), []
    model.register_forward_hook(lambda *_: calls.append("the user's"))

    def register():
        model.register_forward_hook(lambda *_: calls.append("forward"))
        model.register_full_backward_hook(lambda *_: calls.append("backward"))
        model.weight.register_hook(lambda _: calls.append("weight"))

    for scale, expected in [(0.001, 4), (0.5, 4), (1.0, 1)]:
        set_scale(scaler, scale)
        check_grad_scale(scaler, 1, on_first_warning=register)
        calls.clear()
        model(torch.ones(1, requires_grad=True)).backward()
        assert len(calls) == expected and "the user's" in calls
