"""The first half of a step: each rank gets a clean gradient or none, and all learn the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .culprits import Findings, Inquiry, screen
from .history import Norm
from .passes import LossFn, Pass
from .quarantine import Blame
from .rows import Rows
from .run import Run

_RETRY_WHOLE_AFTER = 2000  # steps: memory may have been short for a passing reason
_TOO_BIG_KEPT = 64


@dataclass
class Agreed:
    """The same on every rank, but for ``own``."""

    own: Pass
    findings: list[Findings]
    """One a rank; none after an uneventful pass."""
    used: list[bool] | None
    cuts: int
    frames: float
    loss: float
    level: float
    """The loss a frame."""
    norm: float
    """Of the unscaled gradient; on several ranks, the root mean square of theirs."""
    scale: float

    def sample(self) -> Norm:
        return Norm(self.norm, self.frames, self.frames / self.cuts)


def agree(
    run: Run,
    batch: Rows,
    loss_fn: LossFn,
    control: Rows | None,
    unreadable: Sequence[Blame],
    dev_incidents: Sequence[dict[str, Any]],
) -> Agreed:
    """Leave this rank's gradient in ``.grad``. All ranks must call.

    Args:
      control: An earlier batch on which the model worked.
      unreadable: Cuts that this rank's loader has lost since the last step.
      dev_incidents: What this rank's validation has to tell rank 0.
    """
    passes, state = run.passes, run.state
    step = state.progress.step
    state.too_big = tuple(t for t in state.too_big if abs(step - t[2]) < _RETRY_WHOLE_AFTER)
    passes.too_big = [(count, longest) for count, longest, _ in state.too_big]

    def exchange(result: Pass, news: bool) -> tuple[list[list[float]], list[bool] | None]:
        frames = sum(batch.lengths[row] for row in result.rows)
        known = (result.error is not None, news, len(result.rows), frames)
        used = lambda: [p.grad is not None for p in run.updater.parameters]  # noqa: E731
        return run.ranks.exchange(passes.measure(result), known, used)

    passes.rewind.mark()
    rows, bad_input = screen(batch, batch.without(run.quarantine.ids))
    own = passes.run(batch, rows, loss_fn, backward=True)
    split = len(passes.too_big) > len(state.too_big)
    table, used = exchange(own, bool(split or unreadable or bad_input or dev_incidents))
    flaws = [passes.flaw(bool(raised), *numbers) for *numbers, _, raised, _, _, _ in table]

    findings: list[Findings] = []
    if any(flaws) or any(row[5] for row in table):
        mine = Findings(certain=[*unreadable, *bad_input], shape=batch.shape())
        if flaw := flaws[run.ranks.rank]:
            own = Inquiry(passes, batch, loss_fn, control, training=True).conduct(own, flaw, mine)
        too_big = passes.too_big[len(state.too_big) :]
        for rank, news in enumerate(run.ranks.gather((mine, too_big, dev_incidents))):
            findings.append(news[0])
            _take_in(run, rank, news[0], news[1], news[2])
        if any(flaws):
            table, used = exchange(own, False)

    scale = table[0][3]
    cuts, frames = sum(row[6] for row in table), max(sum(row[7] for row in table), 1)
    loss = sum(row[0] for row in table)
    summed = sum(row[0] * row[6] for row in table) if passes.mean else loss
    squares = [row[1] ** 2 for row in table if row[6]]
    norm = math.sqrt(sum(squares) / max(len(squares), 1)) / scale
    return Agreed(own, findings, used, int(cuts), frames, loss, summed / frames, norm, scale)


def _take_in(
    run: Run,
    rank: int,
    findings: Findings,
    too_big: Sequence[tuple[int, int]],
    dev_incidents: Sequence[dict[str, Any]],
) -> None:
    state = run.state
    if too_big:
        rows, longest = too_big[-1]
        run.record(
            "out_of_memory",
            f"{rows} cuts of up to {longest} frames did not fit on rank {rank}. The batch was "
            "split, and so will like ones be; a lower max_duration avoids it.",
            rank=rank,
            batch=findings.shape,
        )
        # If even single cuts did not fit, the batch's size was not the trouble.
        if not findings.raised:
            new = tuple((rows, longest, state.progress.step) for rows, longest in too_big)
            state.too_big = (state.too_big + new)[-_TOO_BIG_KEPT:]
    if run.ranks.rank == 0:
        for incident in dev_incidents:
            run.record("bad_validation_cut", **incident)
