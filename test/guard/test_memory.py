"""Out of memory: split and retry with the same gradient."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from icefall_stability.guard.compute.forward import is_out_of_memory
from icefall_stability.testing import OutOfMemory

from .rig import Net, ctc, ids, make_batch

PLAIN = {"net": partial(Net, norm=False), "optimizer": torch.optim.SGD, "lr": 1e-3}


@pytest.mark.parametrize("in_backward", [False, True])
@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("fits", [1, 3, 6])
def test_same_gradient(rig, in_backward, reduction, fits):
    def loss_fn(model, batch):
        loss, info = ctc(model, batch)
        return loss / (info["cuts"] if reduction == "mean" else 1), dict(info)

    run, clean = rig(**PLAIN, loss_reduction=reduction), rig(**PLAIN, loss_reduction=reduction)
    fault = OutOfMemory(fits=fits, in_backward=in_backward)
    step = run.step(make_batch(1, size=7), loss_fn, [fault])
    assert step.loss == pytest.approx(clean.step(make_batch(1, size=7), loss_fn).loss)
    assert step.applied and step.info == {"cuts": 7} and not run.guard.quarantined
    torch.testing.assert_close(run.weights(), clean.weights())


@pytest.mark.parametrize("setting", ["sum", "mean"])
@pytest.mark.parametrize("reduction", ["sum", "mean", "mean over frames"])
@pytest.mark.parametrize("fits", [2, 5])
def test_a_split_goes_by_what_the_loss_is_and_not_by_the_setting(rig, setting, reduction, fits):
    def loss_fn(model, batch):
        frames = batch["supervisions"]["num_frames"]
        count = {"sum": 1, "mean": len(frames), "mean over frames": frames.sum()}[reduction]
        return ctc(model, batch)[0] / count

    run, clean = (rig(**{**PLAIN, "lr": 0.1}, loss_reduction=setting) for _ in range(2))
    run.step(make_batch(1, size=7), loss_fn, [OutOfMemory(fits=fits)])
    clean.step(make_batch(1, size=7), loss_fn)
    torch.testing.assert_close(run.weights(), clean.weights())
    assert f"measured to be a {reduction}," in run.incidents("out_of_memory")[0]["message"]


def test_measuring_the_loss_leaves_no_trace(rig):
    def after_a_split(is_known):
        run = rig(net=partial(Net, dropout=0.5))
        run.guard._forward.reduction = "sum" if is_known else None
        run.step(faults=[OutOfMemory(fits=4)])
        return run.fingerprint(), torch.rand(1).item(), run.model.training

    assert after_a_split(is_known=False) == after_a_split(is_known=True)


def test_the_user_is_told_if_the_loss_cannot_be_measured(run):
    run.step(faults=[OutOfMemory(fits=1)])
    assert "check loss_reduction" in run.incidents("out_of_memory")[0]["message"]


def test_like_batches_are_split_at_once_also_after_a_restart(rig):
    run = rig()
    run.step(faults=[OutOfMemory(fits=4)])
    sizes = []
    again = rig(run.exp_dir, checkpoint=run.checkpoint())

    def loss_fn(model, part):
        sizes.extend([len(part["inputs"])] * model.training)
        return ctc(model, part)

    for batch in (make_batch(1), make_batch(2, tokens=20)):
        again.step(batch, loss_fn)
    assert sizes == [4, 4, 8] and len(run.incidents("out_of_memory")) == 1


@pytest.mark.parametrize("size", [1, 8])
def test_a_cut_that_cannot_fit_alone(run, size):
    def loss_fn(model, batch):
        if batch["inputs"].shape[1] > 1000:
            raise RuntimeError("CUDA out of memory. Tried to allocate 90.00 GiB")
        return ctc(model, batch)

    run.step()
    batch = make_batch(9, size=size)
    batch["inputs"] = torch.nn.functional.pad(batch["inputs"], (0, 0, 0, 16000))[:, :16000]
    batch["supervisions"]["num_frames"][0] = 16000
    batch["supervisions"]["cut"][0].duration = 160.0
    assert run.step(batch, loss_fn).applied == (size > 1)
    (incident,) = run.incidents("quarantine")
    assert (incident["cuts"], incident["reason"]) == (["9-0"], "too_large")
    assert not run.guard.state_dict()["too_big"]
    assert "160.0 s (0.04 hours)" in incident["message"]


def test_a_lone_cut_gets_a_second_chance_even_at_the_start(run):
    errors = [RuntimeError("CUDA out of memory") for _ in range(3)]

    def loss_fn(model, batch):
        if errors:
            raise errors.pop()
        return ctc(model, batch)

    steps = [run.step(make_batch(n, size=1), loss_fn) for n in (1, 2)]
    assert [step.applied for step in steps] == [False, True] and not run.guard.quarantined


def test_no_cut_is_blamed_when_none_fits(run):
    run.train(2)
    assert run.step(faults=[OutOfMemory(fits=0)]).reason == "error"
    assert run.step().applied and not run.guard.quarantined


def test_other_wordings():
    for text in ("cuDNN error: CUDNN_STATUS_ALLOC_FAILED", "CUBLAS_STATUS_ALLOC_FAILED when"):
        assert is_out_of_memory(RuntimeError(text))
    assert not is_out_of_memory(RuntimeError("CUDA error: an illegal memory access"))


@pytest.mark.parametrize("cured_by_a_split", [True, False])
def test_cudnns_vague_error_means_memory_only_if_a_split_cures_it(run, cured_by_a_split):
    def loss_fn(model, batch):
        if len(batch["inputs"]) > 1 if cured_by_a_split else "3-1" in ids(batch):
            raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.")
        return ctc(model, batch)

    run.train(2)
    assert run.step(make_batch(3, size=2), loss_fn).applied
    (incident,) = run.incidents()
    expected = ("out_of_memory", None) if cured_by_a_split else ("quarantine", "error")
    assert (incident["kind"], incident.get("reason")) == expected
    assert bool(run.guard.state_dict()["too_big"]) == cured_by_a_split


def test_a_layer_that_cudnn_never_takes_is_raised_at_once(run):
    def loss_fn(model, batch):
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    with pytest.raises(RuntimeError, match="unable to find an engine"):
        run.step({"inputs": torch.ones(1)}, loss_fn)
    assert not run.incidents("out_of_memory")


UNDER_A_CAP = """
import pathlib, resource, sys, torch
from test.guard.rig import Rig, ctc
from test.guard.test_memory import PLAIN

def hungry(model, batch):  # 256 MB a cut, never touched
    ballast = torch.empty(len(batch["inputs"]), 2**26)
    return ctc(model, batch)[0], {"held": len(ballast)}

run, clean = (Rig(pathlib.Path(sys.argv[1], name), **PLAIN) for name in "ab")
run.step(), clean.train(2)
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 700 * 2**20, resource.RLIM_INFINITY))
assert run.step(loss_fn=hungry).info == {"held": 8}
torch.testing.assert_close(run.weights(), clean.weights())
print([incident["kind"] for incident in run.incidents()])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced RLIMIT_AS")
def test_a_real_allocation_failure(tmp_path):
    command = [sys.executable, "-c", UNDER_A_CAP, str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.strip() == "['out_of_memory']", done.stderr
