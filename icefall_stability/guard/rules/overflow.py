"""A healthy model that outgrows fp16 gets more range, and keeps its rate."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    checked_on: tuple[str, ...] = ()
    """The platforms on which bf16 has given the gradient of fp32 since it was chosen."""
    bf16_failed: bool = False
    """It has been chosen and given up, and is not tried again."""

    def after_check(self, report: RankReport) -> Precision:
        """Once a rank has tried the choice of bf16 on its own device."""
        if report.bf16_checked_on:
            platforms = {*self.checked_on, report.bf16_checked_on}
            return replace(self, checked_on=tuple(sorted(platforms)))
        return replace(self, bf16=False, bf16_failed=True)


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
        if not recent:
            self.bf16_would_do, self.blocks = True, ()
        self.bf16_would_do &= all(report.bf16_would_do for report in reports)
        blocks = {report.block for report in reports if report.block is not None}
        self.blocks = tuple(sorted(blocks.union(self.blocks)))

    def recur(self) -> bool:
        return len(self.steps) >= OVERFLOWS_THAT_RECUR

    def remedy(self, present: Precision) -> Precision | None:
        """The precision in which these batches have the right gradient, if one is known."""
        if self.bf16_would_do:
            return replace(present, bf16=True)
        if self.blocks:
            blocks = tuple(sorted({*present.fp32_blocks, *self.blocks}))
            return replace(present, fp32_blocks=blocks)
        return None
