"""How the guard ended a run. It has tried the weights, so its word outranks the log's numbers."""

from __future__ import annotations

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from ...err import check_version
from ...events import STATUS_VERSION, Aborted, Crashed, DeviceDead, RolledBack
from ..nesting import parse_json
from .crashes import crash_kind
from .records import log_lines
from .series import LogLine, RankLog, Reading
from .timeline import Timeline

_ENDINGS = {Aborted.kind: "aborted", DeviceDead.kind: "dead_device"}


class Abort(NamedTuple):
    """The guard's own account of why it stopped."""

    advice: str
    checkpoint: str | None
    rate: float | None


def add_verdict(launch: RankLog, recorded: list[Reading], status_file: Path | None) -> None:
    """Note an ending that the exp dir's files tell of, unless the launch came after it."""
    began = (launch.first_line and launch.first_line.time) or ""
    ending = recorded[-1] if recorded and recorded[-1].value["kind"] in _ENDINGS else None
    if ending and began <= str(ending.value["time"]):
        launch.errors.setdefault(_ENDINGS[ending.value["kind"]], ending.line)
    if status_file is None or began > f"{datetime.fromtimestamp(status_file.stat().st_mtime)}":
        return
    status = _read_status(status_file)
    line = LogLine(str(status_file), 1, str(status.get("verdict")))
    last = recorded[-1].value if recorded else {}
    objected = last.get("would") in (RolledBack.kind, Aborted.kind)
    if status.get("state") == "finished" and objected and line.text in str(last["message"]):
        launch.errors.setdefault("unsound", line)
    elif status.get("state") == "finished":
        launch.verdict = launch.verdict or line
    elif status.get("state") == "preempted":
        launch.preempted = launch.preempted or line
    elif status.get("event") == Crashed.kind:
        launch.errors.setdefault(crash_kind(line.text) or "exception", line)
    elif status.get("state") == "stopped" and not ending:  # whose time is surer than a file's
        launch.errors.setdefault("aborted", line)


def _read_status(path: Path) -> dict[str, Any]:
    try:
        status = parse_json("\n".join(log_lines(str(path))), str(path))
    except json.JSONDecodeError:
        return {}
    if not isinstance(status, dict):
        return {}
    check_version(status.get("version"), STATUS_VERSION, str(path))
    return status


def read_abort(timeline: Timeline) -> Abort | None:
    aborts = [event.value for event in timeline.incidents if event.value["kind"] == Aborted.kind]
    if not aborts or "aborted" not in timeline.last.errors:
        return None
    record = aborts[-1]
    if "advice" not in record:
        return _from_report(str(record["message"]))
    advice = " ".join(record["advice"])
    return Abort(advice, record.get("last_good_checkpoint"), record.get("next_base_lr"))


def _from_report(report: str) -> Abort | None:
    """A bare log has only the report's words, as have the incidents of release 0.1.0."""
    account, whole, way_on = report.partition("Last good checkpoint: ")
    if not whole:
        return None
    checkpoint = re.match(r".*\.pt\b", way_on)
    rate = re.search(r"^To go on: .*-lr (\d+\.?\d*(?:e-\d+)?)$", way_on, re.MULTILINE)
    said = [line for line in account.splitlines()[1:] if line[:1].strip()]
    return Abort(
        " ".join(line.removesuffix(" The latest:").rstrip(".") + "." for line in said),
        checkpoint[0] if checkpoint else None,
        float(rate[1]) if rate else None,
    )
