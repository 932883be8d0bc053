"""check-data on text that the tokens cannot spell, and on text in a custom field."""

import pytest
import sentencepiece

from icefall_stability.cli import main

from .cuts import WORDS, make_corpus, make_cut, named

pytestmark = pytest.mark.library


def train_bpe(path, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(cut.supervisions[0].text for cut in make_corpus()),
        model_prefix=str(path.with_suffix("")),
        vocab_size=320,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    return path


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """The same upper-case letters as a BPE model, as its tokens.txt, and as characters."""
    folder = tmp_path_factory.mktemp("lang")
    bpe = sentencepiece.SentencePieceProcessor(str(train_bpe(folder / "bpe.model")))
    tables = {
        "pieces": [bpe.id_to_piece(number) for number in range(len(bpe))],
        "characters": ["<blk>", "<unk>", *sorted(set("".join(WORDS))), "#0"],
    }
    for name, tokens in tables.items():
        lines = "".join(f"{token} {number}\r\n\r\n" for number, token in enumerate(tokens))
        (folder / name).write_bytes(lines.encode("utf-8-sig"))
    return {"bpe": ["--bpe-model", folder / "bpe.model"]} | {
        name: ["--tokens", folder / name] for name in tables
    }


@pytest.mark.parametrize("tokens", ["bpe", "pieces", "characters"])
def test_text_that_becomes_unk_is_named_with_its_cause(check_data, flags, tokens):
    expected = {
        "a dog": ("error", "4 of its 4 characters: letter case 'a d o g'"),
        "你好 DOG 世界": ("error", "4 of its 7 characters: another script (CJK) '你 好 世 界'"),
        "A DOG, A FOX!": ("warning", "2 of its 10 characters: punctuation ', !'"),
        "2 DOGS CAFÉ": ("warning", "2 of its 9 characters: digits '2', missing characters 'É'"),
    }
    cuts = [make_cut(text, 2.0, text) for text in [*expected, "THE  ZOO"]]
    problems = check_data(cuts, *flags[tokens])["problems"]
    assert {
        p["cut_id"]: (p["severity"], p["message"].removeprefix("<unk> replaces "))
        for p in problems
        if p["kind"] == "unknown_tokens"
    } == expected


def test_the_tokens_in_a_table_are_what_must_fit_the_frames(check_data, flags):
    cuts = [make_cut("short", 0.47, "THE LAZY DOG JUMPS")]  # 10 frames
    assert named(check_data(cuts, *flags["pieces"])) == set()
    assert named(check_data(cuts, *flags["characters"])) == {("short", "unalignable")}


@pytest.mark.parametrize("name, fallback", [("bpe.model", True), ("bbpe.model", False)])
def test_byte_level_tokens_spell_anything(check_data, tmp_path, name, fallback):
    model = train_bpe(tmp_path / name, byte_fallback=fallback)
    assert named(check_data([make_cut("zh", 2.0, "你好")], "--bpe-model", model)) == set()


@pytest.mark.parametrize(
    "content, reason",
    [
        (b"", "no tokens"),
        (b"A 0\nB one\n", "tokens.txt:2"),
        (b"\xe9 0\n", "UTF-8"),
        (b"\n" * 16_000_001, "limit"),
    ],
    ids=["empty", "no ID", "latin-1", "huge"],
)
def test_an_unusable_table_of_tokens(tmp_path, capsys, content, reason):
    (tmp_path / "tokens.txt").write_bytes(content)
    assert main(["check-data", "cuts.jsonl", "--tokens", str(tmp_path / "tokens.txt")]) == 2
    assert reason in capsys.readouterr().err


def as_libriheavy(cuts):
    for speech in (cut.supervisions[0] for cut in cuts):
        texts = [speech.text.capitalize() + ".", speech.text]
        speech.text, speech.custom = None, {"pre_texts": ["BEFORE"], "texts": texts}
    return cuts


def test_text_in_a_custom_field_is_found_and_checked(check_data, flags):
    cuts = as_libriheavy([*make_corpus(4), make_cut("crowded", 0.2, "THE LAZY DOG JUMPS OVER")])
    report = check_data(cuts, *flags["bpe"])
    assert report["cuts_dropped"] == 1 and ("crowded", "unalignable") in named(report)
    (note,) = (p for p in report["problems"] if p["kind"] == "custom_text")
    assert note["severity"] == "warning" and "texts.1" in note["message"]


def test_the_user_can_name_the_field(check_data, flags):
    cuts = as_libriheavy(make_corpus(1))
    for field, kinds in [("texts.1", []), ("texts.0", ["unknown_tokens"]), ("x", ["empty_text"])]:
        report = check_data(cuts, *flags["characters"], "--text-field", field)
        assert [p["kind"] for p in report["problems"]] == kinds


def test_one_cut_with_its_text_elsewhere_would_crash_the_recipe(check_data):
    cuts = make_corpus(4)
    as_libriheavy(cuts[:1])
    report = check_data(cuts)
    assert named(report) == {("cut-0", "custom_text")} and report["errors"] == 1
