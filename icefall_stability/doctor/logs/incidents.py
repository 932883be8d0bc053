"""What the guard did, from its log lines and its ``incidents.jsonl``."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterator

from ..terminal import count
from .crashes import CHECK_DATA
from .findings import NOTE, WARNING, Finding
from .series import RankLog, Reading
from .timeline import Timeline

_OTHER_HOST = "If it recurs, use another GPU or host."
_WARNINGS = {
    "drift": ("The guard warned of a slow rise.", ""),
    "device": ("The guard saw sound weights fail on a batch that had passed before.", _OTHER_HOST),
    "hang": (
        "The guard saw the run stand still {times}.",
        "The stacks that it saved under stability/ show where each rank was waiting.",
    ),
    "dead_device": ("A device stopped working in mid-step, which ended that start.", _OTHER_HOST),
    "harmful_data": (
        "The guard kept out a stretch of data that was ruining the model.",
        f"{CHECK_DATA}, and check that stretch's transcripts and features.",
    ),
    "fatal_batch": (
        "The guard passed over a batch on which the process had died twice.",
        f"{CHECK_DATA}.",
    ),
    "would": (
        "The guard only watched. It would have acted {times}.",
        "Turn `watch_only` off to let it.",
    ),
}
_NAMES = {
    "skip": "skipped step",
    "spike": "skipped spike",
    "out_of_memory": "batch split for memory",
    "precision": "fp16 overflow",
    "retry": "fault that passed on a retry",
    "suspect": "audit that raised suspicion",
    "preempted": "pre-emption",
    "make_up": "epoch lengthened to make up lost steps",
    "bad_validation_cut": "bad dev cut",
}
_TOLD_ELSEWHERE = {*_WARNINGS, "rollback", "rate_cut", "quarantine", "resume", "abort", "verdict"}
_ROUTINE = {"pardon", "cleared", "running", "signal", "going_on", "rate", "epoch_file", "crash"}


def complete_logged(starts: list[RankLog], recorded: list[Reading]) -> None:
    """Give each logged incident the data of its record, in place of what its words suggest."""
    for rank in {start.rank or 0 for start in starts}:
        logged: dict[tuple[str, int], deque[Reading]] = defaultdict(deque)
        for start in starts:
            for incident in start.incidents if (start.rank or 0) == rank else ():
                logged[incident.value["kind"], incident.value["step"]].append(incident)
        for record in recorded:
            if twins := logged.get((record.value["kind"], record.value["step"])):
                twins.popleft().value.update(record.value)


def add_unlogged(timeline: Timeline, recorded: list[Reading]) -> None:
    """Place the records by their time, if no log tells of the guard."""
    if not timeline.points:
        logged = {(i.value["kind"], i.value["step"]) for i in timeline.incidents}
        timeline.incidents += [r for r in recorded if (r.value["kind"], r.step) not in logged]
    elif not any(launch.incidents for launch in timeline.launches):
        times = [point.line.time or "" for point in timeline.points]
        for record in recorded:
            if index := bisect_right(times, record.value["time"]):
                timeline.incidents.append(record._replace(step=timeline.points[index - 1].step))


def find_in_incidents(timeline: Timeline) -> Iterator[Finding]:
    if timeline.of_kind("rollback", "rate_cut"):
        yield _remedies(timeline)
    if quarantine := _quarantine(timeline):
        yield quarantine
    for kind, (message, advice) in _WARNINGS.items():
        incidents = timeline.of_kind(kind)
        if incidents and kind not in timeline.last.errors:
            message = message.format(times=count(len(incidents), "time"))
            evidence = tuple(dict.fromkeys([incidents[0].line, incidents[-1].line]))
            yield Finding(kind, WARNING, message, advice, evidence)
    for incident in timeline.of_kind("resume")[-1:]:
        yield Finding("resume", NOTE, f"At a restart: {incident.value['message']}")

    kinds = Counter(incident.value["kind"] for incident in timeline.incidents)
    if others := [
        f"{_NAMES.get(kind, kind.replace('_', ' '))} ({times:,})"
        for kind, times in kinds.most_common()
        if kind not in _TOLD_ELSEWHERE | _ROUTINE
    ]:
        yield Finding("incidents", NOTE, f"The guard also recorded: {', '.join(others)}.")


def _remedies(timeline: Timeline) -> Finding:
    remedies, rollbacks = timeline.of_kind("rollback", "rate_cut"), timeline.of_kind("rollback")
    done = [f"made {count(len(rollbacks), 'rollback')}"] if rollbacks else []
    before, after = remedies[0].value.get("base_lr_before"), remedies[-1].value.get("base_lr")
    advice = ""
    if before and after and after < before:
        done.append(f"lowered base_lr from {before:g} to {after:g}")
        if not timeline.last.errors:
            advice = f"Begin the next run like this one at a rate of {after:g}."
    message = f"The guard {' and '.join(done) or 'lowered the rate'}."
    kind = "rollback" if rollbacks else "rate_cut"
    return Finding(kind, WARNING, message, advice, (remedies[-1].line,))


def _quarantine(timeline: Timeline) -> Finding | None:
    quarantines = timeline.of_kind("quarantine")
    cuts: dict[str, None] = {}
    for incident in timeline.of_kind("quarantine", "pardon"):
        for cut in incident.value.get("cuts", ()):
            if incident.value["kind"] == "quarantine":
                cuts[cut] = None
            else:
                cuts.pop(cut, None)
    if cuts:
        named = ", ".join(list(cuts)[:3]) + (", ..." if len(cuts) > 3 else "")
        message = f"The guard quarantined {count(len(cuts), 'cut')}: {named}"
    elif quarantines and not any("cuts" in incident.value for incident in quarantines):
        message = f"The guard quarantined cuts in {count(len(quarantines), 'step')}."
    else:
        return None
    return Finding("quarantine", WARNING, message, f"{CHECK_DATA}.", (quarantines[0].line,))
