"""Set aside broken input before the loss sees it.

On a NaN, k2 can abort the process. A huge value is finite, yet it freezes Adam or spoils BatchNorm.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence

import numpy as np
import torch

from ...events import CutFault
from ..rules.evidence import BadCut
from .batch import CutBatch
from .sources import Source

EXTREME_INPUT = 1000.0
"""Input this many times the usual size (or 1, if that is smaller) is broken. At 60 dB it is beyond
any two real recordings, and under the 32,768 of samples that were not scaled."""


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
            usual = statistics.median_low(finite) if len(finite) > 1 else EXTREME_INPUT
        limit = EXTREME_INPUT * max(usual, 1.0)
        fine = {row: size for row, size in sizes.items() if size <= limit}
        if fine:
            self._usual = max(self._usual or 0.0, statistics.median_low(fine.values()))
        bad: list[BadCut] = []
        for row in (row for row in rows if row not in fine):
            whole = batch.blame(row, CutFault.NON_FINITE_INPUT)
            if flat[row].isfinite().all():
                detail = f"its values are about {sizes[row]:.2g}"
                whole = batch.blame(row, CutFault.EXTREME_INPUT, detail)
            bad += _bad_sources(batch.sources(row), whole, limit) or [whole]
        return list(fine), bad


def _bad_sources(sources: Sequence[Source], whole: BadCut, limit: float) -> list[BadCut]:
    """Those of a mix or a concatenation that are broken when they are read alone."""
    return [
        BadCut(source.name, CutFault.BAD_NOISE, 0.0, whole.reason.value)
        if source.is_noise
        else whole._replace(cut_id=source.name, seconds=source.data.duration)
        for source in sources
        if len(sources) > 1 and _is_broken(source, limit)
    ]


def _is_broken(source: Source, limit: float) -> bool:
    try:
        values = source.read()
    except Exception:  # the dataset has read something else, so this shows nothing
        return False
    return not np.sqrt(np.square(values, dtype=float).mean()) <= limit
