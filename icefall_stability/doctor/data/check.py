"""Run all checks over some manifests."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..alignment import Alignable
from .cut_faults import build_cut, refusal, source_faults, text_faults
from .layouts import Layout, UsualLayout
from .loading import Task, lhotse_quiet, load_all
from .manifest import Manifest, parse_fields
from .outliers import Corpus
from .problems import ERROR, WARNING, Fault, Problem, describe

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

    def add(self, cut_id: str | None, fault: Fault, line: int) -> None:
        self.problems.append(Problem(cut_id, *fault, self.manifest.path, line))

    def dropped(self) -> set[int]:
        """The lines with an error."""
        return {p.line for p in self.problems if p.severity == ERROR and p.line is not None}

    def dropped_durations(self) -> list[float]:
        """The seconds of each cut with an error; 0 where the manifest gives none."""
        dropped = self.dropped()
        seconds = [s for n, s in zip(self.corpus.lines, self.corpus.durations) if n in dropped]
        return seconds + [0.0] * (self.num_cuts - len(self.corpus.ids))


def check_manifests(
    manifests: Sequence[Manifest], rule: Alignable | None, on_the_fly: bool
) -> list[Checked]:
    """All the checks that need no audio or features. Without a rule, text is not looked at."""
    seen: FirstSeen = {}
    corpora: dict[str, list[Checked]] = defaultdict(list)
    with lhotse_quiet():
        results = [_check_manifest(manifest, rule, seen) for manifest in manifests]
    for result in results:
        corpora[result.manifest.corpus].append(result)
    for shards in corpora.values():
        counts = Counter(layout for shard in shards for _, layout in shard.loadable.values())
        usual = UsualLayout(counts, on_the_fly, mono=rule is not None)
        faults = {layout: usual.fault(layout) for layout in counts}
        for shard in shards:
            _check_layouts(shard, usual.source, faults)
            # `lhotse shar compute-features` adds tars, and leaves the manifests as they are.
            if "features" in shard.manifest.shar and not on_the_fly:
                shard.source = "features"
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


def _check_manifest(manifest: Manifest, rule: Alignable | None, seen: FirstSeen) -> Checked:
    result, number = Checked(manifest, Corpus(manifest.path)), 0
    for number, text in manifest.lines():
        fields = {}
        try:
            fields = parse_fields(text)
            cut = build_cut(fields)
        except Exception as error:
            cut_id = str(fields["id"]) if "id" in fields else None
            reason = f"lhotse cannot read it ({describe(error)})" if fields else str(error)
            result.add(cut_id, Fault("broken_line", ERROR, reason), number)
        else:
            result.num_cuts += 1
            _check_cut(result, cut, number, rule)
            _check_id(result, str(cut.id), number, seen)
    if manifest.damage:
        message = f"the file is cut short or damaged; later cuts are lost ({manifest.damage})"
        result.add(None, Fault("broken_line", ERROR, message), number + 1)
    result.problems += result.corpus.problems()
    return result


def _check_cut(result: Checked, cut: Any, line: int, rule: Alignable | None) -> None:
    try:
        refused = refusal(cut, with_text=rule is not None)
        if refused is None:
            if faults := source_faults(cut, result.manifest.shar):
                result.source_faults[line] = faults
            result.loadable[line] = str(cut.id), Layout.of(cut)
    except Exception as error:  # lhotse's assertions, and whatever a field of the wrong type raises
        refused = Fault("invalid_cut", ERROR, describe(error))
    for fault in [refused] if refused else text_faults(cut, rule) if rule else ():
        result.add(str(cut.id), fault, line)
    result.corpus.add(cut, line, with_text=bool(rule and not refused))


def _check_id(result: Checked, cut_id: str, line: int, seen: FirstSeen) -> None:
    manifest = result.manifest
    other, first = seen.get(cut_id, (None, 0))
    if other is None or other.corpus != manifest.corpus:
        seen[cut_id] = manifest, line
    if other is not None:  # one corpus may be a subset of another on purpose
        severity = ERROR if other.corpus == manifest.corpus else WARNING
        place = f"on line {first}" if other is manifest else f"in {other.path}:{first}"
        result.add(cut_id, Fault("duplicate_id", severity, f"the same ID is {place}"), line)


def _check_layouts(result: Checked, source: str, faults: dict[Layout, Fault | None]) -> None:
    result.source = source
    for line, (cut_id, layout) in list(result.loadable.items()):
        fault = result.source_faults.get(line, {}).get(source) or faults[layout]
        if fault:
            result.add(cut_id, fault, line)
            if fault.severity == ERROR:
                del result.loadable[line]
