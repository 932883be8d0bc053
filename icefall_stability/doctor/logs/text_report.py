"""The diagnosis on one screen."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from ..terminal import WIDTH, count, wrap
from .diagnosis import Diagnosis
from .findings import WARNING, Finding
from .series import LogLine, finite
from .timeline import file_name
from .wrong_output import OUTPUT_FAULTS

_HEADLINES = {
    "healthy": "no crash, and no lasting rise of the loss",
    "degrading": "the run is alive, but getting lastingly worse",
    "failed": "the run crashed, or its model is dead",
    "unknown": "cannot tell",
}
_QUOTING = 3  # findings whose lines are quoted
_LOGGER = re.compile(r".*?\[[\w.-]+\.py:\d+\] ?")
_DETAIL = re.compile(r"(?<=\[loss=)([^,\]]+)[^\]]*| batch size: \d+,")


def headline(diagnosis: Diagnosis) -> str:
    for gravest in diagnosis.findings[:1]:
        if gravest.severity == WARNING:
            return f"{_HEADLINES[diagnosis.status]}, but see the warnings"
        if gravest.kind in OUTPUT_FAULTS:
            return "the model's output is of no use"
    return _HEADLINES[diagnosis.status]


def facts(diagnosis: Diagnosis) -> list[tuple[str, str]]:
    """The labelled lines under the status."""
    timeline, onset, checkpoint = diagnosis.run.timeline, diagnosis.onset, diagnosis.checkpoint
    parts = ["no batch logged"]
    if timeline.points:
        last = timeline.points[-1]
        parts = [f"reached {last.place} (about step {last.step:,})"]
    if len(timeline.launches) > 1:
        parts.append(count(len(timeline.launches), "start"))
    if timeline.ranks > 1:
        parts.append(count(timeline.ranks, "rank"))
    if timeline.last.finished:
        parts.append('logged "Done!"')
    elif timeline.last.verdict:
        parts.append("finished by the guard")
    elif timeline.last.preempted:
        parts.append("pre-empted")
    elif diagnosis.status != "failed" and not timeline.last.errors and diagnosis.run.logs:
        parts.append('no "Done!": the log cannot tell whether it is running or was killed')
    if diagnosis.run.thinned:
        parts.append("a log this long is judged on a sample of its older lines")
    rows = [("Run", "; ".join(parts))]

    if changes := [
        f"from {values[0].value:.4g} to {values[-1].value:.4g}" + (name and f" on {name}")
        for name, readings in timeline.dev_sets().items()
        if len(values := finite(readings)) > 1
    ]:
        rows.append(("Validation", "; ".join(changes)))
    if rates := [(d.rate, d.name) for d in diagnosis.run.decodings if d.rate is not None]:
        rows.append(("Lowest error rate", "{:g}% on {}".format(*min(rates))))
    if onset:
        time = f", at {onset.line.time}" if onset.line.time else ""
        rows.append(("Trouble began", f"after {onset.place} (about step {onset.step:,}){time}"))
    if checkpoint:
        seen = "its weights are finite" if checkpoint.state == "finite" else "named in the log"
        rows.append(("Last good checkpoint", f"{checkpoint.path} ({seen})"))
    elif diagnosis.needs_restart:
        when = "from before the trouble" if onset else "to go on from"
        rows.append(("Last good checkpoint", f"found none {when}"))
    changes = [shlex.join(diagnosis.flags)] if diagnosis.flags else []
    if checkpoint and changes:
        rows.append(("Go on with", changes[0]))
    elif not checkpoint and diagnosis.needs_restart and (changes or onset):
        rows.append(("Start again with", " and ".join([*changes, "a new exp dir"])))
    return rows


def said_once(diagnosis: Diagnosis) -> Iterator[Finding]:
    """The findings, without advice that an earlier one has given."""
    advised = set()
    for finding in diagnosis.findings:
        yield replace(finding, advice="") if finding.advice in advised else finding
        advised.add(finding.advice)


def brief(line: LogLine) -> str:
    """A log line without the logger's prefix and the loss's parts.

    >>> brief(LogLine("", 1, "[train.py:9] batch 5, loss[loss=1, ctc=2], batch size: 3, lr: 0.1"))
    'batch 5, loss[loss=1], lr: 0.1'
    """
    logger = _LOGGER.match(line.text)
    message = line.text[logger.end() if logger else 0 :]
    return _DETAIL.sub(lambda match: match[1] or "", message).strip(" ,")


def place(line: LogLine, diagnosis: Diagnosis) -> str:
    alone = diagnosis.run.logs == [line.file] or line.file == "<stdin>"
    return f"line {line.number}" if alone else f"{file_name(line.file)}:{line.number}"


def as_text(diagnosis: Diagnosis) -> str:
    lines = [f"{diagnosis.status.upper()}: {headline(diagnosis)}", ""]
    for label, value in facts(diagnosis):
        lines += wrap(value, f"{label + ':':22}", " " * 22)
    for index, finding in enumerate(said_once(diagnosis)):
        if index < _QUOTING:
            lines.append("")
        lines += wrap(finding.message, f"[{finding.severity}] {finding.kind}: ", "    ")
        for line in finding.evidence if index < _QUOTING else ():
            quote = f"    {place(line, diagnosis)}: {brief(line)}"
            lines.append(quote if len(quote) <= 2 * WIDTH else quote[: 2 * WIDTH - 3] + "...")
        lines += wrap(finding.advice, "    -> ", "       ")
    return "\n".join(lines)
