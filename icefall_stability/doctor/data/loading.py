"""Load every cut's features or audio as training does, in parallel."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from lhotse import CutSet
from lhotse.dataset import PrecomputedFeatures
from tqdm import tqdm

from .cut_faults import build_cut
from .manifest import Manifest
from .problems import ERROR, WARNING, Fault, describe
from .workers import in_workers

_CHUNK = 32  # cuts that a worker is given at a time
_SILENT_AUDIO = 2e-4  # peak to peak, of a full scale of 2: six steps of 16-bit audio
_SILENT_FEATURES = 0.1  # range of every bin over time; above lilcom's rounding

Found = list[tuple[str, int, Fault]]  # with the file and the line


class Task(NamedTuple):
    """Some cuts of one manifest, for one worker."""

    manifest: Manifest
    source: str
    with_text: bool
    lines: dict[int, str]

    @classmethod
    def split(
        cls, manifest: Manifest, source: str, with_text: bool, lines: Iterator[tuple[int, str]]
    ) -> Iterator[Task]:
        """A tar is read from its start, so a Shar shard is one task."""
        while chunk := dict(islice(lines, None if manifest.shar else _CHUNK)):
            yield cls(manifest, source, with_text, chunk)


def load_all(tasks: Iterator[Task], total: int, num_jobs: int) -> Found:
    """The faults in these cuts' data, with a progress bar on a terminal."""
    faults = []
    with tqdm(total=total, desc="Reading data", unit="cut", disable=None, leave=False) as bar:
        for task, found in in_workers(_load_task, tasks, min(num_jobs, total // _CHUNK + 1)):
            faults += _isolate(task) if found is None else found
            bar.update(len(task.lines))
    return faults


def _isolate(task: Task) -> Found:
    """Find the cut whose decoder takes its process down."""
    ((_, found),) = in_workers(_load_task, iter([task]), 1)
    if found is not None:
        return found
    lines = list(task.lines.items())
    if len(lines) > 1:
        halves = lines[: len(lines) // 2], lines[len(lines) // 2 :]
        return [fault for half in halves for fault in _isolate(task._replace(lines=dict(half)))]
    crashed = Fault("unreadable", ERROR, "the process that read it crashed")
    return [(task.manifest.path, lines[0][0], crashed)]


def _load_task(task: Task) -> Found:
    faults: dict[int, Fault | None] = {}
    reason = "its tar ends before it"
    try:
        for number, cut in _cuts(task):
            faults[number] = _load_cut(cut, task)
    except Exception as error:  # from a shard, which cannot be read past a fault
        reason = f"its shard cannot be read this far ({describe(error)})"
    lost = Fault("unreadable", ERROR, reason)
    return [(task.manifest.path, n, f) for n in task.lines if (f := faults.get(n, lost))]


def _cuts(task: Task) -> Iterator[tuple[int, Any]]:
    if task.manifest.shar:
        cuts = enumerate(CutSet.from_shar(fields=task.manifest.shar), 1)
        return ((number, cut) for number, cut in cuts if number in task.lines)
    return ((number, build_cut(json.loads(text))) for number, text in task.lines.items())


def _load_cut(cut: Any, task: Task) -> Fault | None:
    try:
        if task.source == "features":
            # All but the longest cut of a batch are padded, and padding has demands of its own.
            batch, _ = PrecomputedFeatures()(CutSet([cut.pad(num_frames=cut.num_frames + 1)]))
            data, name, floor = batch[0, :-1].numpy(), "feature values", _SILENT_FEATURES
        else:
            data, name, floor = cut.load_audio().T, "samples", _SILENT_AUDIO
    except Exception as error:  # each storage backend and decoder has its own
        return Fault("unreadable", ERROR, describe(error))
    if bad := data.size - int(np.isfinite(data).sum()):
        return Fault("non_finite", ERROR, f"{bad} of {data.size} {name} are NaN or infinite")
    if len(data) > 1 and np.ptp(data, axis=0).max() < floor:
        spoken = task.with_text and any(str(s.text or "").strip() for s in cut.supervisions)
        return Fault("silent", ERROR if spoken else WARNING, f"its {name} do not change over time")
    return None
