"""What changed across a restart, and how earlier starts ended."""

from __future__ import annotations

import math
from collections.abc import Iterator
from statistics import median

from ...err import rate_key
from ..terminal import count
from .crashes import crash_of
from .findings import FAILED, NOTE, WARNING, Finding
from .series import BatchLine
from .timeline import Resume, Timeline

_RATE_RISE, _RATE_FALL, _LOSS_RISE = 1.15, 0.6, 1.25


def find_at_restarts(timeline: Timeline) -> Iterator[Finding]:
    """The latest finding of each kind."""
    found = {}
    remedies = [incident.step for incident in timeline.of_kind("rollback", "rate_cut")]
    for resume in timeline.resumes:
        before = timeline.points[max(0, resume.first - 5) : resume.first]
        after = timeline.points[resume.first : resume.first + 3]
        if not any(before[0].step <= step <= after[-1].step for step in remedies):
            for finding in (_rate(resume, before, after[0]), _loss(before, after)):
                # A rate that the guard has backed off rightly wins over a higher flag.
                if finding and not (remedies and finding.kind == "rate_ignored_on_resume"):
                    found[finding.kind] = finding
    yield from found.values()

    crashes = [crash_of(launch) for launch in timeline.launches[:-1]]
    failures = [crash for crash in crashes if crash and crash.severity == FAILED]
    if failures:
        kinds = ", ".join(dict.fromkeys(crash.kind for crash in failures))
        message = f"{count(len(failures), 'earlier start')} failed ({kinds})."
        yield Finding("earlier_failure", NOTE, message, "", failures[-1].evidence)


def _rate(resume: Resume, before: list[BatchLine], first: BatchLine) -> Finding | None:
    last = before[-1]
    if not (last.lr and first.lr):
        return None
    key = rate_key(resume.params)
    asked = 1.0
    if key and key == rate_key(resume.params_before):
        asked = resume.params[key] / resume.params_before[key]
    change = first.lr / last.lr
    trend = last.lr / before[-2].lr if len(before) > 1 and before[-2].lr else 1.0  # the schedule's
    evidence = (last.line, first.line)
    if key and asked < 0.95 and change / max(trend, 1.0) > asked**0.25:
        message = (
            f"The restart asked for {key} {resume.params[key]:g}, down from"
            f" {resume.params_before[key]:g}, but the rate stayed at {first.lr:.3g}:"
            " the scheduler restored the old one from the checkpoint."
        )
        advice = "After loading, set scheduler.base_lrs to the new rate, or use the guard."
        return Finding("rate_ignored_on_resume", WARNING, message, advice, evidence)
    rose = change > _RATE_RISE * max(1.0, trend) ** 2
    fell = change < _RATE_FALL * min(1.0, asked) * min(1.0, trend) ** 2
    if not (rose or fell):
        return None
    message = (
        f"The rate jumped from {last.lr:.3g} to {first.lr:.3g} at the restart in {first.place}."
    )
    advice = (
        "Check that the scheduler's state is saved and loaded, and that the flags are the same."
    )
    return Finding("rate_jump_on_resume", WARNING, message, advice, evidence)


def _loss(before: list[BatchLine], after: list[BatchLine]) -> Finding | None:
    levels = [
        [p.tot_loss for p in side if p.tot_loss and 0 < p.tot_loss < math.inf]
        for side in (before, after)
    ]
    if not levels[0] or len(levels[1]) < 2:
        return None
    old, new = median(levels[0]), median(levels[1])
    if min(levels[1][:2]) < _LOSS_RISE * old or new < max(levels[0]):
        return None
    message = f"The loss jumped from {old:.4g} to {new:.4g} at the restart in {after[0].place}."
    advice = (
        "Check that the optimizer's state was loaded, and that the data and tokens are the same."
    )
    return Finding(
        "loss_jump_on_resume", WARNING, message, advice, (before[-1].line, after[1].line)
    )
