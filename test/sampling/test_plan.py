"""The planners, as functions of numbers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from icefall_stability.sampling.plan import Limits
from icefall_stability.sampling.plan_batch_shuffle import METHODS, plan_batch_shuffle
from icefall_stability.sampling.plan_buckets import plan_buckets

from .corpus import speech

SHAPES = {
    "speech": lambda rng, n: speech(n, rng.integers(100)),
    "equal": lambda rng, n: np.full(n, rng.choice([0.0, 0.1, 7.0, 10.0])),
    "heavy tail": lambda rng, n: rng.lognormal(1.5, 1.2, n),
    "gaps": lambda rng, n: rng.choice([0.0, 0.3, 5.0, 160.0], n, p=[0.01, 0.3, 0.68, 0.01]),
}


@st.composite
def corpora(draw):
    count = draw(st.one_of(st.integers(1, 30), st.integers(1, 3000)))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    return SHAPES[draw(st.sampled_from(list(SHAPES)))](rng, count)


def batches_of(plan):
    ranks = range(plan.spans.shape[1])
    return [plan.batch(step, rank) for step in range(len(plan)) for rank in ranks]


def planned(durations, cap, seed=0, **options):
    plan = plan_buckets(durations, Limits(cap), np.random.default_rng(seed), **options)
    return [durations[batch] for batch in batches_of(plan)]


@settings(max_examples=400)
@given(
    durations=corpora(),
    method=st.sampled_from([None, None, None, *METHODS]),
    limits=st.builds(
        Limits,
        st.floats(0.5, 2000),
        st.none() | st.integers(1, 70),
        st.none() | st.just(20.0),
    ),
    world_size=st.integers(1, 9),
    drop_last=st.booleans(),
    ascending=st.booleans(),
    share=st.sampled_from([0.0, 0.0, 0.3]),
)
def test_every_cut_is_used_once_or_reported_and_the_caps_hold(
    durations, method, limits, world_size, drop_last, ascending, share
):
    rng = np.random.default_rng(0)
    options = {"world_size": world_size, "drop_last": drop_last, "ascending": ascending}
    if method:
        plan = plan_batch_shuffle(durations, limits, rng, method, **options)
    else:
        plan = plan_buckets(durations, limits, rng, **options)
    plan = plan.thinned(share, rng)

    copies = {step * world_size + rank for step, rank in plan.copies()}
    batches = batches_of(plan)
    used = [batch for at, batch in enumerate(batches) if at not in copies]
    skipped = [plan.cuts_in(spans) for spans in plan.skipped.values()]
    assert sorted(np.concatenate(used + skipped)) == list(range(len(durations)))
    assert len(plan) or len(durations) < world_size
    assert not copies or (not drop_last and all(len(batch) == 1 for batch in batches))
    if not (drop_last or share or method == "batch_shuffle_clipped"):
        assert not skipped
    for batch in batches:
        assert 1 <= len(batch) <= (limits.max_cuts or np.inf)
        longest = durations[batch].max()
        cost = longest + longest**2 / (limits.quadratic_duration or np.inf)
        assert len(batch) == 1 or len(batch) * cost <= limits.max_duration


@settings(max_examples=60)
@given(count=st.integers(700, 6000), world_size=st.integers(1, 8), seed=st.integers(0, 99))
def test_with_a_step_of_data_nothing_is_lost_and_no_batch_is_half_empty(count, world_size, seed):
    batches = planned(speech(count, seed), 1000, seed, world_size=world_size, drop_last=True)
    assert sum(map(len, batches)) == count
    assert min(len(batch) * batch.max() for batch in batches) >= 500


@pytest.mark.parametrize("count", [101, 9901, 10_000])
def test_equal_durations_leave_no_small_last_batch(count):
    sizes = [len(batch) for batch in planned(np.full(count, 10.0), 1000)]
    assert len(sizes) == -(-count // 100)
    assert max(sizes) - min(sizes) <= 1


@pytest.mark.parametrize("others", [speech(7000), np.linspace(8, 15, 7000)])
@pytest.mark.parametrize("cap", [100, 1000])
def test_a_corpus_with_many_tiny_cuts_has_no_batch_of_only_those(others, cap):
    batches = planned(np.concatenate([np.linspace(0.2, 0.99, 3000), others]), cap)
    assert min(batch.max() for batch in batches) > 1
    assert max(map(len, batches)) <= cap / 4
    mostly_tiny = np.array([np.median(batch) < 1 for batch in batches])
    assert not (mostly_tiny[1:] & mostly_tiny[:-1]).any()


@pytest.mark.parametrize("method", [None, "batch_shuffle"])
@pytest.mark.parametrize(
    "durations",
    [[160] + [5] * 500, [160] + [5] * 20, [30, 1, 1], [160] * 30 + [5] * 70, [25] * 9 + [1] * 9],
)
def test_a_very_long_cut_never_meets_much_shorter_ones(durations, method):
    durations = np.array(durations, float)
    for seed in range(5):
        rng = np.random.default_rng(seed)
        if method:
            plan = plan_batch_shuffle(durations, Limits(max_cuts=16), rng, method)
        else:
            plan = plan_buckets(durations, Limits(1000), rng)
        assert all(np.ptp(durations[batch]) == 0 for batch in batches_of(plan))


def test_a_lone_long_cut_is_a_tail_only_where_it_cannot_half_fill_a_batch():
    durations = np.append(np.full(2000, 5.0), 160)

    def longest(cap, drop_last):
        return max(batch.max() for batch in planned(durations, cap, drop_last=drop_last))

    assert (longest(1000, True), longest(1000, False), longest(300, True)) == (5, 160, 160)


def test_ranks_get_like_work_at_each_step_and_over_the_epoch():
    batches = planned(speech(20_000), 200, world_size=4)
    longest = np.array([batch.max() for batch in batches]).reshape(-1, 4)
    assert np.median(longest.max(axis=1) / longest.min(axis=1)) < 1.02
    longer, shorter = (longest[:, 0] > longest[:, 3]).sum(), (longest[:, 0] < longest[:, 3]).sum()
    assert 0.7 < longer / shorter < 1.4


def test_order_and_mates_change_and_the_epoch_does_not_drift():
    durations = speech(20_000)
    first, second = (
        batches_of(plan_buckets(durations, Limits(300), np.random.default_rng(s))) for s in (0, 1)
    )
    assert not set(map(frozenset, first)) & set(map(frozenset, second))
    one, two = ([durations[batch].mean() for batch in epoch[:700]] for epoch in (first, second))
    assert abs(np.corrcoef(one, two)[0, 1]) < 0.12
    assert abs(np.corrcoef(one, range(700))[0, 1]) < 0.12
