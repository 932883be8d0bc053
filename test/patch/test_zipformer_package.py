"""The training script of the ``zipformer`` package, which we did not write, trains when patched."""

import runpy
import shutil
from pathlib import Path

import pytest
import torch

from icefall_stability.cli import main

pytestmark = pytest.mark.zipformer
zipformer = pytest.importorskip("zipformer")

TINY_CTC = """--use-transducer 0 --use-ctc 1 --num-encoder-layers 1 --downsampling-factor 1
    --feedforward-dim 32 --num-heads 2 --encoder-dim 32 --encoder-unmasked-dim 32
    --cnn-module-kernel 7 --use-cr-ctc 0 --num-epochs 2 --tensorboard 0 --training-sets made-up"""


class Letters:
    """Stands in for the BPE model."""

    def __init__(self, path): ...

    def piece_to_id(self, piece):
        return 0

    def vocab_size(self):
        return 5

    def encode(self, texts, out_type):
        return [[ord(letter) - 96 for letter in text] for text in texts]


class Batches(list):
    def set_epoch(self, epoch): ...


def train(script, exp_dir, spoilt=False):
    features = torch.randn(3, 2, 60, 80, generator=torch.Generator().manual_seed(0))
    if spoilt:
        features[1, 0] = torch.nan
    rest = {"feature_lens": torch.tensor([60, 60]), "text": ["abc", "dab"], "ids": ["a", "b"]}
    batches = Batches({"feature": feature, **rest} for feature in features)
    names = runpy.run_path(str(script))["run"].__globals__
    names.update(ATDataloader=lambda **_: batches, Ssentencepiece=Letters)
    args = names["get_parser"]().parse_args([*TINY_CTC.split(), "--validation-sets", "made-up"])
    args.exp_dir = exp_dir
    args.print_diagnostics = args.inf_check = False  # the script reads these, but has no flags
    names["run"](0, 1, args)
    return torch.load(exp_dir / "epoch-2.pt", weights_only=False)


def test_it_trains_as_before_and_survives_nan_features(tmp_path, capsys):
    stock = Path(zipformer.__file__).with_name("bin") / "train.py"
    patched = shutil.copy(stock, tmp_path)
    assert main(["patch", patched]) == 0
    said = capsys.readouterr().out
    assert "LEFT OUT" not in said and "Left to do" not in said

    theirs, ours = train(stock, tmp_path / "stock"), train(patched, tmp_path / "patched")
    assert "stability" in ours and ours["train_loss"] == theirs["train_loss"]
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    survivor = train(patched, tmp_path / "spoilt", spoilt=True)
    assert all(weights.isfinite().all() for weights in survivor["model"].values())
