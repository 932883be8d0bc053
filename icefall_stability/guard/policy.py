"""The decision: a pure function of numbers that every rank holds."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

from ..grad_scale import COLLAPSED_BELOW
from .config import GuardConfig

FEW_CUTS = 3
_PROVEN_AFTER = 10  # clean steps, after which the data as a whole is known to be fine
_WINDOW = 20  # steps over which scattered failures are counted
_IDLE_STEPS = 50
_FADE = 0.99  # a step: the share of bad cuts is that of the last hundred steps or so


class Action(Enum):
    ACCEPT = auto()
    OVERFLOW = auto()
    SKIP = auto()
    DIVERGED = auto()
    STOP = auto()
    RAISE = auto()


class Evidence(NamedTuple):
    """One step, summed over ranks. The counts are of cuts."""

    clean: int = 0
    certain: int = 0
    """Unreadable, or with non-finite input."""
    suspects: int = 0
    witnessed: bool = True
    """On each rank with suspects, the model works on some other cut."""
    ranks_fine: bool = False
    """At least half of the ranks have clean cuts and no suspects."""
    raised: int = 0
    """On ranks where the loss raised on every cut."""
    unstable: bool = False
    """A suspect is fine under smaller weights."""
    imprecise: bool = False
    dead: bool = False
    overflow: bool = False
    next_scale: float = 1.0
    """The scale, after this step's overflow if there is one."""
    spike: bool = False
    wild: bool = False
    """The loss of the clean cuts is far too high."""


class Verdict(NamedTuple):
    action: Action
    reason: str | None = None
    blame: bool = False
    """Quarantine the suspects."""


@dataclass(frozen=True)
class Tally:
    """Counts of recent trouble."""

    clean_steps: int = 0
    failures: tuple[bool, ...] = ()
    spikes_in_a_row: int = 0
    errors_in_a_row: int = 0
    idle_in_a_row: int = 0
    bad_cuts: float = 0.0
    seen_cuts: float = 0.0
    bad_steps: float = 0.0


def decide(
    e: Evidence, tally: Tally, config: GuardConfig, *, started: bool, moved: bool
) -> tuple[Verdict, Tally]:
    """What to do with a step.

    Args:
      started: The run has had a good step, so an error is not simply a bug.
      moved: The weights were updated since the start or the last rollback.

    >>> def verdict(**e):
    ...     return decide(Evidence(**e), Tally(), GuardConfig(), started=True, moved=True)[0]
    >>> verdict(clean=15, suspects=1).blame, verdict(suspects=16).blame
    (True, False)
    """
    if e.dead:
        return Verdict(Action.DIVERGED, "weights"), tally

    total = e.clean + e.suspects + e.raised
    minority = 2 * e.suspects <= total or e.ranks_fine
    rest_is_sane = not (e.spike or e.wild or e.unstable)
    blame = e.witnessed and rest_is_sane and (minority or e.suspects <= FEW_CUTS)
    failed = e.imprecise or (e.suspects > 0 and not blame and not (minority and rest_is_sane))
    # Many bad cuts beside sane ones are bad data, unless the batches have been clean so far:
    # then the model gets one rollback, after which this count starts again.
    unproven = tally.clean_steps < _PROVEN_AFTER
    model_failed = failed and not (unproven and e.clean > 0 and rest_is_sane and not e.imprecise)

    bad = e.certain + (0 if model_failed else e.suspects)
    failures = tally.failures
    if model_failed or (e.clean and not e.overflow):
        failures = (*failures[1 - _WINDOW :], model_failed)
    tally = Tally(
        clean_steps=tally.clean_steps + (e.clean > 0 and total == e.clean and not bad),
        failures=failures,
        spikes_in_a_row=tally.spikes_in_a_row + 1 if e.spike else 0,
        errors_in_a_row=tally.errors_in_a_row + 1 if e.raised else 0,
        idle_in_a_row=0 if e.clean else tally.idle_in_a_row + 1,
        bad_cuts=tally.bad_cuts * _FADE + bad,
        seen_cuts=tally.seen_cuts * _FADE + total + e.certain,
        bad_steps=tally.bad_steps * _FADE + (bad > 0),
    )

    if e.raised and (not started or tally.errors_in_a_row >= config.patience):
        return Verdict(Action.RAISE, "error"), tally
    if bad and _too_many(tally, config.max_bad_share):
        return Verdict(Action.STOP, "cuts", e.witnessed and rest_is_sane), tally
    if e.next_scale < COLLAPSED_BELOW:
        return Verdict(Action.DIVERGED, "scale"), tally
    if failed:
        reason = "precision" if e.imprecise else "non_finite"
        diverged = model_failed and _keeps_failing(failures, config.patience, moved)
        return Verdict(Action.DIVERGED if diverged else Action.SKIP, reason), tally
    if not e.clean:
        if tally.idle_in_a_row >= _IDLE_STEPS:
            return Verdict(Action.STOP, "idle", blame), tally
        return Verdict(Action.SKIP, "error" if e.raised else "empty", blame), tally
    if e.overflow:
        return Verdict(Action.OVERFLOW, "overflow", blame), tally
    if e.spike and tally.spikes_in_a_row <= config.patience:
        return Verdict(Action.SKIP, "spike"), tally
    return Verdict(Action.ACCEPT, None, blame), replace(tally, spikes_in_a_row=0)


def _too_many(tally: Tally, share: float) -> bool:
    """Over the share by more than chance, in more than a couple of batches."""
    allowed = share * tally.seen_cuts + 2 * math.sqrt(tally.seen_cuts)
    return tally.bad_steps > 2.5 and tally.bad_cuts > allowed


def _keeps_failing(failures: tuple[bool, ...], patience: int, moved: bool) -> bool:
    if not moved:  # a rollback would return to these very weights: see if it passes
        return sum(failures) >= _WINDOW
    in_a_row = len(failures) >= patience and all(failures[-patience:])
    return in_a_row or sum(failures) >= min(2 * patience, _WINDOW)
