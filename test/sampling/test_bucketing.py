"""StableBucketingSampler in the places where lhotse's samplers are used."""

import inspect
import random

import numpy as np
import pytest
import torch
from lhotse import CutSet, MonoCut
from lhotse.dataset import DynamicBucketingSampler, IterableDatasetWrapper, ZipSampler
from lhotse.dataset.sampling.base import CutSampler, TimeConstraint
from torch.utils.data import DataLoader

from benchmarks.sampler_corpus import read_durations
from icefall_stability import StableBucketingSampler

from .corpus import Ids, flat, ids, make_cuts, speech


def test_takes_every_argument_of_lhotses_sampler(cuts):
    theirs = inspect.signature(DynamicBucketingSampler.__init__).parameters
    assert set(theirs) <= set(inspect.signature(StableBucketingSampler.__init__).parameters)
    sampler = StableBucketingSampler(
        cuts, max_duration=100, num_buckets=30, buffer_size=60_000, shuffle_buffer_size=150_000
    )
    assert isinstance(sampler, CutSampler)
    assert sorted(flat(ids(sampler))) == list(cuts.ids)


@pytest.mark.filterwarnings("ignore:You are using")
def test_beats_lhotse_on_real_durations(shared_data):
    durations = read_durations(shared_data / "librispeech_durations", "train-clean-100")
    random.Random(0).shuffle(durations)
    cuts = CutSet([MonoCut(str(n), 0, seconds, 0) for n, seconds in enumerate(durations)])
    settings = {"max_duration": 1000, "num_buckets": 30, "buffer_size": 150_000, "shuffle": True}

    def measure(sampler):
        batches = [[cut.duration for cut in batch] for batch in sampler]
        padded = [len(batch) * max(batch) for batch in batches]
        return batches, padded, 1 - sum(map(sum, batches)) / sum(padded)

    theirs, _, their_padding = measure(DynamicBucketingSampler(cuts, **settings))
    ours, padded, padding = measure(StableBucketingSampler(cuts, **settings, drop_last=True))
    assert padding <= 0.55 * their_padding
    assert max(map(len, ours)) <= 1.5 * max(map(len, theirs))
    assert sum(map(len, ours)) == len(cuts)
    assert min(map(sum, ours)) >= 500 and max(padded) <= 1000


def test_the_epoch_and_the_seed_decide_the_batches(cuts):
    def epoch(number, **settings):
        sampler = StableBucketingSampler(cuts, max_duration=100, **settings)
        sampler.set_epoch(number)
        return ids(sampler)

    assert epoch(1, shuffle=True) == epoch(1, shuffle=True) != epoch(2, shuffle=True)
    assert epoch(1, shuffle=True) != epoch(0, shuffle=True, seed=1)
    assert epoch(1) == epoch(2)


def test_sortagrad_sorts_only_the_first_epoch(cuts):
    sampler = StableBucketingSampler(cuts, max_duration=100, shuffle=True, sortagrad=True)
    for epoch in (0, 1):
        sampler.set_epoch(epoch)
        order = flat(sorted(cut.duration for cut in batch) for batch in sampler)
        assert len(order) == 300
        assert (order == sorted(order)) == (epoch == 0)


def test_skip_share_is_seeded_and_reported(cuts, build):
    sampler, total = build(cuts, skip_share=0.25), build(cuts).num_batches
    batches = ids(sampler)
    assert batches == ids(build(cuts, skip_share=0.25))
    assert abs(len(batches) - 0.75 * total) <= 1
    missed = 300 - len(flat(batches))
    assert f"skipped: {missed} cuts" in sampler.get_report()
    assert "at random" in sampler.get_report()
    assert sampler.diagnostics.discarded_cuts == missed
    assert sampler.diagnostics.discarded_batches == total - len(batches)
    sampler.set_epoch(1)
    assert set(flat(ids(sampler))) != set(flat(batches))


def test_filter_map_and_dataloading_info(cuts, make):
    sampler = make(cuts).filter(lambda cut: cut.duration > 5).map(lambda b: b.perturb_volume(2))
    seen = [cut for batch in sampler for cut in batch]
    assert sorted(cut.id for cut in seen) == [f"{c.id}_vp2" for c in cuts if c.duration > 5]
    assert seen[0].dataloading_info == {"rank": 0, "world_size": 1, "worker_id": None}
    assert f"skipped: {300 - len(seen)} cuts" in sampler.get_report()
    assert sampler.diagnostics.kept_cuts == len(seen)


