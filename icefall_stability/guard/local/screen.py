"""Set aside broken input before the loss sees it.

On a NaN, k2 can abort the process. A huge value is finite, yet it freezes Adam or spoils BatchNorm.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import torch

from ...events import CutFault
from ..policy.quarantine import BadCut
from ..policy.thresholds import LIMITS
from .batch import CutBatch


class Screen:
    """Judges each row's root mean square against the usual one."""

    def __init__(self) -> None:
        self._usual: float | None = None

    def __call__(self, batch: CutBatch, rows: Sequence[int]) -> tuple[list[int], list[BadCut]]:
        """The rows that are fine, and the cuts of the others. Input on a device costs a read."""
        inputs = batch.inputs
        if inputs is None or not (rows and inputs.numel() and inputs.is_floating_point()):
            return list(rows), []
        flat = inputs.detach().reshape(len(inputs), -1)
        norms = torch.linalg.vector_norm(flat.float(), dim=1).tolist()
        sizes = {row: norms[row] / math.sqrt(flat.shape[1]) for row in rows}
        finite = [size for size in sizes.values() if math.isfinite(size)]
        usual = self._usual
        if usual is None:  # a first row that is alone has only the known features to go by
            usual = statistics.median_low(finite) if len(finite) > 1 else LIMITS.extreme_input
        fine = {r: n for r, n in sizes.items() if n <= LIMITS.extreme_input * max(usual, 1.0)}
        if fine:
            self._usual = max(self._usual or 0.0, statistics.median_low(fine.values()))
        return list(fine), [
            batch.blame(row, CutFault.EXTREME_INPUT, f"its values are about {sizes[row]:.2g}")
            if flat[row].isfinite().all()
            else batch.blame(row, CutFault.NON_FINITE_INPUT)
            for row in rows
            if row not in fine
        ]
