"""Read logs into one ``RankLog`` for each start and rank, in bounded memory."""

from __future__ import annotations

import re
from typing import Any

from . import messages
from .crashes import crash_kind, raised_in
from .records import Record, split_records
from .series import BatchLine, LogLine, RankLog, Reading
from .text_files import text_lines

_MOST_LINES = 60_000  # kept over all starts and ranks; beyond it they are thinned
_MOST_STARTS = 2_000
_QUOTED = 500  # characters kept of a line

_CHECKPOINT = re.compile(r"(?:epoch|checkpoint)-\d{1,12}\.pt")
_SAVE = re.compile(rf"Sav(?:ing|ed)\s*(?:checkpoint\s*)?(?:to)?\s*(.*?{_CHECKPOINT.pattern})")
_LOAD = re.compile(rf"(?:Loading|Resum|Continu).*?({_CHECKPOINT.pattern})")
_HARMLESS_TRACEBACK = re.compile("Exception ignored|--- Logging error ---|Exception in thread")
_ANOTHER_PROGRAM = re.compile(r"(?i)(?:decoding|infer\w*|evaluation) started|started decoding")
_SCRIPT = r"(?:pre)?(?:train|finetune)(?![a-z]|_bpe)[\w-]*\.py"
_TRAINING_LOGGER = re.compile(rf"\[{_SCRIPT}:")
_TRAINING_FRAME = re.compile(rf'{_SCRIPT}", line \d+, in (?:<module>|main|run|train)')
_TRAINING_ERRORS = ("aborted", "scale_collapse", "non_finite_error", "empty_epoch")
_PRETRAINED = re.compile(r"(?i)(?:load|initiali[sz])\w* .*(?:checkpoint|pre-?trained|\.pth?\b)")
_NOT_WEIGHTS = re.compile(r"L(?:inv)?\.pt|\bH?L?G\b|\blang|\bLM\b")  # graphs are saved as .pt too
_WITHOUT_K2 = re.compile(r"(?i)(?:failed|unable|could not|cannot) (?:to )?import k2\b")


