"""The right file is blamed under augmentation and failing storage, and no longer than it fails."""

import errno
import random
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lhotse import CutSet, Recording
from lhotse.dataset import (
    AudioSamples,
    CutConcatenate,
    CutMix,
    K2SpeechRecognitionDataset,
    PerturbSpeed,
    ReverbWithImpulseResponse,
    SimpleCutSampler,
)
from torch.utils.data import DataLoader

from icefall_stability import InputError, TrainingAborted, read_quarantine
from icefall_stability.guard.data import dataset as loading
from icefall_stability.guard.data.quarantine import Entry, QuarantineFile

from .rig import DIM, ctc, ids, make_batch, make_unalignable
from .test_loader import energy, feature_cut


@pytest.fixture
def speech(tmp_path):
    return CutSet.from_cuts(feature_cut(tmp_path, f"c{n}", 30 + n) for n in range(16))


@pytest.fixture
def waits(monkeypatch):
    slept = []
    monkeypatch.setattr(loading.time, "sleep", slept.append)
    return slept


def loader_of(cuts, *transforms, workers=0, kind=K2SpeechRecognitionDataset, **options):
    dataset = kind(cut_transforms=list(transforms), return_cuts=True, **options)
    sampler = SimpleCutSampler(cuts, max_cuts=4)
    return DataLoader(
        dataset, sampler=sampler, batch_size=None, num_workers=workers,
        persistent_workers=workers > 0,
    )  # fmt: skip


def spoken(batch):
    return {s.id.partition("_")[0] for c in batch["supervisions"]["cut"] for s in c.supervisions}


def train(run, loader, loss_fn=energy):
    """One epoch. Returns the utterances that the loop was given."""
    given = set()
    for batch in run.guard.batches(loader):
        run.step(batch, loss_fn)
        given |= spoken(batch)
    return given


def fill_with_nan(path):
    np.save(path, np.load(path) * np.nan)


def from_audio(model, batch):
    return model(batch["inputs"][:, : 50 * DIM].reshape(-1, 50, DIM)).square().mean()


@pytest.mark.parametrize("spoil", [fill_with_nan, lambda path: path.unlink()])
@pytest.mark.parametrize("how", ["CutMix", "in a worker", "lazy", "lazy, IDs kept"])
def test_a_bad_noise_is_named_and_the_speech_trains(run, speech, tmp_path, spoil, how):
    noise = CutSet.from_cuts(feature_cut(tmp_path, f"n{n}", 60, text=None) for n in range(3))
    whole = (tmp_path / "n1.npy").read_bytes()
    spoil(tmp_path / "n1.npy")
    if how.startswith("lazy"):
        loader = loader_of(speech.mix(noise, preserve_id="left" if "kept" in how else None))
    else:
        loader = loader_of(speech, CutMix(noise, p=1.0), workers=int(how != "CutMix"))
    for _ in range(2):
        assert train(run, loader) == set(speech.ids) and run.guard.quarantined == {"n1"}
    assert [(i["cuts"], i["reason"]) for i in run.incidents()] == [(["n1"], "bad_noise")]
    (tmp_path / "n1.npy").write_bytes(whole)
    train(run, loader)
    assert not read_quarantine(run.exp_dir) and run.incidents("pardon")[0]["cuts"] == ["n1"]


def test_finding_a_bad_noise_trains_as_knowing_it_does(rig, speech, tmp_path):
    noise = CutSet.from_cuts(feature_cut(tmp_path, f"n{n}", 60, text=None) for n in range(3))
    fill_with_nan(tmp_path / "n1.npy")
    jitter = [lambda inputs, **_: inputs + torch.rand(1)]
    finding = rig()
    train(finding, loader_of(speech, CutMix(noise, p=1.0), input_transforms=jitter))
    knowing = rig(finding.exp_dir)
    train(knowing, loader_of(speech, CutMix(noise, p=1.0), input_transforms=jitter))
    assert finding.fingerprint() == knowing.fingerprint() and len(knowing.incidents()) == 1


