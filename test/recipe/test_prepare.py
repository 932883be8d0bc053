import json
import shutil
import socket

import numpy as np
import pytest
import soundfile
from lhotse import load_manifest_lazy

from icefall_stability.cli import main
from icefall_stability.err import InputError
from icefall_stability.recipe.corpus import DOWNLOADS, Corpus
from icefall_stability.recipe.layouts import read_thchs30
from icefall_stability.recipe.prepare import prepare
from icefall_stability.recipe.synthetic import write_synthetic_corpus
from icefall_stability.recipe.tokens import BLANK, load_tokenizer

from .helpers import read_corpus, tones, write_corpus

CHAPTER = "train-tones/1/7"


def texts(parts):
    return {cut.id: cut.supervisions[0].text for cuts in parts.values() for cut in cuts}


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in (folder / "data" / "fbank").rglob("*")}


def test_writes_features_speed_copies_and_tokens_once(corpus_dir, tmp_path):
    corpus = prepare(tmp_path / "work", corpus_dir)
    cuts = {cut.id: cut for cut in load_manifest_lazy(corpus.manifest("train"))}
    assert len(cuts) == 36
    plain, slow = cuts["1-7-0000"], cuts["1-7-0000_sp0.9"]
    assert slow.duration == pytest.approx(plain.duration / 0.9, abs=1e-3)
    assert slow.load_features().shape == (slow.num_frames, 80)
    tokenizer = load_tokenizer(corpus.tokenizer)
    assert tokenizer.id_to_piece(BLANK) == "<blk>"
    assert tokenizer.decode(tokenizer.encode("C A B")) == "C A B"

    before = stamps(tmp_path / "work")
    assert prepare(tmp_path / "work", corpus_dir) == prepare(tmp_path / "work") == corpus
    assert stamps(tmp_path / "work") == before


def test_bpe_takes_as_many_pieces_as_the_text_allows(corpus_dir, tmp_path):
    corpus = prepare(tmp_path / "work", corpus_dir, vocab_size=500, speed_perturb=False)
    assert len(load_tokenizer(corpus.tokenizer).encode("C A B")) == 3
    with pytest.raises(InputError, match="--vocab-size 500"):
        prepare(tmp_path / "work", corpus_dir, vocab_size=0)
    with pytest.raises(InputError, match="at least 7"):
        prepare(tmp_path / "other", corpus_dir, vocab_size=5)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", " \r\n\r\n").encode(),
        lambda text: text.replace(" ", "\t").strip().encode(),
    ],
)
def test_transcripts_read_alike_however_they_were_saved(corpus_dir, save):
    clean, path = texts(read_corpus(corpus_dir)), corpus_dir / CHAPTER / "1-7.trans.txt"
    path.write_bytes(save(path.read_text()))
    (corpus_dir / CHAPTER / "._1-7-0000.flac").write_bytes(b"left by macOS")
    assert texts(read_corpus(corpus_dir)) == clean


def replace_with_nan(path):
    soundfile.write(path, np.full(8000, np.nan), 16000, format="WAV", subtype="FLOAT")


@pytest.mark.parametrize(
    "name, damage",
    [
        ("1-7.trans.txt", lambda path: path.unlink()),
        ("1-7.trans.txt", lambda path: path.write_text(path.read_text().partition("\n")[2])),
        ("1-7.trans.txt", lambda path: path.write_text(path.read_text() * 2)),
        ("1-7.trans.txt", lambda path: path.write_bytes(b"1-7-0000 CAF\xc9\n")),
        ("1-7-0003.flac", lambda path: path.unlink()),
        ("1-7-0003.flac", lambda path: path.write_bytes(b"")),
        ("1-7-0003.flac", lambda path: path.write_bytes(b"not audio" * 99)),
        ("1-7-0003.flac", lambda path: path.write_bytes(path.read_bytes()[:3000])),
        ("1-7-0003.flac", replace_with_nan),
    ],
)
def test_a_damaged_file_is_named_and_the_mended_corpus_prepares(
    corpus_dir, tmp_path, capsys, name, damage
):
    path = corpus_dir / CHAPTER / name
    command = ["prepare", "--work-dir", str(tmp_path / "work"), "--corpus-dir", str(corpus_dir)]
    intact = path.read_bytes()
    damage(path)
    assert main(command) == 2
    assert str(path) in capsys.readouterr().err
    path.write_bytes(intact)
    assert main([*command, "--speed-perturb", "0"]) == 0


