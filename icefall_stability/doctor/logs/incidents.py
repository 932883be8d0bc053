"""What the guard did, from its log lines and its ``incidents.jsonl``."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...err import InputError, check_version
from ...events import INCIDENTS_VERSION, Pardoned, Quarantined
from ..nesting import parse_json
from ..terminal import count
from .crashes import CHECK_DATA
from .findings import NOTE, WARNING, Finding
from .records import log_lines
from .series import LogLine, Reading
from .timeline import Timeline

_MOST_INCIDENTS = 20_000
_OTHERS = {
    "skip": "skipped step",
    "spike": "skipped spike",
    "out_of_memory": "batch split for memory",
    "precision": "fp16 overflow",
    "precision_change": "change of precision",
    "retry": "fault that passed on a retry",
    "suspect": "audit that raised suspicion",
    "preempted": "pre-emption",
    "make_up": "epoch lengthened to make up lost steps",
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
        check_version(version, INCIDENTS_VERSION, f"{path}:{number}")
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


def find_in_incidents(timeline: Timeline) -> Iterator[Finding]:
    by_kind: dict[str, list[Reading]] = defaultdict(list)
    for event in timeline.incidents:
        by_kind[event.value["kind"]].append(event)

    if remedies := [e for e in timeline.incidents if e.value["kind"] in ("rollback", "rate_cut")]:
        yield _remedies(remedies, len(by_kind["rollback"]), bool(timeline.last.errors))

    if quarantines := by_kind[Quarantined.kind]:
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
    for event in by_kind["device"][-1:]:
        message = "The guard saw sound weights fail on a batch that they had passed before."
        yield Finding(
            "device", WARNING, message, "If it recurs, use another GPU or host.", (event.line,)
        )
    if "hang" not in timeline.last.errors:
        for event in by_kind["hang"][-1:]:
            message = f"The guard saw the run stand still {count(len(by_kind['hang']), 'time')}."
            advice = "The stacks that it saved under stability/ show where each rank was waiting."
            yield Finding("hang", WARNING, message, advice, (event.line,))
    if "dead_device" not in timeline.last.errors:
        for event in by_kind["dead_device"][-1:]:
            message = "A device stopped working in mid-step, which ended that start."
            advice = "If it recurs, use another GPU or host."
            yield Finding("dead_device", WARNING, message, advice, (event.line,))
    for event in by_kind["fatal_batch"][-1:]:
        message = "The guard passed over a batch on which the process had died twice."
        yield Finding("fatal_batch", WARNING, message, f"{CHECK_DATA}.", (event.line,))
    if would := by_kind["would"]:
        message = f"The guard only watched. It would have acted {count(len(would), 'time')}."
        advice = "Turn `watch_only` off to let it."
        evidence = tuple(dict.fromkeys([would[0].line, would[-1].line]))
        yield Finding("would", WARNING, message, advice, evidence)
    for event in by_kind["resume"][-1:]:
        yield Finding("resume", NOTE, f"At a restart: {event.value['message']}")

    others = Counter(event.value["kind"] for event in timeline.incidents)
    told = [f"{name} ({others[kind]:,})" for kind, name in _OTHERS.items() if others[kind]]
    if told:
        yield Finding("incidents", NOTE, f"The guard also recorded: {', '.join(told)}.")


def _remedies(events: list[Reading], rollbacks: int, crashed: bool) -> Finding:
    done = [f"made {count(rollbacks, 'rollback')}"] if rollbacks else []
    before, after = events[0].value.get("base_lr_before"), events[-1].value.get("base_lr")
    advice = ""
    if before and after and after < before:
        done.append(f"lowered base_lr from {before:g} to {after:g}")
        advice = "" if crashed else f"Begin the next run like this one at a rate of {after:g}."
    message = f"The guard {' and '.join(done) or 'lowered the rate'}."
    kind = "rollback" if rollbacks else "rate_cut"
    return Finding(kind, WARNING, message, advice, (events[-1].line,))


def _still_quarantined(incidents: list[Reading]) -> list[str]:
    cuts: dict[str, Any] = {}
    for event in incidents:
        for cut in event.value.get("cuts") or ():
            if event.value["kind"] == Quarantined.kind:
                cuts[str(cut)] = None
            elif event.value["kind"] == Pardoned.kind:
                cuts.pop(str(cut), None)
    return list(cuts)
