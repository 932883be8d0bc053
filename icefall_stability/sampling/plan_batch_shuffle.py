"""The plans of :class:`BatchShuffleSampler`: DeepSpeech2's orders, with a fixed batch size."""

from __future__ import annotations

import numpy as np

from .plan import (
    CLIPPED,
    TAIL,
    Limits,
    Packer,
    Plan,
    as_spans,
    deal,
    split_to,
    typical_duration,
    whole_steps,
)

METHODS = ("batch_shuffle", "batch_shuffle_clipped", "instance_shuffle")


def plan_batch_shuffle(
    durations: np.ndarray,
    limits: Limits,
    rng: np.random.Generator,
    method: str,
    world_size: int = 1,
    drop_last: bool = False,
    ascending: bool = False,
) -> Plan:
    """Plan one epoch by ``method``, or by SortaGrad if ``ascending``.

    >>> durations, rng = np.arange(11.0, 21.0), np.random.default_rng(0)
    >>> plan = plan_batch_shuffle(durations, Limits(max_cuts=4), rng, METHODS[0], ascending=True)
    >>> [sorted(plan.batch(step, 0).tolist()) for step in range(len(plan))]
    [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    """
    order = rng.permutation(len(durations))
    by_duration = ascending or method != "instance_shuffle"
    clipped = method == "batch_shuffle_clipped" and not ascending
    if by_duration:
        order = order[np.argsort(-durations[order], kind="stable")]
        spans, whole = _sorted_batches(durations[order], limits, rng, world_size, ascending)
    else:
        spans, whole = _unsorted_batches(limits.room(durations[order]).astype(np.int64))

    skipped = {}
    # A corpus too small for one whole step keeps its leftovers: the epoch would be empty.
    if (clipped or drop_last) and whole.sum() >= world_size:
        whole[rng.permutation(np.flatnonzero(whole))[: whole.sum() % world_size]] = False
        skipped[CLIPPED if clipped else TAIL] = spans[~whole]
        spans, whole = spans[whole], whole[whole]
    elif (clipped or drop_last) and whole_steps(len(spans), world_size) > len(order):
        spare = len(spans) % world_size
        skipped[CLIPPED if clipped else TAIL] = spans[:spare]
        spans, whole = spans[spare:], whole[spare:]

    if not ascending:
        spans = np.concatenate([spans[whole], spans[~whole]])
    spans = split_to(spans, whole_steps(len(spans), world_size))
    if ascending:
        return Plan(order, deal(spans[np.argsort(-spans[:, 0])], world_size, rng), skipped)
    steps = deal(spans, world_size, rng)
    shuffled = max(0, len(steps) - whole_steps(int((~whole).sum()), world_size) // world_size)
    steps[:shuffled] = steps[rng.permutation(shuffled)]  # the leftovers stay last
    return Plan(order, steps, skipped)


def _sorted_batches(
    descending: np.ndarray,
    limits: Limits,
    rng: np.random.Generator,
    world_size: int,
    ascending: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Batches of neighbours, and which of them are whole.

    A few of the longest cuts are set aside first. Their random number moves every boundary,
    and decides how many of the shortest are left over at the other end.
    """
    packer = Packer(descending, limits, typical_duration(descending[::-1]))
    size = int(packer.room[0])
    if ascending:
        aside = packer.size % size if size == limits.max_cuts else 0
    else:
        aside = int(rng.integers(min(size, max(1, packer.size - size * world_size + 1))))
    head = [edge for edge in packer.edges() if edge < aside]
    spans = as_spans(head + packer.edges(start=aside))
    starts, ends = spans.T
    whole = ends - starts >= packer.room[starts].astype(np.int64)
    return spans, whole


def _unsorted_batches(room: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Batches in the given order, each as large as its longest cut allows."""
    edges, allowed = [0], len(room) + 1
    for at, fits in enumerate(room.tolist()):
        allowed = min(allowed, fits)
        if at - edges[-1] >= allowed:
            edges.append(at)
            allowed = fits
    whole = np.ones(len(edges), bool)
    whole[-1] = len(room) - edges[-1] >= allowed
    return as_spans([*edges, len(room)]), whole
