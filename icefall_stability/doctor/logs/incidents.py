"""What the guard did, from its log lines and its ``incidents.jsonl``."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ...err import InputError, check_version
from ..nesting import parse_json
from ..terminal import count
from .crashes import CHECK_DATA
from .findings import NOTE, WARNING, Finding
from .records import log_lines
from .series import LogLine, Reading
from .timeline import Timeline

_NEWEST_VERSION = 1
_MOST_INCIDENTS = 20_000
_OTHERS = {
    "skip": "skipped step",
    "spike": "skipped spike",
    "out_of_memory": "batch split for memory",
    "precision": "fp16 overflow",
    "snapshot_failed": "failed snapshot",
    "bad_validation_cut": "bad dev cut",
}


def read_incidents(path: Path) -> list[Reading]:
    """A line that a kill cut short is passed over."""
    incidents: deque[Reading] = deque(maxlen=_MOST_INCIDENTS)
    for number, text in enumerate(log_lines(str(path)), 1):
        try:
            incident = parse_json(text, f"{path}:{number}")
            version, step = int(incident["version"]), int(incident["step"])
            said = f"{incident['time']} {incident['kind']} at step {step}: {incident['message']}"
            said = said.partition("\n")[0]
        except InputError:
            raise
        except (ValueError, OverflowError, KeyError, TypeError):
            continue
        check_version(version, _NEWEST_VERSION, f"{path}:{number}")
        incidents.append(Reading(step, incident, LogLine(str(path), number, said[:500])))
    return list(incidents)


def add_incidents(timeline: Timeline, recorded: list[Reading]) -> None:
    """Give each logged incident its record's details, and add those that no log tells of."""
    logged: dict[tuple[str, int], deque[Reading]] = defaultdict(deque)
    for event in timeline.incidents:
        logged[event.value["kind"], event.value["step"]].append(event)
    times = [point.line.time or "" for point in timeline.points]
    for event in recorded:
        twins = logged[event.value["kind"], event.value["step"]]
        if twins:
            twins.popleft().value.update(event.value)
        elif not timeline.points:
            timeline.incidents.append(event)
        elif not any(launch.incidents for launch in timeline.launches):
            index = bisect_right(times, str(event.value["time"]))
            if index:
                timeline.incidents.append(event._replace(step=timeline.points[index - 1].step))

    if recorded and recorded[-1].value["kind"] == "abort":
        began = timeline.last.first_line
        if began is None or (began.time or "") <= str(recorded[-1].value["time"]):
            timeline.last.errors.setdefault("aborted", recorded[-1].line)


class Abort(NamedTuple):
    """The guard's own account of why it stopped, which is better than any from the log."""

    advice: str
    checkpoint: str | None
    rate: float | None


def read_abort(timeline: Timeline) -> Abort | None:
    aborts = [event.value for event in timeline.incidents if event.value["kind"] == "abort"]
    if not aborts or "aborted" not in timeline.last.errors:
        return None
    account, whole, way_on = str(aborts[-1]["message"]).partition("Last good checkpoint: ")
    if not whole:
        return None
    checkpoint = re.match(r".*checkpoint-\d+\.pt", way_on)
    rate = re.search(r"^To go on: .*-lr (\d+\.?\d*(?:e-\d+)?)$", way_on, re.MULTILINE)
    said = [line for line in account.splitlines()[1:] if line[:1].strip()]
    return Abort(
        " ".join(line.removesuffix(" The latest:").rstrip(".") + "." for line in said),
        checkpoint[0] if checkpoint else None,
        float(rate[1]) if rate else None,
    )


def find_in_incidents(timeline: Timeline) -> Iterator[Finding]:
    by_kind: dict[str, list[Reading]] = defaultdict(list)
    for event in timeline.incidents:
        by_kind[event.value["kind"]].append(event)

    if rollbacks := by_kind["rollback"]:
        first, last = rollbacks[0].value, rollbacks[-1].value
        message = f"The guard made {count(len(rollbacks), 'rollback')}"
        advice = ""
        if first.get("base_lr_before") and last.get("base_lr"):
            message += (
                f" and lowered base_lr from {first['base_lr_before']:g} to {last['base_lr']:g}"
            )
            if not timeline.last.errors:
                advice = f"Begin the next run like this one at a rate of {last['base_lr']:g}."
        yield Finding("rollback", WARNING, message + ".", advice, (rollbacks[-1].line,))

    if quarantines := by_kind["quarantine"]:
        cuts = _still_quarantined(timeline.incidents)
        if cuts:
            named = ", ".join(cuts[:3]) + (", ..." if len(cuts) > 3 else "")
            message = f"The guard quarantined {count(len(cuts), 'cut')}: {named}"
            yield Finding("quarantine", WARNING, message, f"{CHECK_DATA}.", (quarantines[0].line,))
        elif not any("cuts" in event.value for event in quarantines):
            message = f"The guard quarantined cuts in {count(len(quarantines), 'step')}."
            yield Finding("quarantine", WARNING, message, f"{CHECK_DATA}.", (quarantines[0].line,))

    for event in by_kind["drift"][-1:]:
        yield Finding("drift", WARNING, "The guard warned of a slow rise.", "", (event.line,))
    for event in by_kind["resume"][-1:]:
        yield Finding("resume", NOTE, f"At a restart: {event.value['message']}")

    others = Counter(event.value["kind"] for event in timeline.incidents)
    told = [f"{name} ({others[kind]:,})" for kind, name in _OTHERS.items() if others[kind]]
    if told:
        yield Finding("incidents", NOTE, f"The guard also recorded: {', '.join(told)}.")


def _still_quarantined(incidents: list[Reading]) -> list[str]:
    cuts: dict[str, Any] = {}
    for event in incidents:
        for cut in event.value.get("cuts") or ():
            if event.value["kind"] == "quarantine":
                cuts[str(cut)] = None
            elif event.value["kind"] == "pardon":
                cuts.pop(str(cut), None)
    return list(cuts)