@pytest.mark.parametrize("fault", ["missing", "nan", "loss"])
def test_one_cut_of_a_noisy_concatenation(run, speech, tmp_path, fault):
    def loss_fn(model, batch):
        return energy(model, batch) * (
            torch.nan if fault == "loss" and "c9" in spoken(batch) else 1
        )

    if fault != "loss":
        (fill_with_nan if fault == "nan" else type(tmp_path).unlink)(tmp_path / "c9.npy")
    noise = CutSet.from_cuts([feature_cut(tmp_path, "n", 200, text=None)])
    join = CutConcatenate(gap=0.1, duration_factor=2.5)
    train(run, loader_of(speech, join, CutMix(noise, p=1.0)), loss_fn)
    assert run.guard.quarantined == {"c9"}


def test_speed_and_reverberation(run, speech, tmp_path):
    def record(name, samples):
        soundfile.write(tmp_path / f"{name}.wav", np.random.rand(samples) / 10, 16000)
        return Recording.from_file(tmp_path / f"{name}.wav")

    def loss_fn(model, batch):
        return from_audio(model, batch) * (torch.nan if "c5" in spoken(batch) else 1)

    cuts = [replace(c, features=None, recording=record(c.id, c.num_frames * 160)) for c in speech]
    reverb = ReverbWithImpulseResponse(
        [record("room", 80), record("hall", 80)], p=1.0, randgen=random.Random(0)
    )
    (tmp_path / "hall.wav").unlink()
    transforms = PerturbSpeed([0.9, 1.1], p=1.0), reverb
    loader = loader_of(CutSet.from_cuts(cuts[:8]), *transforms, input_strategy=AudioSamples())
    assert len(train(run, loader, loss_fn)) == 8 and run.guard.quarantined == {"hall", "c5"}


def test_the_odd_one_out_stays_out(run, speech, tmp_path):
    odd = feature_cut(tmp_path, "odd", 40, dim=DIM + 1)
    loader = loader_of(CutSet.from_cuts([odd, *speech]))
    for _ in range(2):
        assert train(run, loader) == set(speech.ids) and run.guard.quarantined == {"odd"}
    assert "not with the others" in run.incidents()[0]["message"]


@pytest.mark.parametrize("number", [errno.ESTALE, errno.ENOENT])
def test_storage_is_waited_for(run, speech, waits, number):
    class Away(K2SpeechRecognitionDataset):
        def __getitem__(self, cuts):
            if run.count == 2 and sum(waits) < 10:
                raise OSError(number, "no storage")
            return super().__getitem__(cuts)

    assert train(run, loader_of(speech, kind=Away)) == set(speech.ids)
    assert waits == [0.25, 0.5, 1, 2, 4, 8] and not run.guard.quarantined
    (incident,) = run.incidents()
    assert incident["kind"] == "load_error" and "no storage" in incident["error"]


def test_an_error_that_does_not_repeat_blames_nobody(run, speech, waits):
    failures = iter([True, True, True])

    def flaky(cuts):
        assert not next(failures, False), "the wrong length"
        return cuts

    assert train(run, loader_of(speech, flaky)) == set(speech.ids)
    assert [i["kind"] for i in run.incidents()] == ["load_error"] and not waits
    failures = iter([True])
    run.guard.validate(loader_of(speech, flaky), energy)
    assert len(run.incidents("load_error")) == 2


def test_probation_frees_what_works_but_not_what_the_user_listed(rig, speech, tmp_path):
    def loss_fn(model, batch):
        return energy(model, batch) * (torch.nan if failing & spoken(batch) else 1)

    (tmp_path / "exp/stability").mkdir(parents=True)
    (tmp_path / "exp/stability/quarantine.txt").write_text("c1  # clipped\nc99\n")
    run, loader, failing = rig(tmp_path / "exp"), loader_of(speech), {"c6", "c13"}
    (tmp_path / "c9.npy").rename(tmp_path / "away")
    for _ in range(2):
        train(run, loader, loss_fn)
        assert run.guard.quarantined == {"c1", "c99", "c6", "c9", "c13"}
    (tmp_path / "away").rename(tmp_path / "c9.npy")
    failing = {"c13"}
    train(run, loader, loss_fn)
    assert run.guard.quarantined == read_quarantine(run.exp_dir) == {"c1", "c99", "c13"}
    assert [i["cuts"] for i in run.incidents("unknown_cuts")] == [["c99"]]
    assert len(run.incidents("quarantine")) == 3


