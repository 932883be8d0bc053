import gzip
import json
import math
import multiprocessing
import os

import numpy as np
import pytest
import soundfile
from lhotse import CutSet, Fbank, NumpyFilesWriter, Recording, SupervisionSegment, fastcopy

from icefall_stability.cli import main
from icefall_stability.doctor.data import check, loading

from .cuts import make_corpus, make_cut, named

pytestmark = pytest.mark.library

TEXT = "THE QUICK BROWN FOX JUMPS OVER A LAZY DOG AND LOOKS AT THE SUN"


def jsonl(cuts):
    return "".join(json.dumps(cut.to_dict()) + "\n" for cut in cuts)


def spoken(path, text, speaker=None):
    cut = Recording.from_file(path).to_cut()
    cut.supervisions = [
        SupervisionSegment(cut.id, cut.recording_id, 0, cut.duration, text=text, speaker=speaker)
    ]
    return cut


def test_a_clean_corpus_has_no_problem(check_data):
    assert check_data(make_corpus())["problems"] == []


@pytest.mark.parametrize("corpus", ["an4", "librispeech_sample"])
def test_no_error_on_real_speech(check_data, shared_data, corpus):
    cuts = [
        spoken(file.with_name(f"{name}.flac"), text, name.split("-")[0])
        for file in sorted((shared_data / corpus).rglob("*.trans.txt"))
        for name, text in (line.split(" ", 1) for line in file.read_text().splitlines())
    ]
    assert named(check_data(cuts, "--read-data", "--num-jobs", 2)) == {(None, "unshuffled")}


def test_every_planted_fault_is_named_and_errors_are_dropped(check_data):
    good = make_corpus()
    overhang = make_cut("overhang", 5, TEXT)
    overhang.supervisions[0].start = 1.0
    errors = {
        "unalignable": make_cut("crowded", 2.6, TEXT + " A"),
        "no_supervision": make_cut("none", 5),
        "several_supervisions": make_cut("two", 10, TEXT, TEXT),
        "supervision_outside_cut": overhang,
        "empty_text": make_cut("no text", 5, None),
        "duplicate_id": good[3],
        "bad_duration": make_cut("nan", math.nan, TEXT),
        "no_data": fastcopy(make_cut("bare", 5, TEXT), features=None),
        "feature_mismatch": make_cut("mfcc", 5, TEXT, num_features=13),
    }
    warnings = [
        ("empty_text", make_cut("empty", 5, " ")),
        ("duration_outlier", make_cut("long", 160, TEXT * 30)),
        ("duration_outlier", make_cut("tiny", 0.3, "DOG")),
    ]
    report = check_data(good + [*errors.values()] + [cut for _, cut in warnings], "--write-clean")
    found = {(p["cut_id"], p["kind"], p["severity"]) for p in report["problems"]}
    assert found - {("crowded", "speaking_rate", "warning")} == {
        *((cut.id, kind, "error") for kind, cut in errors.items()),
        *((cut.id, kind, "warning") for kind, cut in warnings),
    }
    assert (
        "trim_to_supervisions"
        in next(p for p in report["problems"] if p["cut_id"] == "two")["remedy"]
    )
    cleaned = CutSet.from_file(report["files"][0]["cleaned"])
    assert [cut.id for cut in cleaned] == [cut.id for cut in good + [c for _, c in warnings]]
    lost = sum(cut.duration for cut in errors.values() if cut.id != "nan")
    assert (report["cuts_dropped"], report["hours_dropped"]) == (9, pytest.approx(lost / 3600))


def test_the_clean_copy_keeps_to_the_limits_on_duration(check_data):
    cuts = [make_cut(f"{seconds} s", seconds, "DOG") for seconds in (0.9, 1, 20, 20.1)]
    report = check_data(cuts, "--min-cut-duration", 1, "--max-cut-duration", 20, "--write-clean")
    assert named(report) == {("0.9 s", "duration_limit"), ("20.1 s", "duration_limit")}
    assert list(CutSet.from_file(report["files"][0]["cleaned"])) == cuts[1:3]


