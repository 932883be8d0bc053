"""Read logs into one ``RankLog`` for each start and rank, in bounded memory."""

from __future__ import annotations

import re
from typing import Any

from . import messages
from .crashes import VAGUE, crash_kind
from .records import Record, log_lines, split_records
from .series import BatchLine, LogLine, RankLog, Reading

_MOST_LINES = 60_000  # kept over all starts and ranks; beyond it they are thinned
_MOST_STARTS = 2_000
_QUOTED = 500  # characters kept of a line

_SAVE = re.compile(r"Sav(?:ing|ed)\s*(?:checkpoint\s*)?(?:to)?\s*(.*?(?:epoch|checkpoint)-\d+\.pt)")
_LOAD = re.compile(r"(?:Loading|Resum|Continu).*?((?:epoch|checkpoint)-\d+\.pt)")
_HARMLESS_TRACEBACK = re.compile("Exception ignored|--- Logging error ---|Exception in thread")
_ANOTHER_PROGRAM = ("Decoding started", "Started decoding")


class LogReader:
    """Feed it files in the order they were written, then take ``starts``."""

    def __init__(self) -> None:
        self.starts: list[RankLog] = []
        self.recognised = False
        """Whether anything looked like icefall's output."""
        self.thinned = False
        self._kept = 0

    def read(self, path: str) -> None:
        self._file = "<stdin>" if path == "-" else path
        self._open: dict[int | None, RankLog] = {}
        self._latest: RankLog | None = None
        self._training = True
        for record in split_records(log_lines(path)):
            if record.start is not None:
                self._read_message(record)
            if self._training and (record.start is None or len(record.lines) > 1):
                self._read_loose_lines(record)
            if self._kept > _MOST_LINES:
                self._thin()

    def _read_message(self, record: Record) -> None:
        self.recognised = True
        text = record.joined()[:50_000]
        message = text[record.start :]
        line = LogLine(self._file, record.number, text[:_QUOTED].rstrip())
        if message.startswith("Training started"):
            self._training = True
            early = self._open.get(record.rank)
            if not early or early.announced or early.points or early.errors or early.finished:
                early = self._begin(record.rank, line)
            early.announced = True
            return
        if message.startswith(_ANOTHER_PROGRAM):
            self._training = False
        if not self._training:
            return
        start = self._latest = self._open.get(record.rank) or self._begin(record.rank, line)
        if message.startswith("Epoch"):
            if batch := messages.parse_batch(message):
                self._add_batch(start, batch, line)
            else:
                self._add(start, start.validations, messages.parse_validation(message), line)
        elif message.startswith("Clipping_scale"):
            self._add(start, start.norms, messages.parse_median_norm(message), line)
        elif message.startswith("Whitening") and "metric=nan" in message:
            start.nan_activations = line
        elif message.startswith("Grad scale"):
            self._add(start, start.small_scales, messages.parse_small_scale(message), line)
        elif message.startswith(("{", "params")):
            start.params.update(messages.parse_params(message))
            start.interval = int(start.params.get("log_interval", 0)) or start.interval
        elif message.startswith("Done!"):
            start.finished = True
            self._went_on(start)
        elif incident := messages.parse_incident(message):
            self._add(start, start.incidents, incident, line)
            if incident["kind"] == "abort":
                incident["message"] = "\n".join(record.lines).partition(f"{incident['step']}: ")[2]
                start.errors.setdefault("aborted", line._replace(text=record.lines[0][:_QUOTED]))
        elif found := _SAVE.match(message):
            self._add(start, start.saves, found[1], line)
        elif not start.points and (found := _LOAD.match(message)):
            start.loaded = found[1]
        elif not message.startswith("Exclude cut"):  # which quotes a transcript
            self._note_error(start, record.lines[0][record.start :], line)

    def _read_loose_lines(self, record: Record) -> None:
        harmless = False
        for number, text in record.loose_lines():
            if _HARMLESS_TRACEBACK.search(text):
                harmless = True
            elif harmless:
                harmless = crash_kind(text) in (None, "crash")
            elif kind := crash_kind(text):
                line = LogLine(self._file, number, text.strip()[:_QUOTED])
                self._note_error(self._latest or self._begin(None, line), text, line)
                self.recognised |= kind not in VAGUE
            elif not self.recognised and 'File "' in text:
                self.recognised = bool(re.search(r"icefall|train\.py|/k2/|lhotse", text))

    def _note_error(self, start: RankLog, text: str, line: LogLine) -> None:
        kind = crash_kind(text)
        if kind == "crash" and start.small_scales and start.small_scales[-1].value < 1e-5:
            kind = "scale_collapse"  # the log file shows only the bad model being saved
        if kind is not None:
            after_the_end = start.finished and kind in VAGUE
            (start.survived if after_the_end else start.errors).setdefault(kind, line)

    def _went_on(self, start: RankLog) -> None:
        """Training followed, so earlier errors were caught. A traceback names no rank."""
        if start.errors:
            start.survived = {**start.errors, **start.survived}
            start.errors = {}

    def _begin(self, rank: int | None, line: LogLine) -> RankLog:
        start = self._latest = self._open[rank] = RankLog(rank=rank, first_line=line)
        self.starts.append(start)
        if len(self.starts) > _MOST_STARTS:
            del self.starts[0]
            self.thinned = True
        return start

    def _add(self, start: RankLog, events: list[Reading], value: Any, line: LogLine) -> None:
        if value is not None:
            events.append(Reading(start.step, value, line))
            self._kept += 1

    def _add_batch(self, start: RankLog, batch: messages.Batch, line: LogLine) -> None:
        step, place = batch.batch, (batch.epoch, batch.batch)
        if start.points:
            last = start.points[-1]
            if place <= (last.epoch, last.batch):
                if any(place == (p.epoch, p.batch) for p in start.points[-2:]):
                    return  # another rank's line, with no rank on it
                start = self._begin(start.rank, line)  # a restart whose first lines are missing
            else:
                if batch.epoch == last.epoch and "log_interval" not in start.params:
                    start.interval = min(start.interval, batch.batch - last.batch)
                step = last.step_of(*place, start.interval)
        level = total = messages.main_term(batch.totals)
        if total and (not start.params or "model_warm_step" in start.params):
            # These recipes raise pruned_loss's weight from 0 to 0.1 to 1: judge the final mix.
            terms = batch.totals
            if "pruned_loss" in terms and "simple_loss" in terms:
                level = max(total, 0.5 * terms["simple_loss"] + terms["pruned_loss"])
        start.points.append(
            BatchLine(step, *place, batch.loss, total, level, batch.lr, batch.scale, line)
        )
        self._kept += 1
        self._add(start, start.norms, batch.norm, line)
        start.nan_activations = None
        self._went_on(start)

    def _thin(self) -> None:
        """Halve what is kept, taking from the longest lists and from ranks above 0 first."""
        self.thinned = True
        newest = next((start for start in reversed(self.starts) if not start.rank), None)
        longest = _MOST_LINES
        while self._kept > _MOST_LINES // 2 and longest > 1:
            longest //= 2
            self._kept = 0
            for start in self.starts:
                size = longest // 8 if start.rank else longest
                for items in start.lists():
                    _thin(items, max(size, _MOST_LINES // 30 if start is newest else 1))
                    self._kept += len(items)


def _thin(items: list[Any], size: int) -> None:
    """Keep the newest quarter of ``size`` as it is, and the rest at even steps."""
    if len(items) <= size:
        return
    whole = max(1, size // 4)
    gap = (items[-whole].step - items[0].step) / max(1, size - whole) + 1e-9
    older = {int((item.step - items[0].step) / gap): item for item in items[-whole - 1 :: -1]}
    items[:-whole] = reversed(older.values())
