"""The plan of :class:`StableBucketingSampler`: batches of like duration, with no tails."""

from __future__ import annotations

import numpy as np

from .plan import (
    ORDINARY_SECONDS,
    TAIL,
    Limits,
    Packer,
    Plan,
    as_spans,
    audio_quantiles,
    deal,
    split_to,
    typical_duration,
    whole_steps,
)

_JITTER = 0.01  # of the typical duration: 0.14 s on LibriSpeech
_TINY_MEAN = 1.5  # seconds
_MOST_DROPPED = 0.001  # of the cuts; lone long cuts beyond that are data, not a tail


def plan_buckets(
    durations: np.ndarray,
    limits: Limits,
    rng: np.random.Generator,
    world_size: int = 1,
    drop_last: bool = False,
    ascending: bool = False,
) -> Plan:
    """Plan the fewest batches that divide by the world size, and make them equally full.

    >>> plan = plan_buckets(np.full(21, 10.0), Limits(100), np.random.default_rng(0))
    >>> plan.sizes.ravel().tolist()
    [7, 7, 7]
    """
    order = np.argsort(durations, kind="stable")
    typical = typical_duration(durations[order])
    floor = _short_cut_floor(durations[order], typical)
    pooled = 0
    if not ascending:
        order, pooled = _mixed_order(durations, order, limits, typical, floor, rng)
    order = order[::-1]
    packer = Packer(durations[order], limits, typical, floor if ascending else 0.0)
    edges = packer.edges()

    skipped = {}
    lone = _lone_batches(packer, edges) if drop_last else as_spans([0])
    if len(lone):
        gone = Plan(np.arange(len(order)), lone).cuts_in(lone)
        kept = np.delete(order, gone)
        skipped[TAIL] = as_spans([0, *np.diff(lone).cumsum()]) + len(kept)
        order = np.concatenate([kept, order[gone]])
        packer = Packer(durations[kept], limits, typical, floor if ascending else 0.0)
        edges = packer.edges()

    count = whole_steps(len(edges) - 1, world_size)
    if drop_last and count > packer.size:  # too few cuts to give each rank one in the last step
        spans = as_spans(edges)
        smallest = np.lexsort((rng.random(len(spans)), np.diff(edges)))[: len(spans) % world_size]
        skipped[TAIL] = np.concatenate([skipped.get(TAIL, spans[:0]), spans[smallest]])
        spans = np.delete(spans, smallest, axis=0)
    else:
        spans = split_to(as_spans(_evened(packer, _loosened(packer, edges, count))), count)

    if ascending:
        return Plan(order, deal(spans[np.argsort(-spans[:, 0])], world_size, rng), skipped)
    steps = deal(spans, world_size, rng)
    short = steps[..., 1].max(axis=1) > packer.size - pooled
    return Plan(order, steps[_spread(short, rng)], skipped)


def _short_cut_floor(ascending: np.ndarray, typical: float) -> float:
    """The duration under which cuts are mixed freely instead of sorted.

    Sorting them too would make batches of very many tiny cuts, which users tie to collapse and to
    running out of memory. The floor keeps the largest count near that of 30 lhotse buckets, and
    rises further, to a third of the typical duration, while the cuts under it are mostly tiny.
    """
    sixtieth, thirtieth = audio_quantiles(ascending, 1 / 60, 1 / 30)
    short = ascending[: np.searchsorted(ascending, typical / 3)]
    mostly_tiny = np.count_nonzero(short.cumsum() < _TINY_MEAN * np.arange(1, len(short) + 1))
    diluted = short[mostly_tiny] if mostly_tiny < len(short) else typical / 3
    return min(max(sixtieth, thirtieth / 1.35, float(diluted)), typical)


def _mixed_order(
    durations: np.ndarray,
    order: np.ndarray,
    limits: Limits,
    typical: float,
    floor: float,
    rng: np.random.Generator,
) -> tuple[np.ndarray, int]:
    """The pool of short cuts in random order, then the others roughly sorted; the pool's size."""
    keys = durations[order]
    pooled = int(np.searchsorted(keys, floor))
    batches = float((1 / limits.room(keys)).sum())

    # Every batch of the pool gets some of its longest cuts. Where those are tiny too, the corpus
    # has a gap, and the pool borrows from above it.
    anchors = 0
    if pooled:
        reach = min(2 * typical, ORDINARY_SECONDS)
        above = keys[pooled : pooled + 1].clip(max=reach)
        anchors = min(pooled, int(2 * pooled / limits.room(above)[0]) + 1)
        if keys[pooled - anchors] < floor / 2:
            pooled = min(pooled + anchors, int(np.searchsorted(keys, reach, side="right")))

    # In a small corpus a batch spans a wide range, so its members need more jitter to change.
    width = np.maximum(_JITTER * typical, keys * min(0.1, 1 / batches))
    keys += width * rng.random(len(keys))
    for first, count in ((0, pooled - anchors), (pooled - anchors, anchors)):
        keys[first : first + count] = -1 - (rng.permutation(count) + 0.5) / max(count, 1)
    return order[np.argsort(keys)], pooled


def _lone_batches(packer: Packer, edges: list[int]) -> np.ndarray:
    """Batches of long cuts that are under half full for want of mates, if they are few."""
    spans = as_spans(_evened(packer, edges))
    starts, ends = spans.T
    lone = (ends == packer.stop[starts]) & (ends < packer.size)
    lone &= 2 * (ends - starts) < packer.room[starts]
    return spans[lone][(ends - starts)[lone].cumsum() <= _MOST_DROPPED * packer.size]


def _loosened(packer: Packer, edges: list[int], count: int) -> list[int]:
    """The packing with the lowest cap that needs no more than ``count`` batches."""
    low, high, resolution = 0.0, 1.0, 0.25 / min(packer.room.max(), 1e6)
    while high - low > resolution:
        middle = (low + high) / 2
        trial = packer.edges(middle)
        if len(trial) - 1 <= count:
            high, edges = middle, trial
        else:
            low = middle

    # Sizes are whole numbers, so the last batch can still be nearly empty. It fills up as more
    # of the first batches take the next lower cap.
    lower = packer.edges(low) if low else edges
    fits, too_many = 0, min(len(lower), count + 1)
    while too_many - fits > 1:
        first = (fits + too_many) // 2
        trial = lower[:first] + packer.edges(high, start=lower[first])
        if len(trial) - 1 <= count:
            fits, edges = first, trial
        else:
            too_many = first
    return edges


def _evened(packer: Packer, edges: list[int]) -> list[int]:
    """Let a small batch at the end of a group of like cuts share with the one before it."""
    sizes, edges = np.diff(edges), list(edges)
    for at in (np.flatnonzero(sizes[1:] < 0.8 * sizes[:-1]) + 1).tolist():
        if packer.stop[edges[at - 1]] >= edges[at + 1]:
            edges[at] = min(edges[at], (edges[at - 1] + edges[at + 1] + 1) // 2)
    return edges


def _spread(short: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random order of the steps in which the ``short`` ones do not follow each other."""
    count = int(short.sum())
    gaps = len(short) - count + 1
    place = np.empty(len(short))
    place[~short] = rng.permutation(gaps - 1) + 0.9
    place[short] = np.resize(rng.permutation(gaps), count) + rng.random(count) / 2
    return np.argsort(place)
