import copy
import functools
import json
import multiprocessing
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from lhotse.dataset import DynamicBucketingSampler, RoundRobinSampler, ZipSampler
from lhotse.dataset.sampling.utils import find_pessimistic_batches
from torch.utils.data import DataLoader

from icefall_stability import BatchShuffleSampler, StableBucketingSampler
from icefall_stability.sampling.spool import Spool

from .corpus import Ids, flat, ids, make_cuts, speech

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")

POOL = list(make_cuts(speech(150)))


def saved(sampler):
    return json.loads(json.dumps(sampler.state_dict()))


def resumed(sampler, state):
    sampler.load_state_dict(state)
    return sampler


def loader(sampler):
    return DataLoader(Ids(), sampler=sampler, batch_size=None, num_workers=2)


@settings(max_examples=60)
@given(
    count=st.integers(4, 150),
    size=st.integers(1, 12),
    method=st.sampled_from([None, None, "batch_shuffle_clipped", "instance_shuffle"]),
    stops=st.lists(st.integers(0, 15), min_size=1, max_size=3),
    options=st.fixed_dictionaries(
        {
            "world_size": st.integers(1, 4),
            "drop_last": st.booleans(),
            "sortagrad": st.booleans(),
            "streaming": st.booleans(),
            "skip_share": st.sampled_from([0, 0.2]),
        }
    ),
)
def test_resume_equals_no_interruption(count, size, method, stops, options):
    def make(rank):
        common = {**options, "rank": rank, "buffer_size": 30}
        if method:
            return BatchShuffleSampler(POOL[:count], size, method, **common)
        return StableBucketingSampler(POOL[:count], max_duration=15 * size, shuffle=True, **common)

    last = options["world_size"] - 1
    sampler, consumed = make(0), 0
    for stop in stops:
        consumed += len(list(islice(sampler, stop)))
        sampler = resumed(make(0), saved(sampler))
        assert sampler.consumed_batches == consumed
    assert ids(resumed(make(last), saved(sampler))) == ids(make(last))[consumed:]


@pytest.mark.parametrize("stop", [1, 17, -2])
def test_workers_and_the_start_up_scan_lose_nothing(cuts, make, stop):
    sampler = make(cuts)
    sampler.set_epoch(2)
    whole = ids(sampler)
    seen = list(islice(loader(sampler), stop % len(whole)))
    state = saved(sampler)

    sampler = resumed(make(cuts), state)
    find_pessimistic_batches(sampler)
    sampler.set_epoch(2)
    assert saved(sampler) == state
    assert seen + ids(sampler) == whole
    sampler.set_epoch(3)
    assert len(flat(ids(sampler))) == 300


def test_a_loader_counts_each_batch_as_it_delivers_it(cuts, build):
    sampler = build(cuts)
    whole = ids(sampler)
    list(islice(sampler, 5))
    sampler = resumed(build(cuts), saved(sampler))
    train = DataLoader(
        Ids(), sampler=sampler, batch_size=None, num_workers=2, persistent_workers=True
    )
    assert [(sampler.consumed_batches, b) for b in train] == list(enumerate(whole, start=1))[5:]
    sampler.set_epoch(1)
    assert [sampler.consumed_batches for _ in train] == list(range(1, sampler.num_batches + 1))


def test_track_counts_through_any_read_ahead(cuts, make):
    sampler = make(cuts)
    whole = ids(sampler)
    for number, _ in enumerate(sampler.track(list(sampler)), start=1):
        if number in (1, 12, len(whole)):
            assert ids(resumed(make(cuts), saved(sampler))) == whole[number:]
    for _ in sampler.track(loader(sampler)):
        break
    assert sampler.consumed_batches == 1


def passing_through(method):
    return functools.wraps(method)(lambda self: method(self))


class Decorated(StableBucketingSampler):
    @passing_through
    @passing_through
    def __next__(self):
        return super().__next__()


class Generating(StableBucketingSampler):
    def __iter__(self):
        super().__iter__()
        while batch := next(self, None):
            yield batch


class Dropping(StableBucketingSampler):
    def __next__(self):
        batch = super().__next__()
        return batch if len(batch) % 2 else next(self)


class Merging(StableBucketingSampler):
    def __next__(self):
        return super().__next__() + super().__next__()


