"""Read what icefall's decoding scripts leave: ``recogs-*``, ``errs-*`` and ``wer-summary-*``."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from . import messages
from .records import split_records
from .series import LogLine
from .text_files import text_lines

RESULT_FILE = re.compile(r"(recogs|errs|[wcp]er-summary)[-_](.+?)(?:\.txt)?(?:\.gz)?")
_MOST_DECODINGS = 100  # the latest are read
_MOST_LINES = 1_000  # of a file; a fault in the output as a whole shows in any part of it
_MOST_CHARACTERS = 2_000  # of a line

_WEIGHTS = re.compile(r"(epoch|iter|checkpoint)-(\d{1,12})(?:[-_]avg-(\d{1,9}))?")
_RATE = re.compile(r"(?:^%[WCP]ER = |^[^\t]*\t)(\d{1,9}(?:\.\d+)?)(?:\t|\s*$)")
_TRANSCRIPT = re.compile(r":\s(ref|hyp)=(.*)")
_QUOTED_WORD = re.compile("'([^']*)'" + '|"([^"]*)"')
_ERROR = re.compile(r"\(((?:[^()]|\([^()]*\))*)\)")  # a word may be in brackets itself
_UNKNOWN = re.compile(r"(?i)⁇|[<\[] ?u ?n ?k ?[>\]]")  # sentencepiece writes <unk> as ⁇
_PUNCTUATION = re.compile(r"[^\w\s]")


class Utterance(NamedTuple):
    reference: str
    output: str
    line: LogLine


class DecodedWeights(NamedTuple):
    """``--epoch`` or ``--iter``, and ``--avg``."""

    unit: str
    number: int
    avg: int

    @property
    def file_name(self) -> str:
        return f"{'epoch' if self.unit == 'epoch' else 'checkpoint'}-{self.number}.pt"


@dataclass
class Decoding:
    """One test set, decoded in one way."""

    name: str
    """The part that its files' names share."""
    path: Path
    weights: DecodedWeights | None = None
    rate: float | None = None
    """The error rate in percent."""
    token_files: dict[str, str] = field(default_factory=dict)
    evidence: LogLine | None = None
    """The first utterance, or else the rate."""
    has_text: bool = False
    """Whether there are transcripts, without which the shares below are not set."""
    length: float = 1.0
    """The output's characters, as a share of the references'."""
    unknown: float = 0.0
    """The share of the output's words that are <unk>."""
    found: float = 0.0
    """The share of the references' words that the output has, in any order."""
    found_in_any_case: float = 0.0
    """The same, without regard to letter case and punctuation."""


def result_files(exp_dir: Path) -> list[Path]:
    """They lie in the exp dir itself, or as deep as ``streaming/greedy_search/``."""
    names = ("recogs[-_]*", "errs[-_]*", "?er-summary[-_]*")
    found = (p for depth in range(3) for name in names for p in exp_dir.glob("*/" * depth + name))
    return [path for path in found if RESULT_FILE.fullmatch(path.name) and path.is_file()]


def read_decodings(files: list[Path]) -> list[Decoding]:
    """Oldest first. Files whose names differ only in the prefix are of one decoding."""
    groups: dict[tuple[Path, str], dict[str, Path]] = defaultdict(dict)
    for path in sorted(files, key=lambda path: (path.stat().st_mtime, path)):
        if name := RESULT_FILE.fullmatch(path.name):
            groups[path.parent, name[2]][name[1]] = path
    decodings = [_read(key[1], groups[key]) for key in list(groups)[-_MOST_DECODINGS:]]
    return [decoding for decoding in decodings if decoding.evidence]


