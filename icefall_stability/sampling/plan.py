"""An epoch's plan, and the arithmetic that both planners share. Pure numpy."""

from __future__ import annotations

import hashlib
import heapq
from dataclasses import dataclass, field, replace

import numpy as np

ORDINARY_SECONDS = 15.0  # up to here an utterance is not long, whatever the corpus

TAIL = "could not fill a batch or a step (drop_last)"
CLIPPED = "left over at the ends of the sorted order, or after the last whole step (clipped)"
AT_RANDOM = "skipped at random (skip_share)"


@dataclass(frozen=True)
class Plan:
    """Which cuts each rank gets at each step. A batch is a span of ``order``."""

    order: np.ndarray
    """Cut numbers."""
    spans: np.ndarray
    """Start and end of each batch; shape (steps, world size, 2)."""
    skipped: dict[str, np.ndarray] = field(default_factory=dict)
    """The spans that nobody gets, by reason; shape (batches, 2)."""

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def sizes(self) -> np.ndarray:
        """Cuts in each batch; shape (steps, world size)."""
        return self.spans[..., 1] - self.spans[..., 0]

    def batch(self, step: int, rank: int) -> np.ndarray:
        start, end = self.spans[step, rank]
        return self.order[start:end]

    def cuts_in(self, spans: np.ndarray) -> np.ndarray:
        """The cuts that any of ``spans`` covers, once each."""
        starts, ends = spans.reshape(-1, 2).T
        edges = np.zeros(len(self.order) + 1, np.int8)
        edges[starts] = 1
        edges[ends] -= 1
        return self.order[edges.cumsum(dtype=np.int8)[:-1] > 0]

    def copies(self) -> dict[tuple[int, int], int]:
        """The (step, rank) of each batch that repeats an earlier one, with a serial number."""
        starts = self.spans[..., 0].ravel()
        again = np.ones(len(starts), bool)
        again[np.unique(starts, return_index=True)[1]] = False
        ranks = self.spans.shape[1]
        return {divmod(at, ranks): n for n, at in enumerate(np.flatnonzero(again).tolist())}

    def digest(self) -> str:
        return digest(self.order, self.spans, np.array(self.spans.shape))

    def thinned(self, share: float, rng: np.random.Generator) -> Plan:
        """Without a random ``share`` of the steps. One always stays."""
        count = min(int(share * len(self) + rng.random()), len(self) - 1)
        if count <= 0:
            return self
        gone = rng.permutation(len(self)) < count
        kept, dropped = self.spans[~gone], np.unique(self.spans[gone].reshape(-1, 2), axis=0)
        dropped = dropped[~np.isin(dropped[:, 0], kept[..., 0])]  # its copy may have stayed
        return replace(self, spans=kept, skipped={**self.skipped, AT_RANDOM: dropped})


def digest(*arrays: np.ndarray) -> str:
    summary = hashlib.sha256()
    for array in arrays:
        summary.update(np.ascontiguousarray(array).ravel().data)
    return summary.hexdigest()[:16]


def audio_quantiles(ascending: np.ndarray, *shares: float) -> list[float]:
    """The durations under which these shares of the audio lie.

    >>> audio_quantiles(np.array([1.0, 1.0, 1.0, 7.0]), 0.2, 0.5)
    [1.0, 7.0]
    """
    total = ascending.cumsum()
    return ascending[np.searchsorted(total, np.array(shares) * total[-1])].tolist()