class Wrapper:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        yield from self.sampler


def assert_resumes_after_each_batch(make, sampler, delivered):
    whole, states = ids(make()), [saved(sampler) for _ in delivered]
    assert len(states) == len(whole) > 5
    for number, state in enumerate(states, start=1):
        assert ids(resumed(make(), state)) == whole[number:]


@pytest.mark.parametrize("kind", [Decorated, Generating, Dropping, Merging])
@pytest.mark.parametrize("workers, tracked", [(2, False), (2, True), (0, True)])
def test_a_subclass_resumes_at_the_right_batch(kind, workers, tracked):
    make = functools.partial(kind, POOL, max_duration=100, shuffle=True)
    sampler = make()
    train = DataLoader(Ids(), sampler=sampler, batch_size=None, num_workers=workers)
    assert_resumes_after_each_batch(make, sampler, sampler.track(train) if tracked else train)


def test_a_wrapped_sampler_resumes_at_the_right_batch(build):
    sampler = build(POOL)
    assert_resumes_after_each_batch(lambda: build(POOL), sampler, loader(Wrapper(Wrapper(sampler))))


def test_track_counts_through_a_wrapper_that_reads_ahead(build):
    class Eager(Wrapper):
        def __iter__(self):
            yield from list(self.sampler)

    sampler = build(POOL)
    delivered = sampler.track(loader(Eager(sampler)))
    assert_resumes_after_each_batch(lambda: build(POOL), sampler, delivered)


@pytest.mark.parametrize("wrapper", [ZipSampler, RoundRobinSampler])
def test_lhotses_wrappers_lose_no_prefetched_batch(cuts, build, wrapper):
    def make():
        return wrapper(build(cuts), build(make_cuts(speech(200), "other")))

    sampler, others = make(), set(multiprocessing.active_children())
    seen = flat(islice(loader(sampler), 5))
    assert set(multiprocessing.active_children()) <= others, "the sampler keeps the workers alive"
    rest = flat(ids(resumed(make(), sampler.state_dict())))
    assert sorted(seen + rest) == sorted(flat(ids(make())))


def test_a_state_from_the_end_of_an_epoch(cuts, make, caplog):
    sampler = make(cuts)
    list(sampler)
    state = saved(sampler)
    for other in (make(cuts), make(cuts, world_size=3, rank=1), make(cuts, streaming=False)):
        assert ids(resumed(other, state)) == []
    assert "set_epoch(1) starts the next" in caplog.text
    again = resumed(make(cuts), state)
    for each in (sampler, again):
        each.set_epoch(1)
    assert ids(again) == ids(sampler)


def test_new_settings_win_and_every_cut_still_comes_once(cuts, make):
    seen, state = [], saved(make(cuts))
    for world_size, cap, seed, steps in [
        (2, 100, 0, 3),
        (3, 60, 0, 4),
        (3, 60, 0, 1),
        (1, 80, 5, 99),
    ]:
        for rank in range(world_size):
            sampler = make(cuts, world_size=world_size, rank=rank, max_duration=cap, seed=seed)
            for batch in islice(resumed(sampler, state), steps):
                assert len(batch) * max(cut.duration for cut in batch) <= cap
                seen += batch.ids
        state = saved(sampler)
    assert sorted(seen) == list(cuts.ids)


def test_a_filter_may_change_across_a_resume(cuts, build):
    sampler = build(cuts)
    seen = flat(ids(islice(sampler, 10)))
    rest = flat(ids(resumed(build(cuts), saved(sampler)).filter(lambda cut: cut.duration > 5)))
    assert sorted(rest) == [cut.id for cut in cuts if cut.duration > 5 and cut.id not in seen]


