"""From the findings to a verdict: the status, the onset, and how to go on."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from .advice import as_flags, changed_settings, resume_settings
from .checkpoints import Checkpoint, find_bad_checkpoints, last_good, list_checkpoints
from .collapse import Collapse, explain_collapse, kind_of_collapse
from .crashes import VAGUE, crash_finding, crash_of
from .decay import find_decay
from .empty_epochs import empty_epochs, find_empty_epochs
from .failures import find_in_failures
from .findings import DEGRADING, FAILED, NOTE, SEVERITIES, WARNING, Finding
from .grad_scale import find_small_scale
from .guard_verdict import read_abort
from .incidents import find_in_incidents
from .inputs import Run
from .non_finite import find_dropped_losses, find_late_nan, find_non_finite, find_non_finite_module
from .restarts import find_at_restarts
from .series import BatchLine, finite
from .spikes import find_spikes
from .timeline import Timeline, file_name
from .validation import compare_dev_sets, find_in_validation, find_no_gain
from .wrong_output import OUTPUT_FAULTS, fault_of, find_wrong_output

JSON_VERSION = 1
_RESTART_IS_NO_CURE = {*OUTPUT_FAULTS, "overfitting"}


@dataclass(frozen=True)
class Diagnosis:
    run: Run
    status: str
    findings: list[Finding]
    """The gravest first, so the first is the likely cause."""
    onset: BatchLine | None
    checkpoint: Checkpoint | None
    flags: list[str]
    collapse: Collapse | None

    @property
    def in_trouble(self) -> bool:
        return self.status in (FAILED, DEGRADING)

    @property
    def needs_restart(self) -> bool:
        return _needs_restart(self.findings)

    def as_json(self) -> dict[str, Any]:
        timeline = self.run.timeline
        return {
            "version": JSON_VERSION,
            "status": self.status,
            "finished": timeline.last.finished or bool(timeline.last.verdict),
            "preempted": bool(timeline.last.preempted),
            "collapse": self.collapse and self.collapse.value,
            "onset": _place(self.onset),
            "last_batch": _place(timeline.points[-1] if timeline.points else None),
            "last_good_checkpoint": self.checkpoint and self.checkpoint.path,
            "flags": self.flags,
            "findings": [
                {
                    "kind": finding.kind,
                    "severity": finding.severity,
                    "message": finding.message,
                    "advice": finding.advice,
                    "evidence": [
                        {"file": line.file, "line": line.number, "text": line.text}
                        for line in finding.evidence
                    ],
                }
                for finding in self.findings
            ],
            "failures": [failure.as_json() for failure in self.run.failures],
            "validation": [
                {"name": name, "first": values[0].value, "last": values[-1].value}
                for name, readings in timeline.dev_sets().items()
                if (values := finite(readings))
            ],
            "decodings": [
                {"file": str(d.path), "error_rate": d.rate, "fault": fault_of(d)}
                for d in self.run.decodings
            ],
        }


def _needs_restart(findings: list[Finding]) -> bool:
    kinds = {finding.kind for finding in findings if finding.severity in (FAILED, DEGRADING)}
    return bool(kinds - _RESTART_IS_NO_CURE)


def _place(point: BatchLine | None) -> dict[str, Any] | None:
    if point is None:
        return None
    return {"step": point.step, "epoch": point.epoch, "batch": point.batch, "time": point.line.time}


def diagnose(run: Run) -> Diagnosis:
    timeline = run.timeline
    findings = _findings(timeline)
    if collapse := kind_of_collapse(timeline, findings):
        findings = [explain_collapse(finding, collapse, timeline) for finding in findings]
    findings += find_in_failures(run.failures, run.damaged_records)
    onsets = [f.onset for f in findings if f.onset and f.severity in (FAILED, DEGRADING)]
    onset = min(onsets, key=lambda point: point.step, default=None)

    empty = {file_name(save.value) for save in empty_epochs(timeline.last)}
    checkpoints = list_checkpoints(timeline, run.checkpoints)
    checkpoints = [c for c in checkpoints if file_name(c.path) not in empty]
    findings += find_bad_checkpoints(checkpoints)
    if not (run.checkpoints or timeline.guarded) and (late := find_late_nan(timeline.last)):
        findings.append(late)
    dead_since = [c.step - 1 for c in checkpoints if c.current and c.state == "non_finite"]
    spoilt = min([*dead_since, onset.step if onset else math.inf])
    findings += find_wrong_output(run.decodings, timeline, checkpoints, spoilt)
    findings.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    status = _status(timeline, findings)
    known = {*timeline.last.params, *(key for c in checkpoints for key in c.params)}
    if any(finding.kind == "sampler_state" for finding in findings):
        known.discard("start_batch")  # it would fail again
    if abort := read_abort(timeline):
        findings[0] = replace(findings[0], advice=abort.advice or findings[0].advice)
        checkpoint = _named(abort.checkpoint, checkpoints) if abort.checkpoint else None
    else:
        until = finite_until = onset.step if onset else math.inf
        if onset and any(f.kind == "dead_model" and f.onset is onset for f in findings):
            finite_until += timeline.last.interval  # it died at a stroke, before the next line
        resumable = [c for c in checkpoints if known & resume_settings(c).keys()]
        checkpoint = last_good(resumable, until, finite_until)
        checkpoint = checkpoint or last_good(checkpoints, until, finite_until)

    settings: dict[str, float] = {}
    if _needs_restart(findings):
        kinds = {f.kind for f in findings if f.severity in (FAILED, DEGRADING)}
        unsaved_onset = onset.step if onset and not checkpoint else 0
        settings = resume_settings(checkpoint) if checkpoint else {}
        settings.update(changed_settings(timeline, kinds, abort, collapse, unsaved_onset))
    elif status == "unknown":
        message = "There are too few batch lines to judge by. The run may still be starting."
        findings.append(Finding("too_little", NOTE, message))
    return Diagnosis(run, status, findings, onset, checkpoint, as_flags(settings, known), collapse)


def _named(path: str, checkpoints: list[Checkpoint]) -> Checkpoint:
    """The file at hand, since the exp dir may have moved; or else the path as it was logged."""
    same = (c for c in checkpoints if file_name(c.path) == file_name(path))
    return next(same, Checkpoint(path, 0))


def _model_findings(timeline: Timeline) -> list[Finding]:
    now, last = timeline.since_rollback, timeline.last
    dead = find_non_finite(now, guarded=timeline.guarded) or find_dropped_losses(last)
    trends = list(filter(None, (find_small_scale(now), dead, find_decay(now))))
    if last.verdict:  # the audit has ruled these out; whether the model has learnt, it cannot say
        trends = [replace(finding, severity=WARNING) for finding in trends]
    found = list(filter(None, (*trends, find_no_gain(timeline))))
    if len(timeline.launches) > 1 and not (last.points or last.finished):
        # A start that has not logged a batch yet may have gone back to any checkpoint.
        found = [replace(finding, severity=NOTE) for finding in found]
    return list(filter(None, (*found, find_empty_epochs(last))))


def _findings(timeline: Timeline) -> list[Finding]:
    now = timeline.since_rollback
    crash, model = crash_of(timeline.last), _model_findings(timeline)
    gravest = next((f for f in model if f.severity == FAILED), None)
    if crash and gravest and crash.kind in (gravest.kind, "crash"):
        crash = None  # the same thing, said with less
    if crash and gravest and crash.kind in VAGUE:
        findings = [*model, crash]
    else:
        findings = [crash, *model] if crash else model
    if any(f.kind == "scale_collapse" and f.severity == FAILED for f in findings):
        findings = [f for f in findings if f.kind not in ("small_scale", "scale_dip")]

    if not any(f.severity in (FAILED, DEGRADING) for f in model):
        findings += find_in_validation(now)
    spikes = find_spikes(now, timeline.last.interval)
    findings += filter(None, (find_non_finite_module(now), compare_dev_sets(timeline), spikes))
    findings += find_at_restarts(timeline)
    findings += find_in_incidents(timeline)
    if verdict := timeline.last.verdict:
        findings.append(
            Finding("verdict", NOTE, "The guard passed the final weights.", "", (verdict,))
        )
    if preempted := timeline.last.preempted:
        message = "The run was pre-empted, and stopped in good order."
        advice = "To go on, run the command that ends its log, which is usually the same one again."
        findings.append(Finding("preempted", NOTE, message, advice, (preempted,)))
    survived = {kind: line for kind, line in timeline.last.survived.items() if kind != "hang"}
    if caught := crash_finding(survived):
        message = "An error was logged, but training went on or had already finished."
        findings.append(Finding("survived_error", NOTE, message, "", caught.evidence))
    return findings


def _status(timeline: Timeline, findings: list[Finding]) -> str:
    if findings and findings[0].severity in (FAILED, DEGRADING):
        return findings[0].severity
    last = timeline.last
    lines = sum(math.isfinite(p.loss or 0.0) for p in timeline.points)
    enough = lines >= (1 if last.finished else 2) and (last.points or last.finished)
    return "healthy" if enough or last.verdict else "unknown"
