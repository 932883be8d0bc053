"""The diagnosis as one HTML page that loads nothing and runs no script."""

from __future__ import annotations

import jinja2

from . import text_report
from .charts import Mark, draw, draw_headroom
from .diagnosis import Diagnosis
from .failures import describe

_MOST_MARKS = 50  # of each kind, the latest: more would hide the curves


def as_html(diagnosis: Diagnosis, source: str) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True
    )
    marks = _marks(diagnosis)
    figure = draw(diagnosis.run.timeline, marks)
    records = [(f, describe(f), draw_headroom(f)) for f in reversed(diagnosis.run.failures)]
    return templates.get_template("report.html").render(
        diagnosis=diagnosis,
        words=text_report,
        source=source,
        marks=marks,
        figure=figure,
        records=records,
    )


def _marks(diagnosis: Diagnosis) -> list[Mark]:
    timeline = diagnosis.run.timeline
    restarts = [timeline.points[resume.first] for resume in timeline.resumes[-_MOST_MARKS:]]
    marks = [Mark("restart", point.step, f"In {point.place}") for point in restarts]
    for kind in ("rollback", "rate_cut", "precision_change", "quarantine"):
        incidents = timeline.of_kind(kind)[-_MOST_MARKS:]
        marks += [Mark(kind, i.step, i.value["message"]) for i in incidents]
    if onset := diagnosis.onset:
        marks.append(Mark("onset", onset.step, f"Trouble began after {onset.place}"))
    return sorted(marks, key=lambda mark: mark.step)
