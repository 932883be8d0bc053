import re

import pytest

from icefall_stability.err import InputError
from icefall_stability.recipe.decode import decode
from icefall_stability.recipe.export import export
from icefall_stability.recipe.exported import load_exported
from icefall_stability.recipe.train import train
from icefall_stability.recipe.zipformer import Zipformer
from icefall_stability.testing import Fault, NanWeight

from .helpers import Interrupt, assert_onnx_agrees, load, log_of, same_weights

pytestmark = pytest.mark.zipformer
pytest.importorskip("zipformer")

RUN = {"model": "zipformer", "max_duration": 4.0, "tensorboard": False, "save_every_n": 5}


class CalmWhiteners(Fault):
    """What a backward pass does to them once their input is white, later in a real run."""

    def apply(self, batch, loss_fn):
        def calming(model, part):
            for module in model.modules():
                if hasattr(module, "min_prob"):
                    module.prob = module.min_prob
            return loss_fn(model, part)

        return batch, calming


def test_learns_past_divergence_then_exports_and_fine_tunes(work_dir, tmp_path):
    faults = [NanWeight(step=3), NanWeight(step=9)]
    train(work_dir, tmp_path, faults=faults, **RUN, num_epochs=12, warmup_steps=20)
    assert re.findall(r"base_lr (\S+ -> \S+),", log_of(tmp_path)) == ["0.045 -> 0.045"] * 2
    assert decode(work_dir, tmp_path)["test-tones"] < 25

    model, tuned = tmp_path / "model.pt", tmp_path / "tuned"
    export(work_dir, model, tmp_path)
    export(work_dir, tmp_path / "model.onnx", tmp_path, onnx=True)
    assert_onnx_agrees(tmp_path / "model.onnx", load_exported(model).model)
    train(work_dir, tuned, finetune_ckpt=model, max_duration=4.0, num_epochs=1)
    assert load(tuned / "epoch-1.pt")["base_lr"] == 0.0045
    assert decode(work_dir, tuned)["test-tones"] < 25


@pytest.mark.parametrize("scheduler", ["eden", "anneal"])
def test_resumes_exactly(work_dir, tmp_path, scheduler):
    settings = {**RUN, "num_epochs": 2, "scheduler": scheduler}
    train(work_dir, tmp_path / "whole", faults=[CalmWhiteners(4)], **settings)
    for step in (8, 17):
        with pytest.raises(KeyboardInterrupt):
            train(
                work_dir, tmp_path / "cut", faults=[CalmWhiteners(4), Interrupt(step)], **settings
            )
    train(work_dir, tmp_path / "cut", **settings)
    assert same_weights(tmp_path / "whole" / "epoch-2.pt", tmp_path / "cut" / "epoch-2.pt")
    (chances,) = load(tmp_path / "cut" / "checkpoint-5.pt")["progress"]["hidden_states"]
    assert min(chances) < 0.1


@pytest.mark.parametrize("size, millions", [("small", 22.1), ("medium", 64.3)])
def test_sizes_are_those_that_icefall_publishes_for_ctc(size, millions):
    count = sum(parameter.numel() for parameter in Zipformer(500, size).parameters())
    assert count / 1e6 == pytest.approx(millions, abs=0.1)


def test_mixed_precision_on_a_cpu_is_refused(work_dir, tmp_path):
    with pytest.raises(InputError, match="only on a GPU"):
        train(work_dir, tmp_path, **RUN, use_bf16=True)