def _read(name: str, files: dict[str, Path]) -> Decoding:
    recogs, errs = files.pop("recogs", None), files.pop("errs", None)
    summaries = list(files.values())
    decoding = Decoding(name, recogs or errs or summaries[0])
    if scores := errs or (summaries and summaries[0]):
        for line in _lines(scores):
            if rate := _RATE.match(line.text):
                decoding.rate, decoding.evidence = float(rate[1]), line
                break
    if recogs or errs:
        utterances = _transcripts if recogs else _alignments
        _compare(decoding, list(utterances(_lines(decoding.path))))

    if named := _WEIGHTS.search(name):
        unit = "epoch" if named[1] == "epoch" else "iter"
        decoding.weights = DecodedWeights(unit, int(named[2]), int(named[3] or 1))
    settings = _logged_settings(decoding.path.parent, named[0] if named else "")
    decoding.token_files = messages.parse_token_files(settings)
    params = messages.parse_params(settings)
    if not named and (unit := next((key for key in ("iter", "epoch") if params.get(key)), "")):
        decoding.weights = DecodedWeights(unit, int(params[unit]), int(params.get("avg", 1)))
    return decoding


def _lines(path: Path) -> Iterator[LogLine]:
    for number, text in enumerate(islice(text_lines(path), _MOST_LINES), 1):
        yield LogLine(str(path), number, text[:_MOST_CHARACTERS])


def _transcripts(lines: Iterable[LogLine]) -> Iterator[Utterance]:
    """``recogs-*`` has a line ``ID:  ref=['A', 'B']``, then one with ``hyp=``."""
    reference = None
    for line in lines:
        if found := _TRANSCRIPT.search(line.text):
            text = found[2]
            if text.startswith("["):
                text = " ".join(single or double for single, double in _QUOTED_WORD.findall(text))
            if found[1] == "ref":
                reference = text
            elif reference is not None:
                yield Utterance(reference, text, line)
                reference = None


def _alignments(lines: Iterable[LogLine]) -> Iterator[Utterance]:
    """``errs-*`` has a line ``ID:  A (B->C) (D->*)`` for each utterance."""

    def side(text: str, index: int) -> str:
        return _ERROR.sub(lambda error: error[1].split("->")[index].strip("*"), text)

    for line in lines:
        if text := line.text.partition(":\t")[2]:
            yield Utterance(side(text, 0), side(text, -1), line)


def _compare(decoding: Decoding, utterances: list[Utterance]) -> None:
    words = sum(len(u.reference.split()) for u in utterances)
    if not words:
        return
    references = " ".join(u.reference for u in utterances)
    output = _UNKNOWN.sub(" ⁇ ", " ".join(u.output for u in utterances)).split()
    first = next(u for u in utterances if u.reference.split())
    said, heard = (" ".join(text.split())[:80] for text in (first.reference, first.output))
    decoding.evidence = first.line._replace(text=f'"{said}" came out as "{heard}"')
    decoding.has_text = True
    decoding.length = sum(map(len, output)) / sum(map(len, references.split()))
    decoding.unknown = output.count("⁇") / max(1, len(output))
    decoding.found = sum(_shared(u.reference, u.output) for u in utterances) / words
    plain = (_shared(_plain(u.reference), _plain(u.output)) for u in utterances)
    decoding.found_in_any_case = sum(plain) / words


def _shared(reference: str, output: str) -> int:
    return sum((Counter(reference.split()) & Counter(output.split())).values())


def _plain(text: str) -> str:
    return _PUNCTUATION.sub("", text).casefold()


def _logged_settings(folder: Path, weights: str) -> str:
    """The parameters in the latest decoding log whose name has these weights in it."""
    named = re.compile(re.escape(weights) + r"(?!\d)" if weights else "")
    logs = [*folder.glob("log-decode*"), *folder.glob("log*/log-decode*")]
    logs = [path for path in logs if named.search(path.name) and path.is_file()]
    if not logs:
        return ""
    latest = max(logs, key=lambda path: (path.stat().st_mtime, path))
    records = split_records(islice(text_lines(latest), _MOST_LINES))
    said = (record.joined()[record.start :] for record in records if record.start is not None)
    return next((message for message in said if message.startswith("{")), "")
