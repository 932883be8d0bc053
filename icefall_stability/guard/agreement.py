"""The first half of a step: each rank gets a clean gradient or none, and all learn the same."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..err import StabilityError
from .culprits import Findings, Inquiry, screen
from .history import Norm
from .passes import LossFn, Pass
from .quarantine import TOO_LARGE, Blame
from .rows import Rows
from .run import Run

_RETRY_WHOLE_AFTER = 2000  # steps: memory may have been short for a passing reason
_TOO_BIG_KEPT = 64


class _Report(NamedTuple):
    """One rank's numbers. The first four are measured on the device."""

    loss: float
    norm: float
    buffers: float
    scale: float
    raised: float
    news: float
    ended: float
    cuts: float
    frames: float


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

    passes.rewind.mark()
    rows, bad_input = screen(batch, batch.without(run.quarantine.ids))
    own = passes.run(batch, rows, loss_fn, backward=True)
    gone = run.ranks.rank == 0 and run.snapshot_is_gone()
    split = len(passes.too_big) > len(state.too_big)
    news = bool(split or gone or unreadable or bad_input or dev_incidents)
    table, used = _exchange(run, own, batch, news=news)
    flaws = [passes.flaw(bool(r.raised), r.loss, r.norm, r.buffers) for r in table]

    findings: list[Findings] = []
    if any(flaws) or any(report.news for report in table):
        mine = Findings(certain=[*unreadable, *bad_input], snapshot_gone=gone, shape=batch.shape())
        if flaw := flaws[run.ranks.rank]:
            own = Inquiry(passes, batch, loss_fn, control, training=True).conduct(own, flaw, mine)
        mine.clean = len(own.rows)
        too_big = passes.too_big[len(state.too_big) :]
        for rank, told in enumerate(run.ranks.gather((mine, too_big, dev_incidents))):
            findings.append(told[0])
            _take_in(run, rank, *told)
        if any(flaws):
            table, used = _exchange(run, own, batch)

    scale = table[0].scale
    cuts, frames = sum(r.cuts for r in table), max(sum(r.frames for r in table), 1)
    loss = sum(r.loss for r in table)
    summed = sum(r.loss * r.cuts for r in table) if passes.mean else loss
    squares = [r.norm**2 for r in table if r.cuts]
    norm = math.sqrt(sum(squares) / max(len(squares), 1)) / (scale or 1.0)
    return Agreed(own, findings, used, int(cuts), frames, loss, summed / frames, norm, scale)


def agree_on_the_end(run: Run) -> None:
    """Meet the other ranks at an epoch's end, or at the step that they are still taking."""
    if run.ranks.world_size > 1:
        _exchange(run, Pass([]), Rows(None), ended=True)


def _exchange(
    run: Run, result: Pass, batch: Rows, *, news: bool = False, ended: bool = False
) -> tuple[list[_Report], list[bool] | None]:
    frames = sum(batch.lengths[row] for row in result.rows)
    rows, used = run.ranks.exchange(
        run.passes.measure(result),
        (result.error is not None, news, ended, len(result.rows), frames),
        lambda: [p.grad is not None for p in run.updater.parameters],
    )
    table = [_Report(*row) for row in rows]
    early = [rank for rank, report in enumerate(table) if report.ended]
    if 0 < len(early) < len(table):
        raise StabilityError(
            f"Rank(s) {early} ran out of batches while the others went on. Every rank needs the "
            "same number: use StableBucketingSampler, and call guard.step on every batch."
        )
    return table, used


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
        # If a cut did not fit even alone, the batch's size was not the trouble.
        if not (findings.raised or any(b.reason == TOO_LARGE for b in findings.suspects)):
            new = tuple((rows, longest, state.progress.step) for rows, longest in too_big)
            state.too_big = (state.too_big + new)[-_TOO_BIG_KEPT:]
    if run.ranks.rank == 0:
        for incident in dev_incidents:
            run.record("bad_validation_cut", **incident)