@pytest.mark.parametrize(
    "flags, total, warned",
    [
        ([], 300, True),
        (["--world-size", 4, "--num-epochs", 100], 300, True),
        (["--num-epochs", 200], 2000, False),
        (["--num-epochs", 200, "--subsampling", "conformer"], 2000, True),
    ],
)
def test_a_run_that_ends_inside_the_warm_up(check_data, flags, total, warned):
    cuts = [make_cut(f"cut-{n}", 5, TEXT) for n in range(10)] + [make_cut("dropped")]
    report = check_data(cuts, "--max-duration", 5, *flags)
    assert report["steps"]["total"] == total
    assert ((None, "short_run") in named(report)) == warned


@pytest.mark.parametrize(
    "flags", ["--max-duration nan", "--num-epochs 3", "--min-cut-duration 5 --max-cut-duration 1"]
)
def test_flags_that_make_no_sense(capsys, flags):
    assert main(["check-data", "cuts.jsonl", *flags.split()]) == 2
    assert "-duration" in capsys.readouterr().err


def test_swapped_transcripts_are_outliers_in_both_directions(check_data):
    cuts = make_corpus()
    short, *_, long = (cut.supervisions[0] for cut in sorted(cuts, key=lambda cut: cut.duration))
    short.text, long.text = long.text, short.text
    rates = [p for p in check_data(cuts)["problems"] if p["kind"] == "speaking_rate"]
    said = {p["cut_id"]: p["message"][:8] for p in rates}
    assert said == {short.recording_id: "too fast", long.recording_id: "too slow"}


@pytest.mark.parametrize("key", [lambda c: c.duration, lambda c: c.supervisions[0].speaker])
def test_unshuffled(check_data, key):
    assert named(check_data(sorted(make_corpus(), key=key))) == {(None, "unshuffled")}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n\r\n")).encode(),
        lambda text: text.strip().encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
        lambda text: json.dumps([*map(json.loads, text.splitlines())], indent=1).encode(),
    ],
    ids=["bom, crlf and blank lines", "utf-16", "gzip", "array"],
)
def test_the_form_of_the_file_changes_nothing(check_data, tmp_path, save):
    cuts = make_corpus() + [make_cut("none")]
    (tmp_path / "cuts.jsonl.gz").write_bytes(save(jsonl(cuts)))
    report = check_data(tmp_path / "cuts.jsonl.gz", "--write-clean")
    assert named(report) == {("none", "no_supervision")}
    assert list(CutSet.from_file(tmp_path / "cuts.clean.jsonl.gz")) == cuts[:-1]


@pytest.mark.parametrize(
    "line",
    [b'{"id": "a", "dur', b"7", b'{"id": "a", "type": "MonoCut"}', b'{"id": "\xe9"}']
    + [b'{"id": "a", "type": "MonoCut", "duration": "5"}'],
)
def test_a_broken_line_is_reported_by_file_and_number(tmp_path, capsys, line):
    cuts, path = make_corpus(), tmp_path / "cuts.jsonl"
    path.write_bytes(jsonl(cuts[:6]).encode() + line + b"\n" + jsonl(cuts[6:]).encode())
    assert main(["check-data", str(path)]) == 1
    out = capsys.readouterr().out
    assert f"{path}:7: " in out and "40 cuts" in out and "1 error, 0 warnings" in out


@pytest.mark.parametrize(
    "head, noted", [("", False), ("\ufeff", True), ("\n", True), ("#\n", False)]
)
def test_a_note_on_what_only_lhotse_refuses(tmp_path, capsys, head, noted):
    (tmp_path / "cuts.jsonl").write_bytes((head + jsonl(make_corpus())).encode())
    main(["check-data", str(tmp_path / "cuts.jsonl")])
    assert ("lhotse will refuse" in capsys.readouterr().err) == noted


