import numpy as np
import pytest

from icefall_stability import BatchShuffleSampler

from .corpus import flat, make_cuts

DURATIONS = np.linspace(6, 14, 203).round(2).tolist()
CUTS = make_cuts(DURATIONS)


def epoch(number, cuts=CUTS, **settings):
    """The batches as sorted places in the duration order, and the sampler."""
    sampler = BatchShuffleSampler(cuts, 10, **settings)
    sampler.set_epoch(number)
    return [sorted(int(cut.id[-5:]) for cut in batch) for batch in sampler], sampler


def neighbours(batch):
    return batch == list(range(batch[0], batch[-1] + 1))


@pytest.mark.parametrize("method", ["batch_shuffle", "batch_shuffle_clipped", "instance_shuffle"])
def test_sortagrad_ascends_through_all_cuts_in_the_first_epoch_only(method):
    batches, _ = epoch(0, method=method)
    assert flat(batches) == list(range(203))
    assert [len(batch) for batch in batches] == [10] * 20 + [3]
    for later, _ in (epoch(1, method=method), epoch(0, method=method, sortagrad=False)):
        assert flat(later) != sorted(flat(later))


@pytest.mark.parametrize("number", range(1, 9))
def test_batch_shuffle_ends_with_the_leftovers_and_keeps_them_apart(number):
    batches, _ = epoch(number, method="batch_shuffle")
    assert sorted(flat(batches)) == list(range(203))
    assert all(map(neighbours, batches))
    leftovers = [batch for batch in batches if len(batch) < 10]
    assert batches[-len(leftovers) :] == leftovers
    assert all(0 in batch or 202 in batch for batch in leftovers)


def test_clipping_skips_other_ends_in_each_epoch_and_says_so():
    shortest = set()
    for number in range(1, 9):
        batches, sampler = epoch(number)
        kept = sorted(flat(batches))
        assert {len(batch) for batch in batches} == {10}
        assert neighbours(kept) and kept[0] < 10 and kept[-1] > 192
        assert f"skipped: {203 - len(kept)} cuts" in sampler.get_report()
        shortest.add(kept[0])
    assert len(shortest) > 2


def test_instance_shuffle_ignores_duration():
    batches, _ = epoch(1, method="instance_shuffle")
    assert sorted(flat(batches)) == list(range(203))
    assert [len(batch) for batch in batches] == [10] * 20 + [3]
    assert not any(map(neighbours, batches))
    assert len(epoch(1, method="instance_shuffle", drop_last=True)[0]) == 20


def test_only_batches_of_long_cuts_shrink():
    batches, _ = epoch(1, max_duration=100)
    assert all(len(batch) == min(10, 100 // DURATIONS[batch[-1]]) for batch in batches)
    assert {len(batch) for batch in batches} == {7, 8, 9, 10}


@pytest.mark.parametrize("count", [1, 9, 10, 11])
def test_clipping_never_empties_a_small_corpus(count):
    for number in range(1, 6):
        batches, _ = epoch(number, CUTS.subset(first=count))
        assert len(flat(batches)) == min(count, 10)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="batch_shuffle_clipped, instance_shuffle; got 'sorted'"):
        BatchShuffleSampler(CUTS, 4, method="sorted")
    with pytest.raises(ValueError, match="batch_size must be"):
        BatchShuffleSampler(CUTS, 0)
