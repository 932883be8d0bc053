"""Correct the timeline's steps by the checkpoints, which know theirs exactly.

A log counts batches within the epoch, and does not say where between two lines an epoch ended.
So an estimate goes wrong only where the batch numbers start again, and is corrected there.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from itertools import accumulate

from .timeline import Timeline, checkpoint_step, file_name


def correct_steps(timeline: Timeline, stored: Mapping[str, int]) -> None:
    """``stored`` holds each checkpoint's ``batch_idx_train``, by file name."""
    if not timeline.points:
        return
    # After a rollback, the checkpoints' count is behind the number of batches seen.
    until = min((rollback.step for rollback in timeline.of_kind("rollback")), default=math.inf)
    exact = {
        index: step
        for index, save in enumerate(timeline.saves)
        if (step := checkpoint_step(save.value) or stored.get(file_name(save.value)))
        and save.step <= until
    }
    timeline.counts_all_steps = bool(exact or timeline.opens_the_run or timeline.origin.first_step)
    corrections = _corrections(timeline, [(timeline.saves[i].step, exact[i]) for i in exact])
    places, offsets = list(corrections), [0.0, *accumulate(corrections.values())]
    for items in timeline.lists():
        steps = (item.step + round(offsets[bisect_right(places, item.step)]) for item in items)
        items[:] = [item._replace(step=step) for item, step in zip(items, accumulate(steps, max))]
    last = timeline.points[-1].step
    for index, step in exact.items():
        if timeline.saves[index].step > last and step > last:
            timeline.saves[index] = timeline.saves[index]._replace(step=step)


def _corrections(timeline: Timeline, saves: list[tuple[int, int]]) -> dict[int, float]:
    """How many steps to add from each step on, given the saves' estimated and exact steps."""
    points = timeline.points
    steps = [point.step for point in points] + [points[-1].step + timeline.last_trained.interval]
    first_lines = {point.step for point in points if point.batch == 0}
    gaps = {  # the guessed distance to the line before, wherever the batch numbers start again
        b.step: b.step - a.step
        for a, b in zip(points, points[1:])
        if (b.epoch != a.epoch or b.batch <= a.batch) and b.step > a.step
    }
    joins = list(gaps)
    corrections: dict[int, float] = {}
    offset = used = 0
    for estimate, exact in saves:
        # A save lies anywhere between two lines, unless the next one is an epoch's first.
        after = min(bisect_left(steps, estimate), len(points))
        earliest = estimate if estimate in first_lines or not after else steps[after - 1] + 1
        error = exact - offset - min(max(exact - offset, earliest), steps[after])

        since = joins[used : bisect_right(joins, estimate)]
        guessed = sum(gaps[step] for step in since)
        if not corrections and not timeline.opens_the_run:
            corrections[0] = error  # the log begins in mid-run
        elif since and error > -guessed:
            corrections.update({step: error * gaps[step] / guessed for step in since})
        else:
            continue
        offset, used = offset + error, used + len(since)
    return corrections
