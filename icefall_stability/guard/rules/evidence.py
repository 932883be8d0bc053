"""What the rules are given, and what they conclude."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from ...events import Cause, CutFault, Event


class BadCut(NamedTuple):
    cut_id: str | None
    reason: CutFault
    seconds: float
    detail: str = ""


@dataclass
class RankReport:
    """What one rank found in its batch."""

    clean: int = 0
    """The number of cuts that are left."""
    bad_data: list[BadCut] = field(default_factory=list)
    """Cuts that are bad under any weights."""
    failing_cuts: list[BadCut] = field(default_factory=list)
    """Cuts on which the present weights fail."""
    harmful: list[BadCut] = field(default_factory=list)
    """The cuts of a batch that is like data which has done harm."""
    working: list[str] = field(default_factory=list)
    """Cuts and noises on probation that work again."""
    still_bad: int = 0
    """The number of cuts on probation that still fail."""
    load_errors: list[str] = field(default_factory=list)
    """Errors in loading for which no cut is to blame."""
    unsearched: int = 0
    """The number of cuts that were skipped because the search for bad ones ran out of budget."""
    passes: int = 0
    """The passes that this search took."""
    model_works_on_other_cuts: bool = False
    passes_with_smaller_weights: bool = False
    """A failing cut works once the weights are scaled down, so activations are exploding."""
    finite_in_fp32: bool = False
    """The pass failed only under autocast. If ``clean`` is not 0, the gradient is from fp32."""
    bf16_would_do: bool = False
    """In bf16 the pass has the gradient of fp32."""
    block: str | None = None
    """If bf16 does not help: the smallest block of the model that has to run in fp32."""
    bf16_error: float | None = None
    """The error of the gradient, if the run's choice of bf16 has been checked on this device."""
    bf16_checked_on: str = ""
    """The platform, if it has passed."""
    passing_fault: CutFault | None = None
    """A fault that was gone when the very same pass was tried again."""
    weights_non_finite: bool = False
    module: str | None = None
    """Where the first non-finite value appeared."""
    raised: int = 0
    """The number of cuts, if the loss raised an error on every one."""
    raised_on: Sequence[str] = ()
    """The IDs of those cuts."""
    error: str = ""
    out_of_memory: bool = False
    """That error was a failed allocation."""
    too_big: Sequence[tuple[int, int]] = ()
    """(cuts, longest cut) of each piece that did not fit in memory."""
    reduction: str | None = None
    """How the losses of the pieces were measured to add up."""
    events: list[Event] = field(default_factory=list)
    """Events of this rank alone, which rank 0 has to record."""
    shape: Mapping[str, int] = field(default_factory=dict)

    def has_news(self) -> bool:
        """Whether the other ranks must hear of it even if the pass was clean."""
        of_cuts = self.bad_data or self.harmful or self.working or self.still_bad
        of_device = self.too_big or self.bf16_error is not None
        return bool(of_cuts or of_device or self.load_errors or self.events)


class Gradient(NamedTuple):
    """A step's gradient over all ranks, each of which has a clean one or none."""

    cuts: int
    frames: float
    loss: float
    loss_per_frame: float
    norm: float
    """Unscaled. On several ranks it is the root mean square of their norms."""
    scale: float = 1.0
    scale_after_overflow: float = 1.0
    reports: Sequence[RankReport] = ()
    """One for each rank, or none after an uneventful pass."""
    shape: Mapping[str, int] = {}
    """That of rank 0's batch."""
    used: Sequence[bool] = ()
    """On several ranks: which parameters have a gradient on any of them."""
    buffers: float = 0.0
    """The norm of the running statistics."""
    snapshot_gone: bool = False
    """Rank 0 misses the newest snapshot."""
    dev_rose: bool = False
    """Rank 0's validation loss has risen."""

    @property
    def module(self) -> str | None:
        """Where the first non-finite value appeared."""
        return next((report.module for report in self.reports if report.module), None)


class Rejection(str, Enum):
    """Why a batch did not count."""

    OVERFLOW = "overflow"
    SPIKE = "spike"
    NON_FINITE = "non_finite"
    PRECISION = "precision"
    ERROR = "error"
    EMPTY = "empty"
    DEVICE = "device"
    DIVERGENCE = "divergence"
    AUDIT = "audit"


class Obstacle(Enum):
    """Why a failure is not rolled back."""

    NO_EARLIER_WEIGHTS = 1
    BUDGET_SPENT = 2
    AT_FLOOR = 3
    NO_SNAPSHOT = 4
    TOO_FAR = 5
    NO_DATA_LEFT = 6
    CANNOT_WRITE = 7
    CANNOT_READ = 8
    TOO_MUCH_DATA = 9


class Failure(NamedTuple):
    """Why the run cannot go on as it is."""

    cause: Cause
    where: str | None = None
    """The first module that is not finite, the ranks whose devices fail, or the script's words."""
    ratio: float = math.inf
    """The loss on the reference divided by the best snapshot's, if an audit has found it."""
    from_the_start: bool = False
    """The run has never learnt anything, so no later snapshot is better than its first."""
    ruins_pretrained: bool = False
    """The run began from a trained model, and no update has improved on that."""
    stops: bool = False
    """Going back would not help, so the run stops as it is."""
    obstacle: Obstacle | None = None
    """Why the run cannot go on after going back, if that is known already."""

    @property
    def shows_rate(self) -> bool:
        """Whether it is evidence against the rate by itself."""
        return self.cause is Cause.GROWTH or self.from_the_start
