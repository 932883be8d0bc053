"""A healthy model that outgrows fp16 goes on with more range, at the same rate."""

import pytest
import torch

from icefall_stability import TrainingAborted
from icefall_stability.testing import NanWeight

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
