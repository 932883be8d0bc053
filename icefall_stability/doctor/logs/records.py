"""Split a log into messages, whatever a launcher, a terminal or a paste has done to it."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

_COLOUR = re.compile(r"(?:\x1b|\^\[|#033)\[[0-9;?]*[A-Za-z]")
_HEAD = re.compile(r"\[[\w.-]+\.py:\d+\] ?(?:\((\d{1,9})/\d+\) ?)?")
_LEVEL = re.compile(r"(?:INFO|WARNING|ERROR|CRITICAL|DEBUG) *$")
_HEADLESS = re.compile(
    r"Epoch \d+, (?:batch|valid|global_batch_idx)|Training started|Grad scale is small"
    r"|Validation on .{1,100}: Epoch|(?<!Error: )The sum of \S+ is not finite|Not all losses are"
    r"|Stability guard:|Done!\s*$|Saving checkpoint to|Clipping_scale="
    r"|(?<!: )\{(?:$|'best_train_loss)"
)
_LAUNCHER_RANK = re.compile(r"\[(?:rank|default)(\d+)\]: ?")
_RANK = re.compile(r"(?:\[rank|\[default|\()(\d{1,9})(?:\]:|/\d+\) $)")
_MOST_LINES = 500  # in a record; the parameters, as JSON, take about 150
_KEPT_CHARACTERS = 20_000  # of a line; the parameters, on one line, take about 5,000


class Record(NamedTuple):
    """A logged message, with the lines up to the next one: its own rest, or a traceback."""

    number: int
    lines: list[str]
    start: int | None
    """Where the message begins in the first line. None if no message opens these lines."""
    rank: int | None

    def joined(self) -> str:
        """The first line, with its continuations if it was wrapped."""
        first = self.lines[0]
        if len(self.lines) == 1:
            return first
        lines = takewhile(lambda line: "Traceback (most" not in line, self.lines[1:])
        rest = (_LAUNCHER_RANK.sub("", line) for line in lines)
        return first + "".join(line if len(line) <= len(first) else " " + line for line in rest)

    def loose_lines(self) -> Iterator[tuple[int, str]]:
        """The number and text of each line after the message's first, with wrapped ones whole."""
        sizes = [len(line) for line in self.lines]
        width = max(sizes)
        wrapped = width >= 60 and sizes.count(width) > 1
        text, number = "", self.number
        for index in range(self.start is not None, len(self.lines)):
            number = number if text else self.number + index
            text += self.lines[index]
            if not (wrapped and sizes[index] == width and index + 1 < len(sizes)):
                yield number, text
                text = ""


def split_records(lines: Iterable[str]) -> Iterator[Record]:
    """Yield the records in a log's lines, less Zipformer's chatter.

    >>> lines = ["[rank1]: 12:00 INFO [train.py:9] Epoch 1, ba", "tch 50"]
    >>> [(r.rank, r.joined()[r.start :]) for r in split_records(lines)]
    [(1, 'Epoch 1, batch 50')]
    """
    record = None
    for number, line in enumerate(lines, 1):
        if "\x1b" in line or "[0m" in line:
            line = _COLOUR.sub("", line[:_KEPT_CHARACTERS])
        if "INFO [scaling.py:" in line and "=nan" not in line:  # most of a Zipformer log
            if record:
                yield record
                record = None
            continue
        line = line[:_KEPT_CHARACTERS]
        start, rank = _find_message(line)
        if record and start is None and len(record.lines) < _MOST_LINES:
            record.lines.append(line)
            continue
        if record:
            yield record
        record = Record(number, [line], start, rank)
    if record:
        yield record


def _find_message(line: str) -> tuple[int | None, int | None]:
    head = _HEAD.search(line)
    if head and line.endswith("Training started"):  # perhaps appended to a line that was cut off
        *_, head = _HEAD.finditer(line)
    if head and _LEVEL.search(line, max(0, head.start() - 12), head.start()):
        if head[1]:
            return head.end(), int(head[1])
        start = head.end()
    elif bare := _HEADLESS.search(line):
        start = bare.start()
    else:
        return None, None
    ranks = _RANK.findall(line, 0, start)
    return start, int(ranks[-1]) if ranks else None
