"""A healthy model that outgrows fp16 goes on with more range, at the same rate."""

from functools import partial

import pytest
import torch
from torch import nn

from icefall_stability import TrainingAborted
from icefall_stability.testing import NanWeight, OutOfMemory

from .rig import Wide, ctc, ids


def outgrow(run, loss_fn=ctc):
    run.train(20, loss_fn)
    run.model.gain.factor = 1e6
    return run.train(80, loss_fn)


def inside(model, batch):
    with torch.autocast("cpu", torch.float16):
        return ctc(model, batch)


@pytest.mark.parametrize("loss_fn", [ctc, inside])
def test_it_goes_on_in_bf16(rig, fp16, loss_fn):
    run = rig(net=Wide, **{**fp16(), "amp_dtype": torch.float16 if loss_fn is ctc else None})
    assert all(step.applied for step in outgrow(run, loss_fn))
    assert [i["kind"] for i in run.incidents()] == ["precision"] * 3 + ["precision_change"]
    assert run.incidents()[0]["module"] == "gain.up (Linear)"
    assert run.model.gain.seen[-1] == torch.bfloat16 and run.dev_loss() < 0.2
    assert not any("forward" in vars(module) for module in run.model.modules())


def test_without_bf16_only_the_guilty_block_goes_to_fp32(rig, fp16, monkeypatch):
    monkeypatch.setattr("icefall_stability.guard.compute.forward.has_bf16", lambda device: False)
    run, types = rig(net=Wide, **fp16()), []
    run.model.out.register_forward_hook(lambda module, x, y: types.append(y.dtype))
    assert all(step.applied for step in outgrow(run))
    assert run.incidents("precision_change")[0]["fp32_blocks"] == ["gain"]
    assert (run.model.gain.seen[-1], types[-1]) == (torch.float32, torch.float16)
    assert run.dev_loss() < 0.2


def test_the_choice_survives_a_rollback_and_a_restart(rig, fp16):
    run = rig(net=Wide, **fp16(), snapshot_every=1000)
    outgrow(run)
    assert run.step(faults=[NanWeight()]).rolled_back
    again = rig(run.exp_dir, net=Wide, **fp16(), checkpoint=run.checkpoint())
    assert again.step().applied and again.model.gain.seen == [torch.bfloat16]


class WrongInBf16(torch.autograd.Function):
    """As icefall's older DoubleSwish is: finite, and right in the other precisions."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 0.85 if grad.dtype == torch.bfloat16 else grad


class Faulty(Wide):
    """Only the first layer's gradient is wrong, and it is a small part of the norm."""

    def __init__(self):
        super().__init__()
        self.embed.register_forward_hook(lambda module, x, y: WrongInBf16.apply(y))


def test_a_precision_with_a_wrong_gradient_is_not_taken(rig, fp16):
    run = rig(net=Faulty, **fp16())
    assert all(step.applied for step in outgrow(run))
    assert [i["fp32_blocks"] for i in run.incidents("precision_change")] == [["gain"]]
    assert not run.guard.state_dict()["precision"]["bf16"]


NOISES = {
    "dropout": partial(nn.functional.dropout, p=0.3),
    "CUDA's dropout": lambda x: torch.native_dropout(x, 0.3, True)[0],
    "a mask in its own type": lambda x: x * (torch.rand(x.shape[-1], dtype=x.dtype) > 0.3),
    "random rounding": lambda x: x + 0.3 * torch.rand_like(x),
}


@pytest.mark.parametrize("noise", NOISES)
def test_noise_in_the_model_is_not_taken_for_a_wrong_gradient(rig, fp16, noise):
    run = rig(net=Wide, **fp16())
    run.model.embed.register_forward_hook(lambda module, x, y: NOISES[noise](y))
    run.model.gain.factor = 1e6
    run.train(6, faults=[OutOfMemory(2, fits=2)])
    assert run.guard.state_dict()["precision"]["bf16"] and not run.incidents("bf16_given_up")


@pytest.mark.parametrize("device", ["as good", "faulty", "without bf16"])
def test_a_stored_choice_is_checked_on_another_device(rig, fp16, monkeypatch, device):
    run = rig(net=Wide, **fp16())
    run.model.gain.factor = 1e6
    run.train(6)
    compute = "icefall_stability.guard.compute"
    monkeypatch.setattr(f"{compute}.forward.platform", lambda device: "another")
    if device == "without bf16":
        monkeypatch.setattr(f"{compute}.gradient_check.has_bf16", lambda device: False)
        monkeypatch.setattr(torch, "autocast", AutocastOfAV100)
    net = Faulty if device == "faulty" else Wide
    again = rig(run.exp_dir, net=net, **fp16(), checkpoint=run.checkpoint())
    again.model.gain.factor = 1e6
    assert all(step.applied for step in again.train(6))
    precision = again.guard.state_dict()["precision"]
    if device == "as good":
        assert precision["bf16"] and "another" in precision["checked_on"]
    else:
        assert (precision["bf16"], precision["fp32_blocks"]) == (False, ("gain",))
        assert [i["step"] for i in again.incidents("bf16_given_up")] == [7]


class AutocastOfAV100(torch.autocast):
    """In torch 1.13, which refuses the type even to turn autocast off."""

    def __init__(self, device_type, dtype=None, enabled=True):
        if dtype == torch.bfloat16:
            raise RuntimeError("Current CUDA Device does not support bfloat16.")
        super().__init__(device_type, dtype, enabled)


def test_a_setting_turns_it_off(rig, fp16):
    run = rig(net=Wide, **fp16(), change_precision=False, max_rollbacks=1)
    with pytest.raises(TrainingAborted, match="bf16"):
        outgrow(run)
    assert not run.incidents("quarantine") and torch.bfloat16 not in run.model.gain.seen


def test_gradients_that_overflow_at_any_scale_do_not_collapse_it(rig, fp16):
    run = rig(**fp16(), optimizer=torch.optim.Adam)
    steps = run.train(40, lambda model, batch: ctc(model, batch)[0] * 1e7)
    assert all(step.applied for step in steps[10:]) and run.scaler.get_scale() >= 0.01


def test_a_cut_with_a_nan_gradient_is_found_once_the_scale_is_small(rig, fp16):
    def loss_fn(model, batch):
        bad = any(cut_id.endswith("-3") for cut_id in ids(batch))
        return ctc(model, batch)[0] + ((model.out.bias.sum() * 0).sqrt() if bad else 0)

    run = rig(**fp16(), max_bad_share=1)
    assert [step.reason for step in run.train(6, loss_fn)] == ["overflow"] * 4 + [None] * 2
    assert run.guard.quarantined == {"5-3", "6-3"}
