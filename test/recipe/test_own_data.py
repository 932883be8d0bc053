"""Corpora as Kaldi data dirs and lhotse manifests."""

import logging
import shlex

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, load_manifest_lazy
from lhotse.kaldi import load_kaldi_data_dir

from icefall_stability.cli import main
from icefall_stability.err import InputError
from icefall_stability.recipe.prepare import prepare

from .helpers import read_corpus, tones

TEXTS = ["A B", "C A B", "B B", "C C A"]


def write_kaldi(folder, texts=TEXTS, rate=16000, channels=1):
    """One recording with a segment for each text."""
    folder.mkdir(parents=True)
    audio, names = [tones(text, rate) for text in texts], [f"u{n}" for n in range(len(texts))]
    soundfile.write(folder / "long.wav", np.tile(np.concatenate(audio), (channels, 1)).T, rate)
    times = np.cumsum([0, *map(len, audio)]) / rate
    tables = {
        "wav.scp": [f"long {folder / 'long.wav'}"],
        "segments": [f"{n} long {a} {b}" for n, a, b in zip(names, times, times[1:])],
        "text": [f"{name} {text}" for name, text in zip(names, texts)],
        "utt2spk": [f"{name} anna" for name in names],
    }
    for name, lines in tables.items():
        (folder / name).write_text("\n".join(lines) + "\n")
    return folder


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def utterances(cuts):
    rows = ((cut, cut.supervisions[0]) for cut in cuts)
    return sorted((s.id, s.text, s.speaker, cut.load_audio().tobytes()) for cut, s in rows)


@pytest.fixture
def kaldi(tmp_path):
    return write_kaldi(tmp_path / "my data" / "train")


def as_lhotse_reads(kaldi):
    recordings, supervisions, _ = load_kaldi_data_dir(kaldi, 16000)
    return recordings, supervisions, CutSet.from_manifests(recordings, supervisions)


def test_a_kaldi_dir_reads_as_in_lhotse_however_it_was_saved(kaldi):
    expected = utterances(as_lhotse_reads(kaldi)[2].trim_to_supervisions())
    assert utterances(read_corpus(kaldi.parent)["train"]) == expected
    edit(kaldi / "wav.scp", f"{kaldi.parent}/", "")  # relative to a folder above
    for name in ("wav.scp", "segments", "text", "utt2spk"):
        text = (kaldi / name).read_text().replace(" ", "\t", 1).replace("\n", " \r\n\r\n")
        (kaldi / name).write_bytes(text.encode("utf-8-sig"))
    assert utterances(read_corpus(kaldi)["train"]) == expected


def test_manifests_of_each_kind_read_alike(kaldi, tmp_path):
    recordings, supervisions, cuts = as_lhotse_reads(kaldi)
    trimmed = cuts.trim_to_supervisions().to_eager()
    forms = [
        {"my_recordings_train.jsonl.gz": recordings, "my_supervisions_train.jsonl": supervisions},
        {"train/recordings.json": recordings, "train/supervisions.json.gz": supervisions},
        {"train_cuts.jsonl": cuts},
        {"cuts_train.jsonl.gz": trimmed + trimmed.perturb_speed(0.9), "musan_cuts.jsonl": cuts},
    ]
    for number, files in enumerate(forms):
        for name, manifest in files.items():
            path = tmp_path / str(number) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            manifest.to_file(path)
            if path.suffix == ".jsonl":
                path.write_bytes(path.read_text().replace("\n", "\r\n\r\n").encode("utf-8-sig"))
        (read,) = read_corpus(tmp_path / str(number)).values()
        assert utterances(read) == utterances(trimmed), list(files)


def test_with_no_part_names_dev_and_test_are_held_out(tmp_path, caplog):
    folder = write_kaldi(tmp_path / "calls", rate=44100, channels=2)
    corpus = prepare(tmp_path / "work", folder, speed_perturb=False)
    parts = {name: list(load_manifest_lazy(corpus.manifest(name))) for name in corpus.parts}
    assert {name: len(cuts) for name, cuts in parts.items()} == {
        "dev-held-out": 1,
        "test-held-out": 1,
        "train": 2,
    }
    frames = {cut.id: len(cut.load_features()) for cuts in parts.values() for cut in cuts}
    assert frames == {"u0": 68, "u1": 96, "u2": 68, "u3": 96}
    assert caplog.text.count("held out") == 2