def test_a_quarantine_that_grows_a_little_each_epoch_stops_the_run(run):
    def batches(bad):
        return [make_unalignable(make_batch(n), range((bad + 9 - n) // 10)) for n in range(10)]

    with pytest.raises(TrainingAborted, match="Too many cuts are bad"):
        for bad in range(3, 45, 3):
            for batch in run.guard.batches(batches(bad)):
                run.step(batch)
    assert len(run.guard.quarantined) > 8


@pytest.mark.parametrize("bad", [range(200), range(0, 200, 10)])
def test_a_search_ends_with_its_budget(run, bad):
    passes = []
    run.train(2)
    batch = make_unalignable(make_batch(50, size=200), bad)
    step = run.step(batch, lambda model, part: passes.append(1) or ctc(model, part))
    assert not step.applied and len(passes) < 100
    found = run.guard.quarantined
    assert found < {f"50-{row}" for row in bad}
    assert bool(found) == bool(run.incidents("search_abandoned")) == (len(bad) < 200)


def test_a_raising_cut_alone_in_the_first_batch(run):
    def loss_fn(model, batch):
        assert ids(batch) != ["1-0"], "too few frames"
        return ctc(model, batch)

    steps = [run.step(make_batch(number, size=1), loss_fn) for number in (1, 2, 1)]
    assert [step.applied for step in steps] == [False, True, False]
    assert "1-0" in run.incidents()[0]["message"] and run.guard.quarantined == {"1-0"}


@settings(max_examples=40)
@given(names=st.sets(st.text(st.sampled_from('a #"\\\n\r\t\u2028\ufeff\udc80é'), max_size=5)))
@example(names={"#7", "take #2", "", "# icefall_stability quarantine, version 9"})
def test_any_id_survives_the_file(tmp_path_factory, names):
    file = QuarantineFile(tmp_path_factory.mktemp("list") / "quarantine.txt")
    notes = dict.fromkeys(names, Entry("error", step=1, seconds=0.5, detail="a # b"))
    file.read(notes)
    assert file.read({}) == notes


def test_a_line_that_the_user_has_copied_or_edited_is_the_users(tmp_path):
    file = QuarantineFile(tmp_path / "quarantine.txt")
    file.read(dict.fromkeys("ab", Entry("error", step=1, seconds=0.5)))
    *header, first, second = file.path.read_text().splitlines()
    lines = [
        *header,
        first,
        "c" + first[1:],
        second + " keep it out",
        "d  # error, step 1, 0.50 s.",
    ]
    file.path.write_text("\n".join(lines))
    reasons = {name: entry.reason for name, entry in file.read({}).items()}
    assert reasons == {"a": "error", "b": None, "c": None, "d": None}


def test_an_append_that_fails_leaves_no_half_line(tmp_path, full_disk):
    file = QuarantineFile(tmp_path / "quarantine.txt")
    file.edit(add={"first": Entry("error")})
    before = file.path.read_bytes()
    with full_disk(bytes_left=len(before) + 3):
        file.edit(add={"second": Entry("error")})
    assert file.path.read_bytes() == before


def test_an_id_cannot_forge_a_line_of_the_log(run, caplog):
    batch = make_batch(1)
    batch["supervisions"]["cut"][0].id = "\x1b[2J\nEpoch 9"
    batch["inputs"][0] = torch.nan
    run.step(batch)
    assert "(\\x1b[2J\\nEpoch 9)" in caplog.text


def test_a_file_in_another_encoding_is_named(tmp_path):
    (tmp_path / "bad.txt").write_text("café-1\n", "cp1252")
    with pytest.raises(InputError, match="bad.txt is not UTF-8"):
        read_quarantine(tmp_path / "bad.txt")


def test_quotes_are_part_of_an_id_in_version_1(rig, tmp_path):
    path = tmp_path / "stability" / "quarantine.txt"
    path.parent.mkdir()
    path.write_text('# icefall_stability quarantine, version 1\n"a"  # mine\n"b', "utf-16")
    run = rig(tmp_path)
    for number, name in enumerate(["#7", "take #2"]):
        batch = make_unalignable(make_batch(number), [0])
        batch["supervisions"]["cut"][0].id = name
        run.step(batch)
    assert read_quarantine(path) == {'"a"', '"b', "#7", "take #2"}
    path.write_text(path.read_text() + '"open\n')
    with pytest.raises(InputError, match=r"quarantine.txt:6: .*JSON string"):
        read_quarantine(path)
