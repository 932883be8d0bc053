import pickle
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lhotse import CutSet

from icefall_stability import Alignable
from icefall_stability.err import InputError

from .cuts import WORDS, make_cut, named

pytestmark = pytest.mark.library


@pytest.fixture(scope="module")
def bpe_model(tmp_path_factory):
    sentencepiece = pytest.importorskip("sentencepiece")
    prefix = tmp_path_factory.mktemp("lang") / "bpe"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(WORDS * 5),
        model_prefix=str(prefix),
        model_type="bpe",
        vocab_size=45,
        minloglevel=2,
    )
    return f"{prefix}.model"


def ctc_is_finite(tokens, frames):
    log_probs = torch.zeros(frames, 1, 128).log_softmax(-1)
    targets = torch.tensor([tokens], dtype=torch.long)
    loss = torch.nn.functional.ctc_loss(log_probs, targets, [frames], [len(tokens)], blank=127)
    return bool(loss.isfinite())


@given(st.text("ab", max_size=12), st.integers(1, 40), st.integers(1, 4))
def test_the_rule_is_exactly_where_ctc_is_finite(text, frames, factor):
    expected = ctc_is_finite(list(text.encode()), len(range(0, frames, factor)))
    assert Alignable(subsampling=factor)(make_cut("a", frames / 100, text)) == expected


def test_the_same_with_bpe(bpe_model):
    import sentencepiece

    bpe = sentencepiece.SentencePieceProcessor(model_file=bpe_model)
    rule, rng = pickle.loads(pickle.dumps(Alignable(bpe_model, subsampling=1))), random.Random(0)
    for _ in range(300):
        text, frames = " ".join(rng.choices([*WORDS, "OOOOO"], k=4)), rng.randint(1, 30)
        assert rule(make_cut("a", frames / 100, text)) == ctc_is_finite(bpe.encode(text), frames)


@pytest.mark.parametrize("frames", range(9, 18))
def test_subsampling_follows_the_convolutions(frames):
    def through(*strides):
        x = torch.zeros(1, 1, frames)
        for stride in strides:
            x = torch.nn.functional.conv1d(x, torch.zeros(1, 1, 3), stride=stride)
        return x[0, 0]

    for name, room in ("conformer", len(through(2, 2))), ("zipformer", len(through(1, 2, 1)[::2])):
        rule = Alignable(loss="rnnt", subsampling=name)
        assert rule(make_cut("a", frames / 100, "x" * room))
        assert not rule(make_cut("a", frames / 100, "x" * (room + 1)))


@pytest.mark.k2
@pytest.mark.parametrize("size", [9, 10, 11])
def test_the_rule_is_exactly_where_k2_accepts(size):
    k2 = pytest.importorskip("k2")
    try:
        lm, am = torch.zeros(1, size + 1, 3), torch.zeros(1, 10, 3)
        accepted = bool(k2.rnnt_loss_simple(lm, am, torch.ones(1, size).long(), 0).isfinite())
    except AssertionError:
        accepted = False
    assert Alignable(loss="rnnt", subsampling=1)(make_cut("a", 0.1, "x" * size)) == accepted


def test_ten_frames_and_four_doubled_pairs(check_data):
    cut = make_cut("doubled", 0.47, "AABBCCDD")
    assert named(check_data([cut])) == {("doubled", "unalignable")}
    assert named(check_data([cut], "--loss", "rnnt")) == set()
    assert named(check_data([cut], "--subsampling", "2")) == set()


def test_the_command_and_the_predicate_agree(check_data, bpe_model):
    cuts = [make_cut(f"c{i}", 0.1 + i / 50, "THE QUICK DOG LOOKS") for i in range(30)]
    cuts += [cut.pad(duration=3, preserve_id=True).with_id(f"padded-{cut.id}") for cut in cuts]
    kept = {cut.id for cut in CutSet.from_cuts(cuts).filter(Alignable(bpe_model))}
    report = check_data(cuts, "--bpe-model", bpe_model)
    refused = {cut_id for cut_id, kind in named(report) if kind == "unalignable"}
    assert kept and refused and refused == {cut.id for cut in cuts} - kept


def test_other_tokenizers():
    cut = make_cut("a", 0.04, "今天 天气")
    assert not Alignable(subsampling=1)(cut)  # without the space, a character repeats
    assert Alignable(subsampling=1, loss="rnnt")(cut)
    assert Alignable(str.split, subsampling=2)(cut)
    assert not Alignable()(make_cut("no supervision"))


@pytest.mark.parametrize(
    "settings",
    [
        {"loss": "mmi"},
        {"subsampling": 0},
        {"subsampling": "lstm"},
        {"frame_shift": 10},
        {"tokenizer": "missing.model"},
        {"tokenizer": __file__},
        {"tokenizer": 500},
    ],
)
def test_bad_settings(settings):
    with pytest.raises(InputError):
        Alignable(**settings)