def test_speech_that_is_scored_is_not_trained_on(kaldi, tmp_path):
    test = write_kaldi(kaldi.with_name("test"), TEXTS[:1])
    edit(test / "wav.scp", str(test), str(kaldi))
    corpus = prepare(tmp_path / "work", kaldi.parent, speed_perturb=False)
    assert "u0" not in {cut.id for cut in load_manifest_lazy(corpus.manifest("train"))}


@pytest.mark.parametrize("form", ["kaldi", "lhotse"])
def test_commands_run_only_if_allowed_and_then_once(kaldi, tmp_path, capsys, form):
    runs = tmp_path / "runs"
    command = f"echo >> {shlex.quote(str(runs))}; cat {shlex.quote(str(kaldi / 'long.wav'))}"
    if form == "kaldi":
        (kaldi / "wav.scp").write_text(f"long {command} |\n")
    else:
        cuts = as_lhotse_reads(kaldi)[2].trim_to_supervisions().to_eager()
        for cut in cuts:
            cut.recording.sources[0].type, cut.recording.sources[0].source = "command", command
        cuts.to_file(kaldi / "cuts.jsonl")
        (kaldi / "wav.scp").unlink()
    flags = ["prepare", "--work-dir", str(tmp_path / "work"), "--corpus-dir", str(kaldi)]
    assert main(flags) == 2 and not runs.exists()
    assert "--allow-commands" in capsys.readouterr().err
    assert main([*flags, "--allow-commands"]) == 0
    assert runs.read_text() == "\n"


@pytest.mark.parametrize(
    "name, old, new, cause",
    [
        ("text", "u1 C A B\n", "", "text has no line for 1 of the IDs.*u1"),
        ("text", "u1", "u0", "line 2: u0 is listed twice"),
        ("segments", "u1 long", "u1 other", "wav.scp has no line.*other"),
        ("segments", "0.0 ", "zero ", "u0 is followed by"),
        ("segments", "3.28", "9", "u3 runs from 2.32 to 9 s"),
        ("wav.scp", "long.wav", "gone.wav", "gone.wav is missing"),
    ],
)
def test_a_fault_in_a_kaldi_dir_is_named(kaldi, name, old, new, cause):
    edit(kaldi / name, old, new)
    with pytest.raises(InputError, match=cause):
        read_corpus(kaldi)


def test_a_fault_in_a_manifest_is_named(kaldi, tmp_path):
    path = tmp_path / "cuts.jsonl"
    as_lhotse_reads(kaldi)[2].trim_to_supervisions().to_file(path)
    edit(path, '"duration": 0.96', '"duration": "long"')
    with pytest.raises(InputError, match="cuts.jsonl, line 2, cannot be read"):
        read_corpus(tmp_path)


def test_text_that_the_tokens_cannot_spell_is_reported(kaldi, tmp_path, caplog):
    edit(write_kaldi(kaldi.with_name("test")) / "text", "C A B", "C a B?")
    prepare(tmp_path / "work", kaldi.parent, speed_perturb=False)
    (warning,) = (r.message for r in caplog.records if r.levelno == logging.WARNING)
    assert "In test, the tokens cannot spell the text of 1 of the cuts ('u1')" in warning
    assert "'a', '?', as in 'a', 'B?'. The text and the tokens differ in letter case" in warning


def test_mandarin_in_a_kaldi_dir_is_read_as_characters(kaldi, tmp_path):
    edit(kaldi / "text", "A", "左右")
    corpus = prepare(tmp_path / "work", kaldi.parent, layout="thchs30", speed_perturb=False)
    cuts = [cut for name in corpus.parts for cut in load_manifest_lazy(corpus.manifest(name))]
    assert {cut.supervisions[0].text for cut in cuts} == {"左右B", "C左右B", "BB", "CC左右"}
