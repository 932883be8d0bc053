"""One iteration over an epoch: what was handed out, what was consumed, what was skipped."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Iterator

import numpy as np
from lhotse.utils import fastcopy

from .index import Index, Row
from .leg import Leg
from .position import Position

_DEEPEST_PREFETCH = 10_000  # batches


class Iteration:
    """Hands out one rank's batches. Reads nothing until the first is asked for."""

    def __init__(self, start: Position, legs: Iterator[tuple[Index, Leg]], rank: int) -> None:
        self.start = start
        self.handed = self.handed_cuts = 0
        self.tracked: int | None = None
        """Batches that ``track`` has yielded."""
        self.exhausted = False
        self.planned = np.zeros(4)
        """Cuts, seconds, padded seconds and batches of all ranks, in the legs so far."""
        self.skipped: dict[str, np.ndarray] = {}
        self.repeated = 0
        self.done_before = 0
        self._source, self._rank = legs, rank
        self._legs: deque[tuple[int, Leg]] = deque()
        self._index: Index | None = None
        self._copies: dict[tuple[int, int], int] = {}
        self._requests = self._prefetched = 0
        self._error: BaseException | None = None

    @property
    def is_begun(self) -> bool:
        return self._requests > 0

    @property
    def consumed(self) -> int:
        if self.tracked is not None:
            return min(self.tracked, self.handed)
        return min(self._requests - self._prefetched, self.handed)

    def next_rows(self) -> list[Row]:
        if self._requests == self._prefetched and _loader_is_filling_its_queue():
            self._prefetched += 1
        self._requests += 1
        while not self._legs or self.handed == self._legs[-1][0] + len(self._legs[-1][1]):
            if not self.open_leg():
                self.exhausted = True
                raise StopIteration
        began, leg = self._legs[-1]
        step = leg.first_step + self.handed - began
        assert self._index is not None
        rows = self._index.rows(leg.plan.batch(step, self._rank))
        copy = self._copies.get((step, self._rank))
        if copy is not None:
            rows = [tuple(fastcopy(c, id=f"{c.id}_dup{copy}") for c in row) for row in rows]
        self.handed += 1
        self.handed_cuts += len(rows)
        return rows

    def open_leg(self) -> bool:
        if self._error is not None:
            raise self._error  # a generator that has raised would look like the epoch's end
        self._index = None  # frees a window before the next is read
        try:
            self._index, leg = next(self._source)
        except StopIteration:
            return False
        except Exception as error:
            self._error = error
            raise
        self._legs.append((self.handed, leg))
        while len(self._legs) > 1 and self._legs[1][0] < self.handed - _DEEPEST_PREFETCH:
            self._legs.popleft()
        self._copies = leg.plan.copies()
        self._count(leg)
        return True

    def place(self) -> tuple[Leg, int] | None:
        """The leg of the last consumed batch, and how many of its batches are consumed."""
        consumed = self.consumed
        for began, leg in self._legs:
            if consumed <= began + len(leg):
                return leg, max(0, consumed - began)
        return None

    def _count(self, leg: Leg) -> None:
        plan = leg.plan
        self.repeated += len(self._copies)
        self.done_before += int(leg.before.sum())
        for reason, amounts in leg.skipped().items():
            self.skipped[reason] = self.skipped.get(reason, 0) + amounts
        if len(plan):
            spans = plan.spans.reshape(-1, 2)
            spans = spans[np.unique(spans[:, 0], return_index=True)[1]]
            durations, edges = np.append(leg.durations[plan.order], 0.0), spans.ravel()
            sizes = spans[:, 1] - spans[:, 0]
            seconds = np.add.reduceat(durations, edges)[::2].sum()
            padded = (np.maximum.reduceat(durations, edges)[::2] * sizes).sum()
            self.planned += (sizes.sum(), seconds, padded, plan.sizes.size)

    def report(self, world_size: int, streaming: bool) -> str:
        cuts, seconds, padded, batches = self.planned
        scope = f"on {world_size} ranks" if world_size > 1 else "on 1 rank"
        lines = [
            f"Epoch {self.start.epoch}{', windows read so far' if streaming else ''}:"
            f" {cuts:,.0f} cuts ({seconds / 3600:.2f} h) in {batches:,.0f} batches {scope},"
            f" {max(0.0, 1 - seconds / padded) if padded else 0:.1%} padding",
            f"  consumed: {self.start.batches + self.consumed:,} batches a rank"
            + (f", {self.start.batches:,} of them before the resume" if self.start.batches else ""),
        ]
        if self.done_before:
            lines.append(f"  consumed or skipped under earlier settings: {self.done_before:,} cuts")
        for reason, (cuts, seconds, _) in self.skipped.items():
            lines.append(f"  skipped: {cuts:,.0f} cuts ({seconds / 3600:.2f} h) {reason}")
        if not self.skipped:
            lines.append("  skipped: 0 cuts")
        if self.repeated:
            lines.append(f"  repeated: {self.repeated:,} cuts, to give every rank a last batch")
        return "\n".join(lines)


def _loader_is_filling_its_queue() -> bool:
    """Whether a DataLoader with workers asks for this batch ahead of its first.

    After that it asks for exactly one with each batch that it delivers, so these requests are its
    lead over the training loop. If torch renames the methods, prefetched batches count as
    consumed, as they do in lhotse.
    """
    frame = inspect.currentframe()
    callers: list[str] = []
    while frame is not None and len(callers) < 6:
        callers.append(frame.f_code.co_name)
        frame = frame.f_back
    return callers[3:] == ["_next_index", "_try_put_index", "_reset"]
