"""``guard.batches`` on real lhotse cuts, features on disk and worker processes."""

import itertools

import numpy as np
import pytest
from lhotse import CutSet, Features, MonoCut, SupervisionSegment
from lhotse.dataset import (
    DynamicBucketingSampler,
    DynamicCutSampler,
    IterableDatasetWrapper,
    K2SpeechRecognitionDataset,
)
from torch.utils.data import DataLoader

from icefall_stability import StableBucketingSampler, TrainingAborted
from icefall_stability.testing import NanWeight

from .rig import DIM, ids


def feature_cut(folder, name, frames, text="A", dim=DIM):
    np.save(folder / f"{name}.npy", np.random.default_rng(frames).random((frames, dim), "float32"))
    features = Features(
        "kaldi-fbank", frames, dim, 0.01, 16000, 0, frames / 100, "numpy_files", str(folder),
        f"{name}.npy", name, 0,
    )  # fmt: skip
    spoken = [SupervisionSegment(name, name, 0, frames / 100, text=text)] if text else []
    return MonoCut(name, 0, frames / 100, 0, spoken, features)


@pytest.fixture
def cuts(tmp_path):
    return CutSet.from_cuts(feature_cut(tmp_path, f"c{n}", 20 + n) for n in range(48))


def load(sampler, **options):
    dataset = K2SpeechRecognitionDataset(return_cuts=True)
    return DataLoader(dataset, sampler=sampler, batch_size=None, **options)


def energy(model, batch):
    return model(batch["inputs"]).square().mean()


def epoch(run, loader):
    seen = []
    for batch in run.guard.batches(loader):
        run.step(batch, energy)
        seen += ids(batch)
    return seen


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]
)
def test_unreadable_and_quarantined_cuts_are_left_out(run, cuts, tmp_path, options):
    (tmp_path / "c5.npy").write_bytes((tmp_path / "c5.npy").read_bytes()[:200])
    (tmp_path / "c30.npy").unlink()
    np.save(tmp_path / "c11.npy", np.full((31, DIM), np.nan, "float32"))
    loader = load(StableBucketingSampler(cuts, max_duration=3), **options)
    assert set(cuts.ids) - set(epoch(run, loader)) == {"c5", "c30"}
    loader.sampler.set_epoch(1)
    assert set(cuts.ids) - set(epoch(run, loader)) == run.guard.quarantined == {"c5", "c30", "c11"}
    assert sorted(i["reason"] for i in run.incidents()) == ["non_finite_input"] + ["unreadable"] * 2


def test_a_sampler_inside_the_worker(run, cuts, tmp_path):
    (tmp_path / "c30.npy").unlink()
    sampler = StableBucketingSampler(cuts, max_duration=3)
    dataset = IterableDatasetWrapper(K2SpeechRecognitionDataset(return_cuts=True), sampler)
    assert len(epoch(run, DataLoader(dataset, batch_size=None, num_workers=1))) == 47
    assert run.guard.quarantined == {"c30"}


def test_wholly_bad_storage_stops_the_run_and_convicts_nobody(run, cuts, tmp_path):
    for path in tmp_path.glob("*.npy"):
        path.write_bytes(b"")
    with pytest.raises(TrainingAborted, match="Too many cuts are bad(.|\n)*unreadable"):
        epoch(run, load(StableBucketingSampler(cuts, max_duration=3)))
    assert not run.guard.quarantined


@pytest.mark.parametrize("kind", [StableBucketingSampler, DynamicBucketingSampler])
def test_the_sampler_counts_consumed_batches(run, cuts, kind):
    def loader():
        return load(kind(cuts, max_duration=2, num_buckets=2, shuffle=True), num_workers=2)

    first, states, batches = loader(), [], []
    for batch in run.guard.batches(first):
        batches.append(ids(batch))
        states.append(first.sampler.state_dict())
    second = loader()
    second.sampler.load_state_dict(states[2])
    assert [ids(batch) for batch in run.guard.batches(second)] == batches[3:]


@pytest.mark.filterwarnings("ignore:You are using DynamicBucketingSampler")
@pytest.mark.parametrize("kind", [StableBucketingSampler, DynamicBucketingSampler])
@pytest.mark.parametrize("workers", [0, 1])
def test_making_up_takes_a_new_order_and_resumes_exactly(rig, cuts, kind, workers):
    def train(run, sampler_state=None, stop=None):
        sampler = kind(cuts, max_duration=3, num_buckets=2, shuffle=True)
        if sampler_state:
            sampler.load_state_dict(dict(sampler_state))  # lhotse empties it
        loader, seen = load(sampler, num_workers=workers), []
        for run.params["cur_epoch"] in range(2 if sampler_state else 1, 3):
            sampler.set_epoch(run.params["cur_epoch"] - 1)
            for batch in run.guard.batches(loader):
                run.step(batch, energy, [NanWeight(14)])
                seen.append(ids(batch))
                if run.count == stop:
                    return sampler.state_dict()
            assert sampler.epoch == run.params["cur_epoch"] - 1
        return seen

    whole, first = rig(), rig()
    seen = train(whole)
    assert (
        len(seen) == whole.params["batch_idx_train"] + 6
        and seen[-6:] != seen[-whole.count // 2 :][:6]
    )
    sampler_state = train(first, stop=len(seen) - 3)
    second = rig(first.exp_dir, checkpoint=first.checkpoint())
    assert train(second, sampler_state) == seen[-3:]
    assert second.fingerprint() == whole.fingerprint()


@pytest.mark.skipif(not hasattr(CutSet, "has_constant_time_access"), reason="needs lhotse 2")
@pytest.mark.parametrize(
    "kind", [StableBucketingSampler, DynamicBucketingSampler, DynamicCutSampler]
)
@pytest.mark.parametrize("workers", [0, 2])
def test_an_indexed_manifest_resumes_exactly(run, cuts, tmp_path, monkeypatch, kind, workers):
    def from_state(state=None, stop=None):
        source = CutSet.from_file(tmp_path / "cuts.jsonl", indexed=True)
        buckets = {} if kind is DynamicCutSampler else {"num_buckets": 2}
        sampler, seen = kind(source, max_duration=1.5, shuffle=True, **buckets), []
        if state:
            sampler.load_state_dict(state)
        for batch in itertools.islice(run.guard.batches(load(sampler, num_workers=workers)), stop):
            seen.append(ids(batch))
        return seen, sampler.state_dict()

    monkeypatch.setattr("icefall_stability.guard.data.indexed._BATCHES_A_STATE", 4)
    cuts.to_file(tmp_path / "cuts.jsonl")
    pieces, state = [], None
    for stop in (3, 1, 7, None):
        seen, state = from_state(state, stop)
        pieces += seen
    assert pieces == from_state()[0] and sorted(sum(pieces, [])) == sorted(cuts.ids)
