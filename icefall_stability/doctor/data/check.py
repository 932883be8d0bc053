"""Run all checks over some manifests."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ...err import InputError
from ..alignment import Alignable
from .manifest import CutFacts, Manifest, parse_cut
from .outliers import Corpus
from .problems import ERROR, WARNING, Problem

_TOLERANCE = 2e-3  # seconds, as in lhotse's validate_for_asr
_UNLOADABLE = ("broken_line", "bad_duration", "no_data")


@dataclass
class Checked:
    """One manifest and what was found in it."""

    manifest: Manifest
    corpus: Corpus
    num_cuts: int = 0
    problems: list[Problem] = field(default_factory=list)
    cleaned: Path | None = None

    def dropped(self) -> set[int]:
        """The lines with an error."""
        return {p.line for p in self.problems if p.severity == ERROR and p.line is not None}

    def dropped_durations(self) -> list[float]:
        """The seconds of each cut with an error; 0 where the manifest gives none."""
        dropped = self.dropped()
        seconds = [s for n, s in zip(self.corpus.lines, self.corpus.durations) if n in dropped]
        return seconds + [0.0] * (self.num_cuts - len(self.corpus.ids))


def check_manifests(paths: Sequence[str], rule: Alignable) -> list[Checked]:
    """All the checks that need no audio or features."""
    unique = {Path(path).resolve(): path for path in paths}
    manifests = [Manifest(path) for path in unique.values()]
    earlier: list[tuple[str, dict[str, int]]] = []
    return [_check_manifest(manifest, rule, earlier) for manifest in manifests]


def check_loading(results: Sequence[Checked], num_jobs: int) -> None:
    """Add the faults that loading each cut reveals."""
    from .loading import read_all

    def lines() -> Iterator[tuple[str, int, str]]:
        for result in results:
            skipped = {p.line for p in result.problems if p.kind in _UNLOADABLE}
            for number, text in result.manifest.lines():
                if number not in skipped:
                    yield result.manifest.path, number, text

    by_path = {result.manifest.path: result for result in results}
    for problem in read_all(lines(), sum(r.num_cuts for r in results), num_jobs):
        by_path[problem.file].problems.append(problem)


def _check_manifest(
    manifest: Manifest, rule: Alignable, earlier: list[tuple[str, dict[str, int]]]
) -> Checked:
    path, number = manifest.path, 0
    result = Checked(manifest, Corpus(path))
    problems = result.problems
    seen: dict[str, int] = {}
    for number, text in manifest.lines():
        try:
            cut = parse_cut(text)
        except ValueError as error:
            problems.append(Problem(None, "broken_line", ERROR, str(error), path, number))
            if not result.num_cuts and len(problems) >= 100:
                break
            continue
        result.num_cuts += 1
        for fault in _faults(cut, rule):
            problems.append(Problem(cut.id, *fault, path, number))
        if 0 < cut.duration < math.inf:
            result.corpus.add(cut, number)
        first = seen.setdefault(cut.id, number)
        if first != number:
            message = f"the same ID is on line {first}"
            problems.append(Problem(cut.id, "duplicate_id", ERROR, message, path, number))
        for other, ids in earlier:  # a warning: one file may be a subset of another on purpose
            if cut.id in ids:
                message = f"the same ID is in {other}:{ids[cut.id]}"
                problems.append(Problem(cut.id, "duplicate_id", WARNING, message, path, number))
                break
    if manifest.damage:
        message = f"the file is cut short or damaged; later cuts are lost ({manifest.damage})"
        problems.append(Problem(None, "broken_line", ERROR, message, path, number + 1))
    if not result.num_cuts:
        reason = f"line {problems[0].line}: {problems[0].message}" if problems else "it is empty"
        raise InputError(f"{path} holds no lhotse cuts in JSON: {reason}.")
    earlier.append((path, seen))
    problems += result.corpus.problems()
    return result


def _faults(cut: CutFacts, rule: Alignable) -> Iterator[tuple[str, str, str]]:
    if not 0 < cut.duration < math.inf:
        yield "bad_duration", ERROR, f"its duration is {cut.duration}"
        return
    if not cut.has_data:
        yield "no_data", ERROR, "it has neither features nor a recording"
    if not cut.speech:
        yield "no_supervision", ERROR, "it has no supervision"
    elif len(cut.speech) > 1:
        yield "several_supervisions", ERROR, f"it has {len(cut.speech)}; most recipes need one"
    shift = cut.features["frame_shift"] if cut.features else None
    for start, duration, text, _ in cut.speech:
        if not 0 < duration < math.inf:
            yield "bad_duration", ERROR, f"its supervision's duration is {duration}"
            continue
        if not -_TOLERANCE <= start <= cut.duration - duration + _TOLERANCE:
            span = f"speech from {start:g} to {start + duration:g} s in a cut of {cut.duration:g} s"
            yield "supervision_outside_cut", ERROR, span
        if text is None:
            yield "empty_text", ERROR, "its supervision has no text field"
            continue
        if not text.strip():
            yield "empty_text", WARNING, "its transcript is empty"
        reason = rule.why_not(text, min(duration, cut.duration - start), shift)
        if reason:
            yield "unalignable", ERROR, reason
