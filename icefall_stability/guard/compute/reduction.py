"""How the losses of a batch's parts add up to the batch's: as a sum, or as a mean."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Callable

from ..data.batch import CutBatch

REDUCTIONS = ("sum", "mean", "mean over frames")


def share(reduction: str, batch: CutBatch, part: Sequence[int], whole: Sequence[int]) -> float:
    """The weight of a part's loss in that of the whole."""
    if reduction == "mean over frames":
        return batch.frames(part) / max(batch.frames(whole), 1)
    return len(part) / len(whole) if reduction == "mean" else 1.0


def measure_reduction(
    batch: CutBatch, rows: Sequence[int], loss_of: Callable[[Sequence[int]], float]
) -> str | None:
    """The reduction that best predicts the loss of some rows from the losses of their halves.

    Args:
      loss_of: NaN for rows that fail or do not fit. Fewer are then tried, down to two.
    """
    while len(rows) > 1 and not math.isfinite(whole := loss_of(rows)):
        rows = rows[::2]
    if len(rows) < 2 or not whole:
        return None
    halves = [(half, loss_of(half)) for half in (rows[: len(rows) // 2], rows[len(rows) // 2 :])]
    errors = {
        name: abs(whole - sum(share(name, batch, half, rows) * loss for half, loss in halves))
        for name in REDUCTIONS
    }
    return min(errors, key=errors.__getitem__) if math.isfinite(errors["sum"]) else None