def test_a_pool_writes_the_features_that_one_process_does(corpus_dir, tmp_path, monkeypatch):
    def features(name):
        corpus = prepare(tmp_path / name, corpus_dir, speed_perturb=False)
        cuts = load_manifest_lazy(corpus.manifest("train"))
        return [(cut.id, cut.load_features().tobytes()) for cut in cuts]

    alone = features("alone")
    monkeypatch.setattr("icefall_stability.recipe.features.usable_cores", lambda: 2)
    monkeypatch.setattr("icefall_stability.recipe.features._CUTS_PER_ARCHIVE", 6)
    monkeypatch.setattr("icefall_stability.recipe.features._SECONDS_PER_JOB", 6)
    assert features("pool") == alone


def test_stereo_wav_at_another_rate_is_converted(corpus_dir, tmp_path):
    (corpus_dir / CHAPTER / "1-7-0000.flac").unlink()
    audio = tones("A B", 44100)
    soundfile.write(corpus_dir / CHAPTER / "1-7-0000.wav", np.c_[audio, audio], 44100)
    cuts = load_manifest_lazy(prepare(tmp_path / "work", corpus_dir).manifest("train"))
    assert next(c for c in cuts if c.id == "1-7-0000").load_features().shape == (68, 80)


def test_missing_and_empty_folders_are_named(tmp_path):
    with pytest.raises(InputError, match="nowhere is not a folder"):
        prepare(tmp_path / "work", tmp_path / "nowhere")
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="empty holds no corpus"):
        prepare(tmp_path / "work", tmp_path / "empty")


def test_dev_is_held_out_if_there_is_none(tmp_path):
    corpus = prepare(tmp_path / "work", write_corpus(tmp_path / "c", dev=0, test=0))
    (held_out,) = load_manifest_lazy(corpus.manifest("dev-held-out"))
    assert not any(
        c.id.startswith(held_out.id) for c in load_manifest_lazy(corpus.manifest("train"))
    )


def test_a_work_dir_takes_more_test_parts_but_no_other_training_corpus(corpus_dir, tmp_path):
    work, sample = tmp_path / "work", write_corpus(tmp_path / "sample", train=0, dev=0)
    with pytest.raises(InputError, match="nothing to train on.*--work-dir of that run"):
        prepare(work, sample)
    prepare(work, corpus_dir, speed_perturb=False)
    for _ in range(2):
        assert prepare(work, sample).names("test") == ["test-tones", "sample-test-tones"]
    for other in (write_corpus(tmp_path / "other"), "synthetic"):
        with pytest.raises(InputError, match="made for another corpus"):
            prepare(work, other)


def test_a_moved_work_dir_is_prepared_again(corpus_dir, tmp_path):
    tokens = prepare(tmp_path / "old", corpus_dir, speed_perturb=False).tokenizer.read_bytes()
    shutil.move(tmp_path / "old", tmp_path / "new")
    with pytest.raises(InputError, match="has moved"):
        Corpus.load(tmp_path / "new")
    corpus = prepare(tmp_path / "new")
    assert next(iter(load_manifest_lazy(corpus.manifest("train")))).load_features().ndim == 2
    assert corpus.tokenizer.read_bytes() == tokens


def test_a_newer_work_dir_is_refused(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "corpus.json").write_text(json.dumps({"version": 2}))
    with pytest.raises(InputError, match="version 2;.*Upgrade"):
        Corpus.load(tmp_path)


@pytest.mark.parametrize("name", DOWNLOADS)
def test_a_download_with_no_network_says_what_to_do(name, tmp_path, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxies = dict.fromkeys(("http", "https"), f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.setattr("urllib.request.getproxies", lambda: proxies)
        monkeypatch.setattr("urllib.request.proxy_bypass", lambda host: False)
        monkeypatch.setattr("urllib.request._opener", None)
        with pytest.raises(InputError, match=f"Could not download.*{name}.*refused.*--corpus-dir"):
            prepare(tmp_path, name)


def test_thchs30_is_read_as_characters_and_its_damage_is_named(tmp_path):
    pytest.importorskip("espeakng_loader")
    root = tmp_path / "thchs"
    write_synthetic_corpus(root, "thchs30", utterances=4)
    transcript = root / "data_thchs30" / "data" / "m1_0.wav.trn"
    for encoding in ("utf-8-sig", "utf-16"):
        transcript.write_bytes("左 右 l = 上\r\nzuo3 you4 shang4\r\n".encode(encoding))
        assert texts(read_thchs30(root / "data_thchs30"))["m1_0"] == "左右上"
    transcript.unlink()
    with pytest.raises(InputError, match="m1_0.wav.trn is missing"):
        read_thchs30(root)


def test_real_corpora_are_read_whole(shared_data):
    parts = read_corpus(shared_data / "an4")
    sizes = {"dev-clean-2": 65, "test-clean": 130, "train-clean-5": 883}
    assert {name: len(cuts) for name, cuts in parts.items()} == sizes
    assert len(texts(read_corpus(shared_data / "librispeech_sample"))) == 104
