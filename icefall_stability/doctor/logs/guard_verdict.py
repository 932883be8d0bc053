"""How the guard ended a run. It has tried the weights, so its word outranks the log's numbers."""

from __future__ import annotations

import re
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from .crashes import crash_kind
from .guard_files import read_status
from .series import LogLine, RankLog, Reading
from .timeline import Timeline

_ENDINGS = {"abort": "aborted", "dead_device": "dead_device"}


class Abort(NamedTuple):
    """The guard's own account of why it stopped."""

    advice: str
    checkpoint: str | None
    rate: float | None


def add_verdict(launch: RankLog, recorded: list[Reading], status_file: Path | None) -> None:
    """Note an ending that the exp dir's files tell of, unless the launch came after it."""
    began = (launch.first_line and launch.first_line.time) or ""
    ending = recorded[-1] if recorded and recorded[-1].value["kind"] in _ENDINGS else None
    if ending and began <= ending.value["time"]:
        launch.errors.setdefault(_ENDINGS[ending.value["kind"]], ending.line)
    if status_file is None:
        return
    status = read_status(status_file)
    if began > status.get("time", f"{datetime.fromtimestamp(status_file.stat().st_mtime)}"):
        return
    state, event = status.get("state"), status.get("event")
    line = LogLine(str(status_file), 1, status.get("verdict", "")[:500])
    objected = bool(recorded) and recorded[-1].value.get("would") in ("rollback", "abort")
    if state == "finished" and event == "would" and objected:
        launch.errors.setdefault("unsound", line)
    elif state == "finished":
        launch.verdict = launch.verdict or line
    elif state == "preempted":
        launch.preempted = launch.preempted or line
    elif event == "crash":
        launch.errors.setdefault(crash_kind(line.text) or "exception", line)
    elif state == "stopped" and not ending:
        launch.errors.setdefault("aborted", line)


def read_abort(timeline: Timeline) -> Abort | None:
    aborts = timeline.of_kind("abort")
    if not aborts or "aborted" not in timeline.last.errors:
        return None
    record = aborts[-1].value
    if "advice" not in record:
        return _from_report(record["message"])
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
