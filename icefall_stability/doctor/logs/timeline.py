"""Join ranks and restarts into the one history that leads to the current model."""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from .series import LogLine, RankLog, Reading, Series

_SAME_LAUNCH_SECONDS = 600
_BEGINS_TRAINED = re.compile(r"finetune|pretrained|init_ckpt|^checkpoint$")


class Resume(NamedTuple):
    """A restart from a checkpoint."""

    first: int
    """The index of its first point in the timeline."""
    params_before: dict[str, Any]
    params: dict[str, Any]


@dataclass
class Timeline(Series):
    """Work that a restart threw away is left out. Steps count from the run's beginning."""

    launches: list[RankLog] = field(default_factory=list)
    """One for each start of the script, with the errors of all its ranks."""
    origin: RankLog = field(default_factory=RankLog)
    """The launch with which this history begins."""
    resumes: list[Resume] = field(default_factory=list)
    discarded_saves: set[str] = field(default_factory=set)
    ranks: int = 1
    counts_all_steps: bool = True
    """False if the log begins in mid-run, and no checkpoint tells at which step."""

    @property
    def last(self) -> RankLog:
        return self.launches[-1] if self.launches else RankLog()

    @property
    def last_trained(self) -> RankLog:
        return next((launch for launch in reversed(self.launches) if launch.points), RankLog())

    @property
    def from_scratch(self) -> bool:
        """Whether this history begins with an untrained model."""
        origin = self.origin
        loads = any(value for key, value in origin.params.items() if _BEGINS_TRAINED.search(key))
        return self.opens_the_run and not (loads or origin.pretrained)

    @property
    def opens_the_run(self) -> bool:
        return bool(self.points) and self.points[0].epoch <= 1 and not self.origin.first_step

    @property
    def guarded(self) -> bool:
        """Whether a guard is known to have acted; one that only watches leaves a stock run."""
        kinds = {event.value["kind"] for event in self.last_trained.incidents or self.incidents}
        return bool(kinds or self.last.verdict) and "would" not in kinds

    def end_of(self, epoch: int) -> int:
        """The step after the last line of this epoch, or of an earlier one."""
        return next((p.step + 1 for p in reversed(self.points) if p.epoch <= epoch), 0)

    @property
    def since_rollback(self) -> Series:
        """What tells of the model as it is now: the lines since the guard last went back."""
        rollbacks = self.of_kind("rollback")
        if not rollbacks:
            return self
        after = rollbacks[-1].step
        return Series(*([x for x in items if x.step > after] for items in self.lists()))


def file_name(path: str) -> str:
    return re.split(r"[/\\]", path)[-1]


def build_timeline(starts: list[RankLog]) -> Timeline:
    timeline = Timeline()
    for ranks in _group_ranks(starts):
        launch = _merge(ranks)
        timeline.ranks = len(ranks)
        _append(timeline, launch)
        timeline.launches.append(launch)
    timeline.discarded_saves -= {file_name(save.value) for save in timeline.saves}
    return timeline


def _seconds(line: LogLine | None) -> float | None:
    try:
        return (datetime.fromisoformat(line and line.time or "") - datetime.min).total_seconds()
    except ValueError:
        return None


def _group_ranks(starts: list[RankLog]) -> list[list[RankLog]]:
    times = [_seconds(start.first_line) for start in starts]
    order = list(zip(times, starts))
    if (
        None not in times
        and len({start.first_line.file for start in starts if start.first_line}) > 1
    ):
        order.sort(key=lambda pair: pair[0] or 0.0)
    groups: list[list[RankLog]] = []
    began = None
    for time, start in order:
        late = bool(time and began and abs(time - began) > _SAME_LAUNCH_SECONDS)
        ranks = [other.rank for other in groups[-1]] if groups else []
        mixed = ranks and (start.rank is None) != (ranks[0] is None)
        both_trained = mixed and start.points and any(other.points for other in groups[-1])
        if not groups or late or both_trained or start.rank in ranks:
            groups.append([])
            began = time
        groups[-1].append(start)
    return groups


def _merge(ranks: list[RankLog]) -> RankLog:
    """The lowest rank that trained speaks for all; any rank's error counts."""
    lead = min(ranks, key=lambda start: (not start.points, start.rank or 0))
    finished = any(start.finished for start in ranks)
    trained_until = (lead.points and lead.points[-1].line.time) or ""
    for other in ranks:
        if other is lead:
            continue
        # A traceback is filed under whichever rank logged last, so it may have been outlived.
        outlived = not other.points and bool(lead.points) and other.rank is None
        for kind, line in other.errors.items():
            # A rank that logs no batches leaves no sign that its hang has passed.
            passed = kind == "hang" and (finished or trained_until > (line.time or "~"))
            (lead.survived if outlived or passed else lead.errors).setdefault(kind, line)
        lead.verdict = lead.verdict or other.verdict
        lead.preempted = lead.preempted or other.preempted
        lead.without_k2 = lead.without_k2 or other.without_k2
        lead.params = {**other.params, **lead.params}
        lead.small_scales = lead.small_scales or other.small_scales
        lead.inf_checks = lead.inf_checks or other.inf_checks
        lead.dropped_losses = lead.dropped_losses or other.dropped_losses
        lead.saves = lead.saves or other.saves
        lead.incidents = lead.incidents or other.incidents
    lead.finished = finished
    if any(start.of_kind("signal", "preempted") for start in ranks):
        # The guard gives NaN for a validation that a signal cut short.
        lead.validations = [
            v for v in lead.validations if v.step < lead.step or 0 < abs(v.value) < math.inf
        ]
    return lead


