"""The diagnosis as one HTML page that loads nothing and runs no script."""

from __future__ import annotations

import re
from collections.abc import Iterator
from html import escape
from importlib import resources

from .charts import Curve, Mark, draw
from .diagnosis import Diagnosis
from .findings import Finding
from .series import Reading
from .text_report import brief, facts, headline, place, said_once

_LEGEND = {"main": "tot_loss", "batch": "one batch"}


def as_html(diagnosis: Diagnosis, source: str) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    rows = "".join(f"<dt>{label}</dt><dd>{escape(text)}</dd>" for label, text in facts(diagnosis))
    findings = "\n".join(_finding(finding, diagnosis) for finding in said_once(diagnosis))
    charts = "\n".join(_charts(diagnosis))
    footer = (
        "<footer>Steps count the batches seen, those that a rollback undid included, and are"
        " estimated from the log. &times; is a NaN or an infinity. Point at a mark for"
        " details.</footer>"
    )
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{diagnosis.status}: {escape(source)}</title>
<style>
{style}</style>
</head>
<body>
<h1 class="{diagnosis.status}"><b>{diagnosis.status}</b> {headline(diagnosis)}</h1>
<p class="source">{escape(source)}</p>
<dl>{rows}</dl>
{findings}
{charts}
{footer if charts else ""}
</body>
</html>
"""


def _finding(finding: Finding, diagnosis: Diagnosis) -> str:
    quotes = "\n".join(f"{place(line, diagnosis)}: {brief(line)}" for line in finding.evidence)
    return (
        f'<div class="finding {finding.severity}">'
        f"<p><b>{finding.kind.replace('_', ' ')}</b> {escape(finding.message)}</p>"
        + (f"<pre>{escape(quotes)}</pre>" if quotes else "")
        + (f'<p class="advice">{_with_code(finding.advice)}</p>' if finding.advice else "")
        + "</div>"
    )


def _with_code(text: str) -> str:
    return re.sub("`([^`]+)`", r"<code>\1</code>", escape(text))


def _marks(diagnosis: Diagnosis) -> list[Mark]:
    timeline = diagnosis.run.timeline
    restarts = [timeline.points[resume.first] for resume in timeline.resumes]
    marks = [Mark("restart", point.step, f"Restart in {point.place}") for point in restarts]
    marks += [
        Mark(event.value["kind"], event.step, brief(event.line))
        for event in timeline.incidents
        if event.value["kind"] in ("rollback", "quarantine")
    ]
    if diagnosis.onset:
        onset = diagnosis.onset
        marks.append(Mark("onset", onset.step, f"Trouble began after {onset.place}"))
    return marks


def _charts(diagnosis: Diagnosis) -> Iterator[str]:
    timeline, marks = diagnosis.run.timeline, _marks(diagnosis)
    if not timeline.points:
        return
    steps = timeline.points[0].step, max([timeline.points[-1].step, *(m.step for m in marks)])

    def column(name: str) -> list[tuple[int, float]]:
        return [(p.step, getattr(p, name)) for p in timeline.points if getattr(p, name) is not None]

    def values(events: list[Reading]) -> list[tuple[int, float]]:
        return [(event.step, event.value) for event in events]

    losses = [
        Curve("batch", column("loss")),
        Curve("main", column("tot_loss")),
        Curve("validation", values(timeline.validations)),
    ]
    legend = [(c.name, _LEGEND.get(c.name, c.name)) for c in losses if c.points]
    legend += [(f"mark {kind}", kind) for kind in dict.fromkeys(mark.kind for mark in marks)]
    keys = "".join(f'<span class="{style}"><i></i>{name}</span>' for style, name in legend)
    scales = sorted(column("scale") + values(timeline.small_scales), key=lambda point: point[0])
    for title, curves, height in (
        ("Loss", losses, 230),
        ("Learning rate", [Curve("main", column("lr"))], 120),
        ("Gradient scale", [Curve("main", scales)], 120),
        ("Gradient norm", [Curve("main", values(timeline.norms))], 120),
    ):
        if svg := draw(title, curves, marks, steps, height):
            key = f' <span class="legend">{keys}</span>' if curves is losses else ""
            yield f"<h2>{title}{key}</h2>\n{svg}"
