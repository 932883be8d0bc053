import math

import pytest
import torch

from icefall_stability import read_quarantine
from icefall_stability.recipe.corpus import Corpus
from icefall_stability.recipe.data import train_loader
from icefall_stability.recipe.decode import decode
from icefall_stability.recipe.losses import Loss
from icefall_stability.recipe.models import build_model
from icefall_stability.recipe.settings import Settings
from icefall_stability.recipe.tokens import load_tokenizer
from icefall_stability.recipe.train import train
from icefall_stability.testing import NanInput

from .helpers import QUICK

pytestmark = pytest.mark.k2
pytest.importorskip("k2")


def test_k2s_ctc_equals_torchs(work_dir):
    corpus, settings = Corpus.load(work_dir), Settings(dropout=0.0)
    tokenizer, batch = load_tokenizer(corpus.tokenizer), next(iter(train_loader(corpus, settings)))
    torch.manual_seed(0)
    model = build_model(settings, tokenizer.get_piece_size())
    ours, theirs = (Loss(kind, tokenizer)(model, batch)[1] for kind in ("ctc", "k2-ctc"))
    assert math.isclose(ours["loss"], theirs["loss"], rel_tol=1e-3)


@pytest.mark.parametrize("loss", ["k2-ctc", "pruned-rnnt"])
def test_learns_past_a_nan_cut(work_dir, tmp_path, loss):
    faults = [NanInput(cut_id="1-7-0005")]
    train(work_dir, tmp_path, faults=faults, **QUICK, loss=loss, num_epochs=15, base_lr=0.02)
    assert read_quarantine(tmp_path) == {"1-7-0005"}
    assert decode(work_dir, tmp_path)["test-tones"] < 25
