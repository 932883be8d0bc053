"""One iteration over an epoch: what was handed out, what was consumed, what was skipped."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

import numpy as np
from lhotse.utils import fastcopy

from .delivery import Deliveries
from .index import Index, Row
from .segment import EpochSegment
from .state import SamplerState

_DEEPEST_PREFETCH = 10_000  # batches


class Iteration:
    """Hands out one rank's batches. Reads nothing until the first is asked for."""

    def __init__(
        self, start: SamplerState, segments: Iterator[tuple[Index, EpochSegment]], rank: int
    ) -> None:
        self.start = start
        self.deliveries = Deliveries()
        self.is_begun = self.exhausted = False
        self.planned = np.zeros(4)
        """Cuts, seconds, padded seconds and batches of all ranks, in the segments so far."""
        self.skipped: dict[str, np.ndarray] = {}
        self.handed_cuts = self.repeated = self.done_before = 0
        self._source, self._rank = segments, rank
        self._segments: deque[tuple[int, EpochSegment]] = deque()
        self._index: Index | None = None
        self._planned_batches = 0
        self._copies: dict[tuple[int, int], int] = {}
        self._error: BaseException | None = None

    def next_rows(self) -> list[Row]:
        self.is_begun = True
        while self.deliveries.handed == self._planned_batches:
            if not self.open_segment():
                self.exhausted = True
                raise StopIteration
        began, segment = self._segments[-1]
        step = segment.first_step + self.deliveries.handed - began
        assert self._index is not None
        rows = self._index.rows(segment.plan.batch(step, self._rank))
        copy = self._copies.get((step, self._rank))
        if copy is not None:
            rows = [tuple(fastcopy(c, id=f"{c.id}_dup{copy}") for c in row) for row in rows]
        self.deliveries.note_handed()
        self.handed_cuts += len(rows)
        return rows

    def open_segment(self) -> bool:
        if self._error is not None:
            raise self._error  # a generator that has raised would look like the epoch's end
        self._index = None  # frees a window before the next is read
        try:
            self._index, segment = next(self._source)
        except StopIteration:
            return False
        except Exception as error:
            self._error = error
            raise
        began = self._planned_batches
        self._planned_batches += len(segment)
        self._segments.append((began, segment))
        while len(self._segments) > 1 and self._segments[1][0] < began - _DEEPEST_PREFETCH:
            self._segments.popleft()
        self._copies = segment.plan.copies()
        self._count(segment)
        return True

    def place(self) -> tuple[EpochSegment, int] | None:
        """The segment of the last consumed batch, and how many of its batches are consumed."""
        consumed = self.deliveries.consumed
        for began, segment in self._segments:
            if consumed <= began + len(segment):
                return segment, max(0, consumed - began)
        return None

    def _count(self, segment: EpochSegment) -> None:
        plan = segment.plan
        self.repeated += len(self._copies)
        self.done_before += int(segment.before.sum())
        for reason, amounts in segment.skipped().items():
            self.skipped[reason] = self.skipped.get(reason, 0) + amounts
        if len(plan):
            spans = plan.spans.reshape(-1, 2)
            spans = spans[np.unique(spans[:, 0], return_index=True)[1]]
            durations, edges = np.append(segment.durations[plan.order], 0.0), spans.ravel()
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
            f"  consumed: {self.start.batches + self.deliveries.consumed:,} batches a rank"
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
