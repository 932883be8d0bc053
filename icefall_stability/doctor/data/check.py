"""Run all checks over some manifests."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ...err import StabilityError
from .cut_faults import Inspected, inspect_line
from .layouts import Layout, UsualLayout
from .loading import Task, load_all
from .manifest import Manifest
from .outliers import Corpus
from .problems import ERROR, WARNING, Fault, Problem
from .transcripts import TextCheck
from .workers import in_workers

_CHUNK = 500  # lines that a worker is given at a time
FirstSeen = dict[str, tuple[Manifest, int]]  # the file and the line of each cut ID


@dataclass
class Checked:
    """One manifest and what was found in it."""

    manifest: Manifest
    corpus: Corpus
    """The cuts whose duration is known."""
    num_cuts: int = 0
    problems: list[Problem] = field(default_factory=list)
    source: str = "features"
    """What training loads: ``features`` or ``audio``."""
    loadable: dict[int, tuple[str, Layout]] = field(default_factory=dict)
    """By line, the ID and the layout of each cut that lhotse would go on to load."""
    source_faults: dict[int, dict[str, Fault]] = field(default_factory=dict)
    """By line and source: what becomes a problem once the source is known."""
    cleaned: Path | None = None

    def add(self, cut_id: str | None, fault: Fault, line: int | None) -> None:
        self.problems.append(Problem(cut_id, *fault, self.manifest.path, line))

    def dropped(self) -> set[int]:
        """The lines with an error."""
        return {p.line for p in self.problems if p.severity == ERROR and p.line is not None}

    def dropped_durations(self) -> list[float]:
        """The seconds of each cut with an error; 0 where the manifest gives none."""
        dropped = self.dropped()
        seconds = [s for n, s in zip(self.corpus.lines, self.corpus.durations) if n in dropped]
        return seconds + [0.0] * (self.num_cuts - len(self.corpus.ids))

    def kept_durations(self) -> list[float]:
        """The seconds of each cut without an error."""
        dropped = self.dropped()
        return [s for n, s in zip(self.corpus.lines, self.corpus.durations) if n not in dropped]

    def limit_durations(self, shortest: float, longest: float) -> None:
        """Make each cut outside these limits an error, and no longer an outlier."""
        outside = set()
        for cut_id, line, seconds in zip(self.corpus.ids, self.corpus.lines, self.corpus.durations):
            if not shortest <= seconds <= longest:
                limit = f"under {shortest:g}" if seconds < shortest else f"over {longest:g}"
                self.add(cut_id, Fault("duration_limit", ERROR, f"{seconds:g} s is {limit}"), line)
                outside.add(line)
        self.problems = [
            p for p in self.problems if not (p.kind == "duration_outlier" and p.line in outside)
        ]


def check_manifests(
    manifests: Sequence[Manifest], text_check: TextCheck | None, on_the_fly: bool, num_jobs: int
) -> list[Checked]:
    """All the checks that need no audio or features."""
    results = [Checked(manifest, Corpus(manifest.path)) for manifest in manifests]
    seen: FirstSeen = {}
    jobs = min(num_jobs, sum(manifest.num_lines for manifest in manifests) // _CHUNK + 1)
    for chunk, cuts in in_workers(partial(_inspect, text_check), _chunks(manifests), jobs):
        if cuts is None:
            raise StabilityError("A worker was killed, probably for memory. Lower --num-jobs.")
        for line, cut in zip(chunk.lines, cuts):
            _note(results[chunk.manifest], line, cut, seen)

    corpora: dict[str, list[Checked]] = defaultdict(list)
    for result in results:
        manifest = result.manifest
        corpora[manifest.corpus].append(result)
        _merge_custom_text(result)
        result.problems += result.corpus.problems()
        if manifest.damage:
            message = f"the file is cut short or damaged; later cuts are lost ({manifest.damage})"
            result.add(None, Fault("broken_line", ERROR, message), manifest.num_lines + 1)
    for shards in corpora.values():
        _check_layouts(shards, on_the_fly, mono=text_check is not None)
    return results


def check_loading(results: Sequence[Checked], num_jobs: int, with_text: bool) -> None:
    """Add the faults that loading each cut reveals."""

    def tasks() -> Iterator[Task]:
        for result in results:
            lines = (line for line in result.manifest.lines() if line[0] in result.loadable)
            yield from Task.split(result.manifest, result.source, with_text, lines)

    by_path = {result.manifest.path: result for result in results}
    for path, line, fault in load_all(tasks(), sum(len(r.loadable) for r in results), num_jobs):
        by_path[path].add(by_path[path].loadable[line][0], fault, line)


class _Chunk(NamedTuple):
    manifest: int
    tars: Container[str]
    lines: dict[int, str]


def _chunks(manifests: Sequence[Manifest]) -> Iterator[_Chunk]:
    for index, manifest in enumerate(manifests):
        lines = manifest.lines()
        while chunk := dict(islice(lines, _CHUNK)):
            yield _Chunk(index, manifest.shar, chunk)


def _inspect(text_check: TextCheck | None, chunk: _Chunk) -> list[Inspected]:
    return [inspect_line(text, text_check, chunk.tars) for text in chunk.lines.values()]


def _note(result: Checked, line: int, cut: Inspected, seen: FirstSeen) -> None:
    for fault in cut.faults:
        result.add(cut.cut_id, fault, line)
    if cut.cut_id is None or not cut.is_cut:
        return
    result.num_cuts += 1
    _check_id(result, cut.cut_id, line, seen)
    if cut.measures:
        result.corpus.add(cut.cut_id, line, cut.measures)
    if cut.layout:
        result.loadable[line] = cut.cut_id, cut.layout
    if cut.source_faults:
        result.source_faults[line] = cut.source_faults


def _check_id(result: Checked, cut_id: str, line: int, seen: FirstSeen) -> None:
    manifest = result.manifest
    other, first = seen.get(cut_id, (None, 0))
    if other is None or other.corpus != manifest.corpus:
        seen[cut_id] = manifest, line
    if other is not None:  # one corpus may be a subset of another on purpose
        severity = ERROR if other.corpus == manifest.corpus else WARNING
        place = f"on line {first}" if other is manifest else f"in {other.path}:{first}"
        result.add(cut_id, Fault("duplicate_id", severity, f"the same ID is {place}"), line)


def _merge_custom_text(result: Checked) -> None:
    """Where most cuts keep their text in a custom field, that is the file's form, and no error."""
    places = Counter(p.message for p in result.problems if p.kind == "custom_text")
    if 2 * sum(places.values()) > result.num_cuts:
        result.problems = [p for p in result.problems if p.kind != "custom_text"]
        message = f"in most cuts, {places.most_common(1)[0][0]}, and was checked there"
        result.add(None, Fault("custom_text", WARNING, message), None)


def _check_layouts(shards: list[Checked], on_the_fly: bool, mono: bool) -> None:
    counts = Counter(layout for shard in shards for _, layout in shard.loadable.values())
    usual = UsualLayout(counts, on_the_fly, mono)
    faults = {layout: usual.fault(layout) for layout in counts}
    for shard in shards:
        # `lhotse shar compute-features` adds tars, and leaves the manifests as they are.
        added = "features" in shard.manifest.shar and not on_the_fly
        shard.source = "features" if added else usual.source
        for line, (cut_id, layout) in list(shard.loadable.items()):
            if fault := shard.source_faults.get(line, {}).get(usual.source) or faults[layout]:
                shard.add(cut_id, fault, line)
                if fault.severity == ERROR:
                    del shard.loadable[line]
