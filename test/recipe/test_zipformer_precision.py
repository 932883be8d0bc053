"""The guard's change of precision on the real Zipformer, ScaledAdam and Eden.

The package ties its autograd functions to CUDA's autocast, so here they are tied to the CPU's.
"""

import functools
import random

import pytest
import torch

from icefall_stability import GradScaleTooSmallError, Guard, check_grad_scale
from icefall_stability.recipe.zipformer import Zipformer, eden, scaled_adam

pytestmark = pytest.mark.zipformer
pytest.importorskip("zipformer")

PROJECTION = "encoder.encoders.1.encoder.layers.0.feed_forward1.in_proj"


@pytest.fixture
def model(monkeypatch):
    torch.manual_seed(0)
    random.seed(0)
    model = Zipformer(6, "tiny")
    from zipformer.modules import scaling, zipformer

    for module in (scaling, zipformer):
        monkeypatch.setattr(module, "torch_autocast", functools.partial(torch.autocast, "cpu"))
    ties = {"forward": torch.amp.custom_fwd, "backward": torch.amp.custom_bwd}
    for function in (scaling.ActivationDropoutAndLinearFunction, scaling.MulForDropout3):
        for name, tie in ties.items():
            tied = tie(getattr(function, name).__wrapped__, device_type="cpu")
            monkeypatch.setattr(function, name, staticmethod(tied))
    for module in model.modules():
        module.batch_count = 1e5  # past the warm-up, in which whole layers are skipped
    return model


def outgrow_fp16(model):
    """One projection computes what it did, by way of values a million times as large."""
    linear = model.get_submodule(PROJECTION)
    linear.register_forward_pre_hook(lambda _, inputs: (inputs[0] * 1e6,))
    linear.register_forward_hook(lambda _, inputs, y: y / 1e6 + linear.bias.to(y.dtype))


def types_of(module):
    seen = []
    module.register_forward_hook(lambda _, inputs, y: seen.append(y.dtype))
    return seen


def make_batch(number):
    generator = torch.Generator().manual_seed(number)
    tokens = torch.randint(1, 6, (2, 2), generator=generator)
    inputs = torch.eye(6)[tokens].repeat_interleave(20, 1).repeat(1, 1, 14)[..., :80]
    inputs = inputs + 0.1 * torch.randn(inputs.shape, generator=generator)
    return {"inputs": inputs, "supervisions": {"num_frames": torch.full([2], 40), "text": tokens}}


def ctc(model, batch):
    tokens = batch["supervisions"]["text"]
    log_probs, lengths = model(batch["inputs"], batch["supervisions"]["num_frames"])
    counts = torch.full([len(tokens)], tokens.size(1))
    return torch.nn.functional.ctc_loss(
        log_probs.transpose(0, 1), tokens, lengths, counts, reduction="sum"
    )


def ctc_with_its_own_autocast(model, batch):
    with torch.autocast("cpu", torch.float16):
        return ctc(model, batch)


@pytest.mark.parametrize("loss_fn", [ctc, ctc_with_its_own_autocast])
@pytest.mark.parametrize("has_bf16", [True, False])
def test_it_goes_on_with_more_range(model, tmp_path, monkeypatch, loss_fn, has_bf16):
    monkeypatch.setattr("icefall_stability.guard.compute.forward.has_bf16", lambda device: has_bf16)
    optimizer, scaler = scaled_adam(model, 0.045), torch.amp.GradScaler("cpu", init_scale=1.0)
    keys, events = list(model.state_dict()), []
    guard = Guard(
        *(model, optimizer, eden(optimizer, 100), scaler),
        exp_dir=tmp_path,
        amp_dtype=torch.float16 if loss_fn is ctc else None,
        listeners=[events.append],
    )
    inside, outside = types_of(model.get_submodule(PROJECTION)), types_of(model.output)
    steps = []
    for number in range(1, 21):
        if number == 6:
            outgrow_fp16(model)
        steps.append(guard.step(make_batch(number), loss_fn))
        check_grad_scale(scaler, number)

    assert all(step.applied for step in steps) and steps[-1].loss < steps[0].loss
    assert (guard.rollbacks, guard.base_lr) == (0, 0.045)
    *redone, change = [event for event in events if event.kind.startswith("precision")]
    assert {event.kind for event in redone} == {"precision"} and change.kind == "precision_change"
    if has_bf16:
        assert (inside[-1], outside[-1]) == (torch.bfloat16, torch.bfloat16)
    else:
        assert list(change.fp32_blocks) == [PROJECTION]
        assert (inside[-1], outside[-1]) == (torch.float32, torch.float16)
    assert list(model.state_dict()) == keys
    assert not any("forward" in vars(module) for module in model.modules())


def test_unguarded_it_collapses_and_the_error_reads_scaled_adams_norms(model):
    optimizer, scaler = scaled_adam(model, 0.045), torch.amp.GradScaler("cpu", init_scale=1.0)
    for group in optimizer.param_groups:
        group.update(clipping_update_period=4, lr=1e-3)
    batch = make_batch(0)  # a median of four different ones would scatter twofold
    with pytest.raises(GradScaleTooSmallError, match="outgrown the range of fp16") as caught:
        for number in range(1, 60):
            if number == 20:
                outgrow_fp16(model)
            scaler.scale(ctc_with_its_own_autocast(model, batch)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            check_grad_scale(scaler, number, params={"base_lr": 0.045}, optimizer=optimizer)
    assert "--base-lr" not in str(caught.value)