class LogReader:
    """Feed it files in the order they were written, then take ``starts``."""

    def __init__(self) -> None:
        self.starts: list[RankLog] = []
        self.recognised = False
        """Whether anything came from training, and not from decoding or preparing data."""
        self.thinned = False
        self._kept = 0

    def read(self, path: str) -> None:
        self._file = "<stdin>" if path == "-" else path
        self._open: dict[int | None, RankLog] = {}
        self._latest: RankLog | None = None
        self._without_k2: LogLine | None = None
        self._training, self._trained, logged = True, False, False
        for record in split_records(text_lines(path)):
            if record.start is not None:
                logged = True
                self._read_message(record)
            if self._training and (record.start is None or len(record.lines) > 1):
                self._read_loose_lines(record)
            if self._kept > _MOST_LINES:
                self._thin()
        self.recognised |= self._trained
        if logged and not self._trained:  # a file of bare errors may be the run's stderr
            self.starts = [
                s for s in self.starts if s.first_line and s.first_line.file != self._file
            ]

    def _read_message(self, record: Record) -> None:
        text = record.joined()[:50_000]
        message = text[record.start :]
        line = LogLine(self._file, record.number, text[:_QUOTED].rstrip())
        if message.startswith("Training started"):
            self._training = self._trained = True
            early = self._open.get(record.rank)
            if not early or early.announced or early.points or early.errors or early.finished:
                early = self._begin(record.rank, line)
            early.announced = True
            early.pretrained |= "[finetune" in text
            return
        if _ANOTHER_PROGRAM.match(message):
            self._training = False
        if not self._training:
            return
        start = self._latest = self._open.get(record.rank) or self._begin(record.rank, line)
        self._trained = self._trained or bool(_TRAINING_LOGGER.search(text, 0, record.start or 0))
        if batch := messages.parse_batch(message):
            self._add_batch(start, batch, line)
        elif validation := messages.parse_validation(message):
            name, losses = validation
            self._add(start, start.validations, losses.total, line, losses.terms, name)
            start.errors.pop("hang", None)
        elif message.startswith("Clipping_scale"):
            self._add(start, start.norms, messages.parse_median_norm(message), line)
        elif message.startswith("The sum of"):
            self._add_inf_check(start, line)
        elif message.startswith(("Not all losses are finite", "Your loss contains inf")):
            start.dropped_losses = line._replace(text=record.lines[0][:_QUOTED])
        elif message.startswith("Whitening") and "metric=nan" in message:
            start.nan_activations = line
        elif message.startswith("Grad scale"):
            self._add(start, start.small_scales, messages.parse_small_scale(message), line)
        elif message.startswith(("{", "params")):
            start.params.update(messages.parse_params(message))
            start.token_files.update(messages.parse_token_files(message))
            start.first_step = start.first_step or int(start.params.get("start_batch", 0))
            start.interval = int(start.params.get("log_interval", 0)) or start.interval
        elif message.startswith("Done!"):
            start.finished = True
            if "aborted" not in start.errors:  # a script may catch TrainingAborted
                self._went_on(start)
        elif incident := messages.parse_incident(message):
            self._add_incident(start, incident, record, line)
        elif found := _SAVE.match(message):
            self._add(start, start.saves, found[1], line)
        elif not start.points and (found := _LOAD.match(message)):
            start.loaded, start.pretrained = found[1], True
        elif _WITHOUT_K2.search(message):
            self._without_k2 = line
        elif message.startswith("Exclude cut"):
            pass  # it quotes a transcript, which may say anything
        elif kind := crash_kind(record.lines[0][record.start :]):
            self._note_error(start, kind, line)
        elif not start.points and _PRETRAINED.match(message) and not _NOT_WEIGHTS.search(message):
            start.pretrained = True

    def _add_incident(
        self, start: RankLog, incident: dict[str, Any], record: Record, line: LogLine
    ) -> None:
        self._add(start, start.incidents, incident, line)
        kind, head = incident["kind"], line._replace(text=record.lines[0][:_QUOTED])
        if kind == "verdict":
            start.verdict = head
            start.errors.pop("hang", None)
        elif kind == "abort":
            incident["message"] = "\n".join(record.lines).partition(f"{incident['step']}: ")[2]
            start.errors.setdefault("aborted", head)
        elif kind in ("dead_device", "hang"):  # the end of the run, unless training follows
            self._note_error(start, kind, head)
        elif kind == "preempted":
            start.preempted = head
            if saved := _SAVE.search(record.lines[0]):
                self._add(start, start.saves, saved[1], head)
        elif kind == "going_on":  # the guard's checkpoint wins over the flags
            found = _CHECKPOINT.search(incident["message"])
            start.loaded, start.first_step = found[0] if found else None, incident["step"]

    def _add_inf_check(self, start: RankLog, line: LogLine) -> None:
        """A non-finite value spreads to every later module, so only the first one tells."""
        if found := messages.parse_inf_check(line.text):
            module, what = found
            if not any((r.step, r.value) == (start.step, what) for r in start.inf_checks[-2:]):
                self._add(start, start.inf_checks, what, line, {}, module)

    def _read_loose_lines(self, record: Record) -> None:
        harmless, origin = False, ""
        for number, text in record.loose_lines():
            if 'File "' in text:
                origin = raised_in(text, origin)
                self._trained |= bool(_TRAINING_FRAME.search(text))
            elif "Traceback (most" in text:
                origin = ""
            if _HARMLESS_TRACEBACK.search(text):
                harmless = True
            elif harmless:
                harmless = crash_kind(text) in (None, "crash")
            elif "k2" in text and _WITHOUT_K2.search(text):
                self._without_k2 = LogLine(self._file, number, text.strip()[:_QUOTED])
            elif kind := crash_kind(text, origin):
                line = LogLine(self._file, number, text.strip()[:_QUOTED])
                start = self._latest or self._begin(None, line)
                self._note_error(start, kind, line)
                self._add_inf_check(start, line)  # icefall's older hooks raise

    def _note_error(self, start: RankLog, kind: str, line: LogLine) -> None:
        if kind == "crash" and start.small_scales and start.small_scales[-1].value < 1e-5:
            kind = "scale_collapse"  # the log file shows only the bad model being saved
        self._trained |= kind in _TRAINING_ERRORS
        start.without_k2 = start.without_k2 or self._without_k2
        (start.survived if start.finished else start.errors).setdefault(kind, line)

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

    def _add(
        self, start: RankLog, kept: list[Reading], value: Any, line: LogLine, *details: Any
    ) -> None:
        if value is not None:
            kept.append(Reading(start.step, value, line, *details))
            self._kept += 1
            self._trained = True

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
        if batch.global_batch and not start.points:
            step = int(batch.global_batch)
        elif batch.global_batch and start.global_batch and batch.global_batch > start.global_batch:
            step = start.step + int(batch.global_batch - start.global_batch)
        start.global_batch = batch.global_batch
        start.points.append(
            BatchLine(step, *place, batch.loss, *batch.running, batch.lr, batch.scale, line)
        )
        start.without_k2, self._without_k2 = start.without_k2 or self._without_k2, None
        self._trained = True
        self._kept += 1
        self._add(start, start.norms, batch.norm, line)
        start.nan_activations = start.verdict = start.preempted = None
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