def test_counts_follow_the_iteration(cuts, build):
    sampler = build(cuts)
    total, seconds = sampler.num_batches, sum(cut.duration for cut in cuts)
    assert (sampler.num_cuts, sampler.remaining_cuts, sampler.consumed_batches) == (300, 300, 0)
    first = next(iter(sampler))
    assert (sampler.remaining_cuts, sampler.consumed_batches) == (300 - len(first), 1)
    assert sampler.remaining_duration == pytest.approx(seconds - sum(c.duration for c in first))
    assert len(list(sampler)) == total == sampler.consumed_batches


def test_a_stream_has_no_counts(cuts, build):
    sampler = build(cuts.repeat())
    assert sampler.num_batches is sampler.num_cuts is sampler.remaining_duration is None
    assert ZipSampler(sampler, build(cuts)).remaining_cuts is None


@pytest.mark.parametrize(
    ("cap", "warning"), [(200, "kept from the shorter"), (100, "over the cap")]
)
def test_a_very_long_cut_goes_alone_with_a_warning(cap, warning, caplog):
    batches = ids(StableBucketingSampler(make_cuts([160] + [5] * 99), max_duration=cap))
    assert ["cut-00000"] in batches
    assert warning in caplog.text and "'cut-00000', at 160.0 s" in caplog.text


def test_a_small_corpus_is_not_dropped(caplog):
    cuts = make_cuts(speech(20))
    assert len(flat(ids(StableBucketingSampler(cuts, max_duration=1000, drop_last=True)))) == 20
    assert not caplog.text


def test_pairs_stay_paired(cuts):
    louder = cuts.perturb_volume(2, affix_id=False)
    batches = list(StableBucketingSampler(cuts, louder, max_duration=100))
    assert sum(len(one) for one, _ in batches) == 300
    assert all(list(one.ids) == list(two.ids) for one, two in batches)
    assert all(cut.recording.transforms for _, two in batches for cut in two)
    with pytest.raises(ValueError, match="consistent_ids=False"):
        StableBucketingSampler(cuts, cuts.perturb_volume(2), max_duration=100)
    with pytest.raises(ValueError, match="differ in length"):
        StableBucketingSampler(cuts, cuts.subset(first=5), max_duration=100)


def test_a_time_constraint_means_the_same_as_its_numbers(cuts):
    limits = {"max_duration": 100, "max_cuts": 6, "quadratic_duration": 15}
    assert ids(StableBucketingSampler(cuts, constraint=TimeConstraint(**limits))) == ids(
        StableBucketingSampler(cuts, **limits)
    )


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(("context", "workers"), [("fork", 2), ("spawn", 1)])
def test_inside_the_workers_of_an_iterable_dataset(cuts, context, workers):
    sampler = StableBucketingSampler(cuts, max_duration=100, shuffle=True)
    dataset = IterableDatasetWrapper(Ids(), sampler)
    dataset.set_epoch(3)
    expected = ids(sampler)
    loader = DataLoader(
        dataset, batch_size=None, num_workers=workers, multiprocessing_context=context
    )
    assert list(loader)[::workers] == expected


def test_the_global_generators_are_left_alone(cuts, make):
    def draw(cut):
        return random.random() + np.random.random() + torch.rand(1).item() > 0.5

    def states():
        numpy = np.random.get_state()
        return random.getstate(), numpy[1].tolist(), numpy[2], torch.get_rng_state().tolist()

    before = states()
    sampler = make(cuts.shuffle().filter(draw)).filter(draw)
    assert 250 < len(flat(ids(sampler))) < 300
    assert states() == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_duration": None}, "Pass max_duration"),
        ({"max_duration": 0}, "max_duration must be"),
        ({"max_duration": float("nan")}, "max_duration must be"),
        ({"max_duration": "100"}, "max_duration must be"),
        ({"max_cuts": 2.5}, "whole number"),
        ({"skip_share": 1}, "skip_share"),
        ({"world_size": 2, "rank": 2}, "rank must be"),
        ({"seed": "x"}, "seed must be"),
        ({"seed": "trng", "world_size": 2, "rank": 0}, "overlap"),
        ({"constraint": TimeConstraint(max_cuts=3)}, "in place"),
    ],
)
def test_bad_settings_are_named(cuts, settings, message):
    with pytest.raises(ValueError, match=message):
        StableBucketingSampler(cuts, **{"max_duration": 100, **settings})
