"""Export and transcribe, and the result files of decode."""

import ast
import shutil

import numpy as np
import pytest
import soundfile
import torch
from lhotse import load_manifest_lazy

from icefall_stability.cli import main
from icefall_stability.recipe import features
from icefall_stability.recipe.audio import read_recording
from icefall_stability.recipe.corpus import Corpus
from icefall_stability.recipe.decode import decode
from icefall_stability.recipe.export import export
from icefall_stability.recipe.exported import load_exported
from icefall_stability.recipe.pieces import pieces
from icefall_stability.recipe.scoring import write_results

from .helpers import assert_onnx_agrees, load, tones


def transcribe(capsys, model, *paths):
    capsys.readouterr()
    status = main(["transcribe", str(model), *map(str, paths)])
    out, err = capsys.readouterr()
    return status, [line.split("\t") for line in out.splitlines()], err


def test_transcribe_gives_the_words_of_decode(work_dir, trained, exported, tmp_path, capsys):
    decode(work_dir)
    recogs = (trained / "greedy_search" / "recogs-test-tones-epoch-6-avg-2.txt").read_text()
    hyps = [line.partition("hyp=")[2] for line in recogs.splitlines()[1::2]]
    paths = sorted((work_dir.parent / "corpus" / "test-tones").rglob("*.flac"))
    expected = [[str(path), " ".join(ast.literal_eval(hyp))] for path, hyp in zip(paths, hyps)]
    moved = shutil.copytree(work_dir, tmp_path / "moved", ignore=shutil.ignore_patterns("fbank"))
    for model in (exported, moved):
        assert transcribe(capsys, model, *paths) == (0, expected, "")
    assert torch.load(exported, weights_only=True)["version"] == 1


@pytest.mark.parametrize("rate", [16000, 44100])
def test_features_in_blocks_are_the_stored_ones(tmp_path, monkeypatch, rate):
    monkeypatch.setattr(features, "_BLOCK_SECONDS", 5)
    soundfile.write(tmp_path / "long.flac", tones("A B C " * 13, rate)[:-77], rate)
    recording = read_recording(tmp_path / "long.flac")
    features.store_features([recording.to_cut()], tmp_path / "cuts.jsonl.gz", tmp_path)
    (cut,) = load_manifest_lazy(tmp_path / "cuts.jsonl.gz")
    blocks = list(features.feature_blocks(recording))
    np.testing.assert_array_equal(np.concatenate(blocks), cut.load_features())


def test_any_rate_channels_and_length(exported, tmp_path, capsys):
    text, long_text = "A C B", " ".join(["A C B C"] * 60)
    right_only = np.c_[0 * tones(text, 48000), tones(text, 48000)]
    soundfile.write(tmp_path / "stereo.wav", right_only, 48000)
    soundfile.write(tmp_path / "long.flac", tones(long_text, 22050), 22050)
    soundfile.write(tmp_path / "click.wav", np.ones(3) / 2, 8000)
    paths = [tmp_path / name for name in ("stereo.wav", "long.flac", "click.wav")]
    status, lines, _ = transcribe(capsys, exported, *paths)
    assert (status, [text for _, text in lines]) == (0, [text, long_text, ""])


def test_bad_files_are_named_and_the_others_transcribed(exported, tmp_path, capsys):
    soundfile.write(tmp_path / "good.flac", tones("B A"), 16000)
    soundfile.write(tmp_path / "nan.wav", np.full(8000, np.nan), 16000, subtype="FLOAT")
    (tmp_path / "cut.flac").write_bytes((tmp_path / "good.flac").read_bytes()[:3000])
    (tmp_path / "text.wav").write_text("no audio")
    bad = [tmp_path / name for name in ("nan.wav", "cut.flac", "text.wav", "gone.wav", "")]
    status, lines, err = transcribe(capsys, exported, *bad, tmp_path / "good.flac")
    assert (status, lines) == (1, [[str(tmp_path / "good.flac"), "B A"]])
    assert all(f"{path} is not usable audio" in err for path in bad)