def _append(timeline: Timeline, launch: RankLog) -> None:
    if launch.points:
        base = _rewind(timeline, launch)
        shift = base - launch.points[0].step if base is not None else 0
        if timeline.points:
            before = timeline.last_trained.params
            timeline.resumes.append(Resume(len(timeline.points), before, launch.params))
        else:
            timeline.origin = launch
    else:
        shift = timeline.points[-1].step if timeline.points else 0
    steps = [point.step for point in launch.points] + [launch.step + launch.interval]
    launch.saves = [_place_save(save, shift, steps) for save in launch.saves]
    launch.incidents = list(_place_incidents(launch.incidents, shift, steps))
    for kept, items in zip(timeline.lists(), launch.lists()):
        if items:
            lowest = kept[-1].step if kept else 0
            kept += [item._replace(step=max(lowest, item.step + shift)) for item in items]
    for event in launch.of_kind("rollback"):
        # The guard has moved aside the checkpoints of the steps that it undid.
        back_to = event.step + shift - event.value["step"] + event.value.get("to_step", 0)
        timeline.saves[:] = [
            save
            for save in timeline.saves
            if save.step <= back_to or not _written_before(save.line, event.line)
        ]


def _written_before(first: LogLine, second: LogLine) -> bool:
    return first.file != second.file or first.number < second.number


def _rewind(timeline: Timeline, launch: RankLog) -> int | None:
    """Drop what followed the launch's checkpoint. Returns the step of its first line, if known."""
    first = launch.points[0]
    names = (launch.loaded, f"checkpoint-{launch.first_step}.pt")
    saved = [save.step for save in timeline.saves if file_name(save.value) in names]
    before = [p for p in timeline.points if (p.epoch, p.batch) < (first.epoch, first.batch)]
    earlier = timeline.last_trained.params
    base: int | None = None
    if earlier and launch.params and earlier.get("train_stage") != launch.params.get("train_stage"):
        pass  # VALL-E's second stage trains another decoder, with a loss of its own
    elif saved:
        base = saved[-1]
    elif launch.first_step:
        base = launch.first_step
    elif before:
        base = before[-1].step_of(first.epoch, first.batch, launch.interval)

    timeline.discarded_saves |= {file_name(save.value) for save in timeline.saves}
    # The guard's quarantine and its back-off outlive a restart.
    incidents = [e._replace(step=min(e.step, base)) for e in timeline.incidents] if base else []
    for items in timeline.lists():
        items[:] = [item for item in items if base is not None and item.step <= base]
    timeline.incidents[:] = incidents
    timeline.resumes = [r for r in timeline.resumes if r.first < len(timeline.points)]
    for last in timeline.points[-1:]:
        if last.epoch == first.epoch and 0 < first.batch - last.batch <= launch.interval:
            return last.step + first.batch - last.batch  # this script's batch numbers go on
    return base


def checkpoint_step(path: str) -> int | None:
    """
    >>> checkpoint_step("exp/checkpoint-4000.pt"), checkpoint_step("exp/epoch-3.pt")
    (4000, None)
    """
    match = re.search(r"checkpoint-(\d{1,12})\.pt$", path)
    return int(match[1]) if match else None


def checkpoint_epoch(path: str) -> int | None:
    match = re.search(r"epoch-(\d{1,12})\.pt$", path)
    return int(match[1]) if match else None


def _following(event: Reading, steps: list[int]) -> int:
    return steps[min(bisect_right(steps, event.step), len(steps) - 1)]


def _place_incidents(incidents: list[Reading], shift: int, steps: list[int]) -> Iterator[Reading]:
    """The guard counts steps from 1, and its count goes back with each rollback."""
    offset = -1 - shift
    for event in incidents:
        said = event.value["step"]
        step = min(said + offset, _following(event, steps) - 1)
        yield event._replace(step=max(step, event.step))
        offset += said - event.value.get("to_step", said)


def _place_save(save: Reading, shift: int, steps: list[int]) -> Reading:
    """A save lies between the line before it and the next one."""
    following = _following(save, steps)
    step = checkpoint_step(save.value)
    if step is None:
        return save._replace(step=following)
    return save._replace(step=min(max(step - shift, save.step + 1), following))