def test_resume_builds_no_batch_from_before_it(cuts, build, monkeypatch):
    sampler = build(cuts)
    seen = flat(ids(islice(sampler, sampler.num_batches * 9 // 10)))
    reads, read = [], Spool.read
    monkeypatch.setattr(Spool, "read", lambda spool, rows: reads.extend(rows) or read(spool, rows))
    rest = flat(ids(resumed(build(cuts), saved(sampler))))
    assert len(reads) == len(rest) == 300 - len(seen)


def test_the_position_can_be_given_up(cuts, make):
    sampler = make(cuts)
    whole = ids(sampler)
    list(islice(sampler, 9))
    sampler = resumed(make(cuts), saved(sampler))
    assert ids(sampler) == ids(sampler) == whole[9:]
    sampler.allow_iter_to_reset_state()
    assert ids(sampler) == whole


@pytest.mark.parametrize("wrapper", [ZipSampler, RoundRobinSampler])
def test_inside_lhotses_wrappers(cuts, build, wrapper):
    def make():
        sampler = wrapper(build(cuts), build(make_cuts(speech(200), "other")))
        sampler.set_epoch(1)
        return sampler

    sampler = make()
    whole = ids(sampler)
    list(islice(sampler, 6))
    sampler = resumed(make(), sampler.state_dict())
    find_pessimistic_batches(sampler)
    sampler.set_epoch(1)
    assert ids(sampler) == whole[6:]
    assert sampler.diagnostics.kept_batches >= len(whole)


def test_lhotses_state_loads_approximately(cuts, make, caplog):
    theirs = DynamicBucketingSampler(cuts, max_duration=100, num_buckets=3, shuffle=True)
    theirs.set_epoch(4)
    seen = len(flat(ids(islice(theirs, 20))))
    state = theirs.state_dict()
    untouched = copy.deepcopy(state)
    sampler = resumed(make(cuts), state)
    assert state == untouched and sampler.epoch == 4
    assert 0 <= len(flat(ids(sampler))) - (300 - seen) < 20
    assert "approximate" in caplog.text


@pytest.mark.parametrize("steps", [0, 5, 999])
def test_lhotses_sampler_loads_our_state_and_starts_that_epoch(cuts, steps):
    settings = {"max_duration": 100, "num_buckets": 3, "shuffle": True, "drop_last": True}
    settings.update(seed=4, world_size=2, buffer_size=500, quadratic_duration=30)
    ours = StableBucketingSampler(cuts, rank=0, **settings)
    ours.set_epoch(4)
    list(islice(ours, steps))
    theirs, fresh = (DynamicBucketingSampler(cuts, rank=1, **settings) for _ in range(2))
    theirs.load_state_dict(ours.state_dict())
    fresh.set_epoch(4)
    assert ids(theirs) == ids(fresh) != []


@pytest.mark.parametrize("streaming", [False, True])
def test_switching_streaming_resumes_approximately(cuts, build, streaming, caplog):
    sampler = build(cuts, streaming=streaming, buffer_size=120)
    seen = len(flat(ids(islice(sampler, 20))))
    rest = ids(resumed(build(cuts, streaming=not streaming), saved(sampler)))
    assert 0 <= len(flat(rest)) - (300 - seen) < 20
    assert "another setting of streaming" in caplog.text


def test_an_epoch_begun_in_windows_ends_in_them_though_the_spool_now_fits(cuts, build):
    sampler = build(cuts, spool_bytes=1000, buffer_size=120)
    whole = ids(sampler)
    list(islice(sampler, 20))
    sampler = resumed(build(cuts, buffer_size=120), saved(sampler))
    assert ids(sampler) == whole[20:]
    sampler.set_epoch(1)
    assert sampler.num_cuts == 300


@pytest.mark.parametrize(
    "change",
    [
        lambda cuts: cuts.subset(first=40),
        lambda cuts: cuts.to_eager().modify_ids(lambda name: name + "x"),
        lambda cuts: make_cuts(speech(300, seed=1)),
    ],
)
def test_a_state_from_another_corpus_is_refused(cuts, make, change):
    sampler = make(cuts)
    list(islice(sampler, 15))
    with pytest.raises(ValueError, match="from another corpus"):
        list(resumed(make(change(cuts)), saved(sampler)))


def test_unusable_states_are_explained(cuts, build):
    sampler = build(cuts)
    with pytest.raises(ValueError, match="version 2.*Upgrade"):
        sampler.load_state_dict({**saved(sampler), "version": 2})
    with pytest.raises(ValueError, match=r"checkpoint\['sampler'\]"):
        sampler.load_state_dict({"model": {}, "sampler": saved(sampler)})
    with pytest.raises(ValueError, match="got NoneType"):
        sampler.load_state_dict(None)
