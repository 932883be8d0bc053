"""check-data against lhotse's own dataset, on real files."""

import copy
import functools
import gzip
import json
import math
import operator
import random
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from lhotse import (
    CutSet,
    Fbank,
    NumpyFilesWriter,
    Recording,
    SupervisionSegment,
    fastcopy,
    load_manifest_lazy,
)
from lhotse.dataset import K2SpeechRecognitionDataset, OnTheFlyFeatures, PrecomputedFeatures

from icefall_stability.cli import main

from .cuts import make_corpus, named

pytestmark = [pytest.mark.library, pytest.mark.filterwarnings("ignore")]

# lhotse's dataset lets these through, and the tokenizer, the loss or the weights pay for it.
PAST_THE_DATASET = {"unalignable", "no_supervision", "empty_text", "silent", "non_finite"}
MISSING = object()


def recorded(folder, name, seconds=1.0, rate=16000, channels=1):
    samples = np.random.default_rng(0).normal(0, 0.1, (int(rate * seconds), channels))
    soundfile.write(folder / f"{name}.wav", samples, rate)
    cut = Recording.from_file(folder / f"{name}.wav").to_cut().with_id(name)
    cut.supervisions = [SupervisionSegment(name, name, 0, cut.duration, cut.channel, "A DOG")]
    return cut


@pytest.fixture(scope="module")
def corpora(tmp_path_factory):
    folder = tmp_path_factory.mktemp("speech")
    audio = [recorded(folder, f"cut-{n}", 1 + n / 10) for n in range(4)]
    stored = [cut.compute_and_store_features(Fbank(), NumpyFilesWriter(folder)) for cut in audio]
    noise = stored[3].drop_supervisions().truncate(duration=0.5)
    mixed = [cut.mix(noise, snr=10, preserve_id="left") for cut in stored]
    return {"audio": audio, "features": stored, "mixed": mixed}


def places(value, path=()):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield (*path, key)
        if isinstance(value[key], (dict, list)):
            yield from places(value[key], (*path, key))


def damaged(cut, rng):
    cut = parent = copy.deepcopy(cut)
    *path, key = place = rng.choice(list(places(cut)))
    for step in path:
        parent = parent[step]
    old = parent[key]
    values = [MISSING, None, "other", 4321, []]
    if isinstance(old, (int, float)):
        values += [0, -1, old + 0.001, old + 0.3, old + 1, old * 2, type(old)(old / 2), math.nan]
    parent[key] = new = rng.choice(values)
    if new is MISSING:
        del parent[key]
    return cut, f"{place}: {old!r:.40} -> {new!r}"


def dataset_raises(path, strategy):
    """Whether any batch raises: each cut alone, and all together."""
    dataset = K2SpeechRecognitionDataset(input_strategy=strategy)
    try:
        cuts = list(load_manifest_lazy(path))
        for batch in [cuts, *([cut] for cut in cuts if cut.supervisions)]:
            dataset[CutSet(batch)]
    except Exception:
        return True
    return False


def disagreements(check_data, path, cuts, strategy, seeds):
    outcomes, wrong = set(), []
    for seed in seeds:
        lines = [cut.to_dict() for cut in cuts]
        lines[1], change = damaged(json.loads(json.dumps(lines[1])), random.Random(seed))
        path.write_text("".join(json.dumps(line) + "\n" for line in lines))
        problems = check_data(path, "--read-data", "--num-jobs", 1)["problems"]
        errors = [p for p in problems if p["severity"] == "error"]
        raises = dataset_raises(path, strategy)
        outcomes.add(raises)
        expected = (
            {2} if raises else {2} & {p["line"] for p in errors if p["kind"] in PAST_THE_DATASET}
        )
        if {p["line"] for p in errors} != expected:
            wrong.append((seed, change, raises, [p["message"] for p in errors]))
    assert outcomes == {True, False}
    return wrong


@pytest.mark.parametrize("corpus", ["audio", "features", "mixed"])
def test_an_error_exactly_when_the_dataset_raises(check_data, tmp_path, corpora, corpus):
    strategy = OnTheFlyFeatures(Fbank()) if corpus == "audio" else PrecomputedFeatures()
    path = tmp_path / "cuts.jsonl"
    assert disagreements(check_data, path, corpora[corpus], strategy, range(40)) == []


@pytest.mark.parametrize("corpus", ["audio", "features", "mixed"])
def test_no_value_in_any_field_ends_the_check(check_data, tmp_path, corpora, corpus):
    good = json.loads(json.dumps(corpora[corpus][0].to_dict()))
    lines = [good]
    for *path, key in places(good):
        for value in (10**400, 1e308, 1e-320, math.inf, True, [1], {"a": 1}, "\ud800"):
            lines.append({**copy.deepcopy(good), "id": f"line-{len(lines)}"})
            functools.reduce(operator.getitem, path, lines[-1])[key] = value
    manifest = tmp_path / "cuts.jsonl"
    manifest.write_text("".join(json.dumps(line) + "\n" for line in lines))
    report = check_data(manifest, "--max-duration", 100, "--write-clean")
    assert math.isfinite(report["hours"]) and 0 < report["cuts_dropped"] < report["cuts"]


