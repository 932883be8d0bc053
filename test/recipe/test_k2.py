import math

import pytest
import torch

from icefall_stability import read_quarantine
from icefall_stability.recipe.corpus import Corpus
from icefall_stability.recipe.data import train_loader
from icefall_stability.recipe.decode import decode
from icefall_stability.recipe.export import export
from icefall_stability.recipe.losses import Loss
from icefall_stability.recipe.models import build_model
from icefall_stability.recipe.prepare import prepare
from icefall_stability.recipe.settings import Settings
from icefall_stability.recipe.tokens import load_tokenizer
from icefall_stability.recipe.train import train
from icefall_stability.recipe.transcribe import load_recognizer, transcribe
from icefall_stability.testing import NanInput

from .helpers import QUICK, write_corpus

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
def test_learns_past_a_nan_cut(tmp_path, loss):
    work_dir = tmp_path / "work"
    prepare(work_dir, write_corpus(tmp_path / "c", train=48), speed_perturb=False, vocab_size=20)
    plain = {"dropout": 0.0, "enable_spec_aug": False, "base_lr": 0.01, "lr_power": 0.0}
    train(work_dir, faults=[NanInput(cut_id="1-7-0005")], **QUICK, **plain, loss=loss)
    assert read_quarantine(work_dir / "exp") == {"1-7-0005"}
    assert decode(work_dir)["test-tones"] < 50

    export(work_dir, tmp_path / "model.pt")
    audio = next((tmp_path / "c" / "test-tones").rglob("*.flac"))
    texts = [transcribe(load_recognizer(m), audio) for m in (work_dir, tmp_path / "model.pt")]
    assert texts[0] == texts[1] != ""