@pytest.mark.parametrize("name, noted", [("cuts.json", False), ("cuts.jsonl", True)])
def test_a_note_on_an_array_under_the_wrong_name(tmp_path, capsys, name, noted):
    (tmp_path / name).write_text(json.dumps([cut.to_dict() for cut in make_corpus()]))
    main(["check-data", str(tmp_path / name)])
    assert ("lhotse will refuse" in capsys.readouterr().err) == noted


def test_a_truncated_gzip_keeps_what_came_before(check_data, tmp_path):
    (tmp_path / "cuts.jsonl.gz").write_bytes(gzip.compress(jsonl(make_corpus()).encode())[:-200])
    report = check_data(tmp_path / "cuts.jsonl.gz")
    assert named(report) == {(None, "broken_line")} and 25 < report["cuts"] < 40
    assert "cut short" in report["problems"][-1]["message"]


@pytest.mark.parametrize(
    "text, reason",
    [(None, "No such file"), ("\n", "empty"), ('{"id": "a", "sources": []}', "recording")]
    + [(jsonl([make_cut("none")]), "no copy was written")]
    + [("\n" * 100_001, "limit"), ("[" + "9" * 5000 + "]", "cuts.jsonl")],
    ids=["missing", "empty", "recordings", "all errors", "blank lines", "huge number"],
)
def test_unusable_input(tmp_path, capsys, text, reason):
    if text is not None:
        (tmp_path / "cuts.jsonl").write_text(text)
    assert main(["check-data", str(tmp_path / "cuts.jsonl"), "--write-clean"]) == 2
    assert reason in capsys.readouterr().err
    assert not (tmp_path / "cuts.clean.jsonl").exists()


def test_the_copy_never_replaces_an_input(tmp_path):
    paths = [tmp_path / "cuts.jsonl", tmp_path / "cuts.clean.jsonl"]
    for size, path in enumerate(paths, 2):
        path.write_text(jsonl(make_corpus(size)))
    assert main(["check-data", *map(str, paths), "--write-clean"]) == 2
    assert paths[1].read_text() == jsonl(make_corpus(3))


@pytest.mark.parametrize("source", ["audio", "features"])
def test_read_data(check_data, tmp_path, source):
    cuts = []
    for name in ("good", "nan", "silent", "truncated", "missing"):
        samples = np.random.default_rng(0).normal(0, 0.1 * (name != "silent"), 32000)
        if name == "nan":
            samples[5000] = math.nan
        path = tmp_path / f"{name}.wav"
        soundfile.write(path, samples, 16000, subtype="FLOAT")
        cut = spoken(path, "A LAZY DOG").with_id(name)
        if source == "features":
            cut = cut.compute_and_store_features(Fbank(), NumpyFilesWriter(tmp_path))
            path = tmp_path / cut.features.storage_key
        if name == "truncated":
            path.write_bytes(path.read_bytes()[:9000])
        if name == "missing":
            path.unlink()
        cuts.append(cut)
    assert named(check_data(cuts)) == set()
    assert named(check_data(cuts, "--read-data")) == {
        ("nan", "non_finite"),
        ("silent", "silent"),
        ("truncated", "unreadable"),
        ("missing", "unreadable"),
    }


def test_the_number_of_workers_changes_nothing(check_data, monkeypatch):
    cuts = make_corpus() + [make_cut("none"), *make_corpus(2)]
    alone = check_data(cuts, "--num-jobs", 1)
    monkeypatch.setattr(check, "_CHUNK", 3)
    assert check_data(cuts, "--num-jobs", 3) == alone and alone["errors"] == 3


def test_a_decoder_that_takes_its_process_down(check_data, monkeypatch):
    if multiprocessing.get_start_method() != "fork":
        pytest.skip("the fault reaches the workers by fork")
    monkeypatch.setattr(loading, "_CHUNK", 2)
    monkeypatch.setattr(loading, "_load_cut", lambda cut, task: cut.id == "cut-2" and os._exit(1))
    assert named(check_data(make_corpus(8), "--read-data")) == {("cut-2", "unreadable")}