def test_a_bad_model_is_named(exported, tmp_path, capsys):
    content, data = load(exported), bytearray(exported.read_bytes())
    data[len(data) // 2] ^= 1
    (tmp_path / "flipped.pt").write_bytes(data)
    torch.save({**content, "version": 2}, tmp_path / "newer.pt")
    torch.save({**content, "model": {}}, tmp_path / "empty.pt")
    torch.save({**content, "extra": Corpus}, tmp_path / "code.pt")
    causes = {"flipped": "checksum", "newer": "Upgrade", "empty": "damaged", "code": "Unpickling"}
    for name, cause in {**causes, "gone": "There is no file"}.items():
        status, _, err = transcribe(capsys, tmp_path / f"{name}.pt", "any.wav")
        assert status == 2 and f"{name}.pt" in err and cause in err


@pytest.mark.parametrize("output", ["epoch-6.pt", "log", "model.onnx", "epoch-6.pt/model.pt"])
def test_an_unfit_output_is_refused(work_dir, trained, capsys, output):
    assert main(["export", "--work-dir", str(work_dir), "--output", str(trained / output)]) == 2
    assert output in capsys.readouterr().err


def test_onnx_agrees_with_torch_at_any_length(work_dir, exported, tmp_path, capsys):
    pytest.importorskip("onnxruntime")
    export(work_dir, tmp_path / "model.onnx", onnx=True)
    assert_onnx_agrees(tmp_path / "model.onnx", load_exported(exported).model)
    table = (tmp_path / "tokens.txt").read_text(encoding="utf-8").split()
    assert table[::2] == load(exported)["tokens"] and table[:2] == ["<blk>", "0"]

    (tmp_path / "tokens.txt").write_text("<blk> 0\nX 1\n")
    flags = ["--work-dir", str(work_dir), "--output", str(tmp_path / "model.onnx"), "--onnx"]
    assert main(["export", *flags]) == 2 and "another model's" in capsys.readouterr().err


def test_result_files_are_in_icefalls_formats(tmp_path):
    texts = {"b": ("GO ON UP", "GO NO UP UP"), "a": ("UP", ""), "c": ("", "")}
    write_results(tmp_path, "test", {k: (r.split(), h.split()) for k, (r, h) in texts.items()})
    assert (tmp_path / "wer-summary-test.txt").read_text() == "settings\tWER\ngreedy_search\t75.0\n"
    assert (tmp_path / "errs-test.txt").read_text().split("\n\n") == [
        "%WER = 75.00\n"
        "Errors: 1 insertions, 1 deletions, 1 substitutions, over 4 reference words (2 correct)",
        "PER-UTT DETAILS: corr or (ref->hyp)\na:\t(UP->*)\nb:\tGO (ON->NO) UP (*->UP)\nc:\t",
        "SUBSTITUTIONS: count ref -> hyp\n1   ON -> NO",
        "DELETIONS: count ref\n1   UP",
        "INSERTIONS: count hyp\n1   UP",
        "PER-WORD STATS: word  corr tot_errs count_in_ref count_in_hyp\n"
        "UP   1 2 2 2\nON   0 1 1 0\nNO   0 1 0 1\nGO   1 0 1 1\n",
    ]


def test_pieces_lose_only_pauses_and_ignore_where_blocks_end():
    rng = np.random.default_rng(0)
    lengths = rng.integers(5, 600, 60)
    is_speech = np.repeat(np.arange(60) % 2, lengths)
    frames = rng.normal(-10, 0.5, (len(is_speech), 80))
    frames[:, 20:40] += 6 * is_speech[:, None]  # as in noise, where speech stands out in one band
    whole, in_blocks = (list(pieces(np.array_split(frames, count))) for count in (1, 37))
    assert list(map(len, whole)) == list(map(len, in_blocks)) and max(map(len, whole)) <= 3600
    is_kept = np.isin(frames[:, 0], np.concatenate(whole)[:, 0])
    assert is_kept[is_speech == 1].all() and is_kept[is_speech == 0].mean() < 0.25