def typical_duration(ascending: np.ndarray) -> float:
    """The audio-weighted median, unless a few very long cuts hold half of the audio.

    >>> typical_duration(np.array([5.0] * 20 + [160.0]))
    5.0
    """
    ninth_decile = float(ascending[(len(ascending) - 1) * 9 // 10])
    return min(*audio_quantiles(ascending, 0.5), ninth_decile, ORDINARY_SECONDS)


@dataclass(frozen=True)
class Limits:
    """What one batch may hold."""

    max_duration: float | None = None
    """Cap on count x longest, in seconds."""
    max_cuts: int | None = None
    quadratic_duration: float | None = None
    """The duration, in seconds, at which a cut counts double."""

    def room(self, longest: np.ndarray) -> np.ndarray:
        """How many cuts of each duration fit, as a fraction; at least one.

        >>> Limits(max_duration=30, max_cuts=8).room(np.array([2.0, 12.0, 45.0])).tolist()
        [8.0, 2.5, 1.0]
        """
        room = np.full(len(longest), float(self.max_cuts or np.inf))
        if self.max_duration is not None:
            cost = np.maximum(longest, 1e-6)
            if self.quadratic_duration is not None:
                cost += cost**2 / self.quadratic_duration
            np.minimum(room, self.max_duration / cost, out=room)
            cost *= np.floor(room)
            room[cost > self.max_duration] -= 1e-6  # the division rounded up to a whole number
        return np.maximum(room, 1.0, out=room)


class Packer:
    """Divides cuts, given from about the longest to about the shortest, into batches.

    Args:
      durations: In packing order.
      typical: See :func:`typical_duration`.
      floor: Shorter cuts take as much room as one of this duration.
    """

    def __init__(
        self, durations: np.ndarray, limits: Limits, typical: float, floor: float = 0.0
    ) -> None:
        self.size = len(durations)
        # A bound on the longest cut of a batch that starts here. With it a batch's size is one
        # look-up, which makes packing cheap enough to search over.
        longest = np.maximum.accumulate(durations[::-1])[::-1]
        self.room = limits.room(np.maximum(longest, floor))

        # Where a batch that starts at a long cut must end, before the much shorter ones.
        long = longest[: np.count_nonzero(longest > min(2 * typical, ORDINARY_SECONDS))]
        shortest_mate = long / np.where(long > 2 * typical, 2, 10)
        self.stop = np.full(self.size, self.size)
        self.stop[: len(long)] = np.maximum(
            np.searchsorted(-np.minimum.accumulate(durations), -shortest_mate, side="right"),
            np.arange(1, len(long) + 1),
        )

    def edges(self, fill: float = 1.0, start: int = 0) -> list[int]:
        """The boundaries of batches that each take ``fill`` of their room."""
        room, stop, edges = self.room.item, self.stop.item, [start]
        while start < self.size:
            start = min(start + (int(fill * room(start)) or 1), stop(start))
            edges.append(start)
        return edges


def as_spans(edges: list[int]) -> np.ndarray:
    return np.array([edges[:-1], edges[1:]], dtype=np.int64).T


def whole_steps(batches: int, world_size: int) -> int:
    """The next number of batches that divides by the world size."""
    return -(-batches // world_size) * world_size


def split_to(spans: np.ndarray, count: int) -> np.ndarray:
    """Split the largest batches until there are ``count``; repeat cuts if there are too few.

    >>> split_to(as_spans([0, 6, 8]), 4).tolist()
    [[0, 2], [2, 4], [4, 6], [6, 8]]
    >>> split_to(as_spans([0, 2]), 3).tolist()
    [[0, 1], [1, 2], [0, 1]]
    """
    sizes = spans[:, 1] - spans[:, 0]
    missing = min(count, int(sizes.sum())) - len(spans)
    parts = np.ones(len(spans), np.int64)
    largest = sorted((-float(sizes[i]), i) for i in np.argsort(-sizes, kind="stable")[:missing])
    for _ in range(missing):
        at = largest[0][1]
        parts[at] += 1
        heapq.heapreplace(largest, (-sizes[at] / parts[at], at))
    part = np.arange(parts.sum()) - np.repeat(parts.cumsum() - parts, parts)
    start, size, of = (np.repeat(column, parts) for column in (spans[:, 0], sizes, parts))
    split = np.stack([start + size * part // of, start + size * (part + 1) // of], axis=1)
    return np.resize(split, (count, 2))


def deal(spans: np.ndarray, world_size: int, rng: np.random.Generator) -> np.ndarray:
    """Make steps of neighbouring batches, so that no rank waits long; seat them at random."""
    steps = spans.reshape(-1, world_size, 2)
    seats = rng.random(steps.shape[:2]).argsort(axis=1)
    return np.take_along_axis(steps, seats[..., None], axis=1)
