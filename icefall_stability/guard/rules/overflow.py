"""A healthy model that outgrows fp16 gets more range, and keeps its rate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from .evidence import RankReport

OVERFLOWS_THAT_RECUR = 3
"""So many batches that need fp32 within the window change the precision."""
OVERFLOW_WINDOW = 100
"""Steps. A rarer batch is cheaper to redo in fp32."""


@dataclass(frozen=True)
class Precision:
    """How the guard has changed the precision of the forward pass."""

    bf16: bool = False
    fp32_blocks: tuple[str, ...] = ()
    """Modules by name. The empty name is the whole model."""


@dataclass
class Overflows:
    """The latest batches that were redone in fp32, and what would have spared that."""

    steps: tuple[int, ...] = ()
    bf16_would_do: bool = False
    blocks: tuple[str, ...] = ()

    def add(self, step: int, reports: Sequence[RankReport]) -> None:
        reports = [report for report in reports if report.finite_in_fp32]
        recent = [n for n in self.steps if 0 <= step - n < OVERFLOW_WINDOW]
        self.steps = (*recent, step)[-OVERFLOWS_THAT_RECUR:]
        self.bf16_would_do = all(report.finite_in_bf16 for report in reports)
        self.blocks = tuple(sorted({r.block for r in reports if r.block is not None}))

    def recur(self) -> bool:
        return len(self.steps) >= OVERFLOWS_THAT_RECUR

    def remedy(self, present: Precision) -> Precision | None:
        """The precision in which these batches are finite, if one is known."""
        if self.bf16_would_do:
            return Precision(bf16=True, fp32_blocks=present.fp32_blocks)
        if self.blocks:
            blocks = tuple(sorted({*present.fp32_blocks, *self.blocks}))
            return Precision(bf16=present.bf16, fp32_blocks=blocks)
        return None