@pytest.mark.parametrize("odd", [{"rate": 8000}, {"channels": 2}])
def test_the_odd_recording(check_data, tmp_path, corpora, odd):
    cuts = [recorded(tmp_path, "odd", **odd), *corpora["audio"]]
    assert named(check_data(cuts)) == {("odd", "audio_mismatch")}
    assert dataset_raises(tmp_path / "my cuts.jsonl", OnTheFlyFeatures(Fbank()))


def test_integers_with_a_decimal_point(check_data, tmp_path, corpora):
    first, *others = corpora["features"]
    odd = fastcopy(first, features=fastcopy(first.features, num_features=80.0))
    assert (
        named(check_data([odd])) == named(check_data([odd, *others])) == {("cut-0", "invalid_cut")}
    )
    assert named(check_data([fastcopy(corpora["audio"][0], channel=0.0)])) == {
        ("cut-0", "invalid_cut")
    }


def test_most_cuts_decide_what_is_loaded_unless_the_flag_does(check_data, corpora):
    no_audio = corpora["features"][0].drop_recording()
    no_audio.features = fastcopy(no_audio.features, recording_id="cut-0")
    audio, stored = corpora["audio"], corpora["features"]
    assert named(check_data(audio[:1] + stored[1:])) == {("cut-0", "feature_mismatch")}
    assert named(check_data(audio[:1] + stored[1:], "--on-the-fly-feats")) == set()
    assert named(check_data([no_audio, *audio[1:]])) == {("cut-0", "audio_mismatch")}


@pytest.mark.parametrize("corpus", ["audio", "features"])
def test_a_cut_past_its_data_is_found_without_reading(check_data, corpora, corpus):
    first, *others = corpora[corpus]
    assert named(check_data([fastcopy(first, start=0.6), *others])) == {
        ("cut-0", "cut_outside_data")
    }


def test_a_number_is_not_taken_for_an_open_file(check_data, corpora):
    cuts = copy.deepcopy(corpora["audio"])
    cuts[0].recording.sources[0].source = 0
    assert named(check_data(cuts, "--read-data")) == {("cut-0", "invalid_cut")}


def test_data_without_text(check_data, tmp_path, corpora):
    noise = [cut.drop_supervisions() for cut in [*corpora["audio"], recorded(tmp_path, "gone")]]
    tagged = recorded(tmp_path, "tagged")
    tagged.supervisions[0].text = None
    (tmp_path / "gone.wav").unlink()
    assert named(check_data([*noise, tagged], "--no-text", "--read-data")) == {
        ("gone", "unreadable")
    }


@pytest.fixture
def shar(tmp_path):
    def write(cuts, fields, shard_size=2):
        folder = tmp_path / "my [shar]"
        folder.mkdir()
        CutSet(cuts).to_shar(folder, fields=fields, shard_size=shard_size)
        return folder

    return write


@pytest.mark.parametrize("shard_size", [2, None])
@pytest.mark.parametrize(
    "corpus, fields", [("audio", {"recording": "flac"}), ("features", {"features": "numpy"})]
)
def test_healthy_shar(check_data, shar, corpora, corpus, fields, shard_size):
    folder = shar(corpora[corpus], fields, shard_size)
    for path, size in ((folder, 4), (min(folder.glob("cuts*")), shard_size or 4)):
        report = check_data(path, "--read-data")
        assert (report["problems"], report["cuts"]) == ([], size)
    assert main(["check-data", str(folder), "--write-clean"]) == 2


def test_damaged_shar(check_data, shar, corpora, tmp_path):
    folder = shar([*corpora["audio"], recorded(tmp_path, "odd", rate=8000)], {"recording": "wav"})
    tar = folder / "recording.000000.tar"
    tar.write_bytes(tar.read_bytes()[:50_000])
    (folder / "recording.000001.tar").unlink()
    unread = {("cut-2", "unreadable"), ("cut-3", "unreadable"), ("odd", "audio_mismatch")}
    assert named(check_data(folder)) == unread
    assert named(check_data(folder, "--read-data")) == {*unread, ("cut-1", "unreadable")}


def test_input_past_the_limits_is_refused_under_a_memory_cap(tmp_path):
    resource = pytest.importorskip("resource")
    sound = "".join(json.dumps(cut.to_dict()) + "\n" for cut in make_corpus()).encode()
    (tmp_path / "long.gz").write_bytes(gzip.compress(sound) + gzip.compress(b"a" * 2**24) * 64)
    deep = sound + b'{"a":' * 100_000 + b"1" + b"}" * 100_000
    (tmp_path / "stability").mkdir()
    (tmp_path / "stability" / "incidents.jsonl").write_bytes(deep)
    for command, path, reason in [
        ("check-data", "long.gz", ":41 is longer than"),
        ("doctor", "long.gz", ":41 is longer than"),
        ("check-data", "stability/incidents.jsonl", ":41 is nested more than"),
        ("doctor", ".", ":41 is nested more than"),
    ]:
        done = subprocess.run(
            [sys.executable, "-m", "icefall_stability", command, tmp_path / path],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (400 << 20,) * 2),
            capture_output=True,
            text=True,
        )
        assert done.returncode == 2 and reason in done.stderr and "Traceback" not in done.stderr
