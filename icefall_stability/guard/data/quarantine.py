"""The cuts that are kept out of training, and ``quarantine.txt``, which users may edit."""

from __future__ import annotations

import codecs
import json
import logging
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ...err import InputError, check_version
from ...events import CutFault
from ...files import append_lines, atomic_write, read_stored, read_text

VERSION = 3
FILENAME = "quarantine.txt"

_FIRST_LINE = f"# icefall_stability quarantine, version {VERSION}"
_HEADER = (
    f"{_FIRST_LINE}\n"
    "# One cut ID a line; these are kept out of training. Edits count from the next start.\n"
    '# Write an ID with a # or a line break in it as a JSON string: "take #2".\n'
    "# The guard may release the lines that end in its [checksum]. Any other line is yours.\n"
)
_VERSION_NOTE = re.compile(r"icefall_stability quarantine, version (\d+)")
_COMMENT = re.compile(r"(?:^|\s+)#\s*")
_GUARDS_COMMENT = re.compile(rf"({'|'.join(CutFault)}), step (\d+), (\d+\.\d\d) s\.(?: (.*))?")
_SEEN_IN_LOADING = (CutFault.UNREADABLE, CutFault.BAD_NOISE, CutFault.NON_FINITE_INPUT)


def read_quarantine(path: str | Path) -> set[str]:
    """The cut IDs in a quarantine file, or in that of an exp dir.

    Use it as ``cuts.filter(lambda cut: cut.id not in bad)``.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "bad.txt").write_text("# mine\\nutt-7  # clipped\\n")
    ...     read_quarantine(Path(folder, "bad.txt"))
    {'utt-7'}
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path} does not exist; give an exp dir or a quarantine file.")
    return set(QuarantineFile(path / "stability" / FILENAME if path.is_dir() else path).read({}))


class Entry(NamedTuple):
    """Why a cut is kept out."""

    reason: str | None = None
    """The value of a ``CutFault``. It is None in the user's entries, which are never released."""
    step: int = 0
    seconds: float = 0.0
    detail: str = ""

    @classmethod
    def from_comment(cls, comment: str) -> Entry:
        if match := _GUARDS_COMMENT.fullmatch(comment):
            return cls(match[1], int(match[2]), float(match[3]), match[4] or "")
        return cls(detail=comment)

    def __str__(self) -> str:
        if self.reason is None:
            return self.detail
        return f"{self.reason}, step {self.step}, {self.seconds:.2f} s. {self.detail}".strip()

    def on_probation(self, epoch_began_at: int) -> bool:
        """Whether the guard blamed the cut, and did so in an earlier epoch."""
        return self.reason is not None and epoch_began_at > 0 and self.step <= epoch_began_at


class KeptOut(NamedTuple):
    """What a loader is told. Other cuts are dropped after loading, so that augmentation does not
    depend on how far the workers are ahead."""

    hidden: frozenset[str] = frozenset()
    """These are not even tried."""
    on_probation: frozenset[str] = frozenset()
    """These are tried apart from their batch, which they join if they load."""


class Quarantine:
    """The entries by cut ID. All ranks have the same, and rank 0 also has the file."""

    def __init__(self) -> None:
        self.file: QuarantineFile | None = None
        self.replace({})

    def replace(self, entries: Mapping[str, Entry]) -> None:
        """Take these entries, and leave the file as it is."""
        self.entries = dict(entries)
        self.stored: Mapping[str, Any] = {name: e._asdict() for name, e in entries.items()}
        """The entries as plain data. It is never changed in place."""
        self._seconds = sum(entry.seconds for entry in entries.values())

    def add(self, entries: Mapping[str, Entry]) -> None:
        self.entries.update(entries)
        self.stored = {**self.stored, **{name: e._asdict() for name, e in entries.items()}}
        self._seconds += sum(entry.seconds for entry in entries.values())
        if self.file:
            self.file.edit(add=entries)

    def release(self, cut_ids: Iterable[str]) -> None:
        released, stored = set(cut_ids), dict(self.stored)
        for cut_id in released:
            self._seconds -= self.entries.pop(cut_id).seconds
            del stored[cut_id]
        self.stored = stored
        if self.file:
            self.file.edit(add={}, drop=released)

    def blamed_after(self, step: int, reasons: Collection[CutFault]) -> list[str]:
        return [name for name, e in self.entries.items() if e.step > step and e.reason in reasons]

    def listed_by_user(self) -> set[str]:
        return {name for name, entry in self.entries.items() if entry.reason is None}

    def kept_out(self, epoch_began_at: int) -> KeptOut:
        blamed = {name for name, e in self.entries.items() if e.reason in _SEEN_IN_LOADING}
        due = frozenset(name for name in blamed if self.entries[name].on_probation(epoch_began_at))
        return KeptOut(hidden=frozenset(self.listed_by_user() | blamed) - due, on_probation=due)

    def __str__(self) -> str:
        seconds = abs(self._seconds)  # rounding can leave it just under zero
        return f"{len(self.entries)} in all, {seconds:.1f} s ({seconds / 3600:.2f} hours)"


class QuarantineFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self, known: Mapping[str, Entry]) -> Mapping[str, Entry]:
        """The file's entries. A missing file is written anew from ``known``."""
        try:
            return {cut_id: entry for _, cut_id, entry in self._lines() if cut_id is not None}
        except (FileNotFoundError, NotADirectoryError):
            self.edit(add=known)
            return known

    def edit(self, add: Mapping[str, Entry], drop: Collection[str] = ()) -> None:
        """Edit the file as it is now, so that what the user wrote in it stays."""
        if not (add or drop):
            return
        new = [_line(cut_id, entry) for cut_id, entry in add.items()]
        try:
            if not self.path.exists():
                lines = _HEADER.splitlines()
            elif not drop and self._append(new):
                return
            else:
                lines = [_FIRST_LINE, *(line for line, cut, _ in self._lines() if cut not in drop)]
            with atomic_write(self.path, sync=False) as file:
                file.write(_encode([*lines, *new]))
        except (OSError, ValueError, InputError) as error:
            logging.error(f"Could not update {self.path}: {error}")

    def _lines(self) -> Iterator[tuple[str, str | None, Entry]]:
        """Each line as the present version has it, with its cut ID and its entry."""
        version = 0  # the guard's own files begin with their version
        for number, line in enumerate(self._text().splitlines(), start=1):
            cut_id, comment = _split(line)
            if not cut_id:
                if stated := _VERSION_NOTE.match(comment):
                    version = int(stated[1])
                    check_version(version, VERSION, str(self.path))
                else:
                    yield line, None, Entry()
                continue
            if cut_id.startswith('"') and version >= 2:  # version 1 had no quoting
                if (quoted := _unquote(line)) is None:
                    raise InputError(
                        f"{self.path}:{number}: {line.strip()} begins with a quote, but is not one"
                        ' JSON string. Write it as "take #2", and any comment after a #.'
                    )
                cut_id, comment = quoted
            entry = _entry(cut_id, comment, version)
            yield (line if version == VERSION else _line(cut_id, entry)), cut_id, entry

    def _text(self) -> str:
        try:
            return read_stored(self.path, read_text)
        except UnicodeDecodeError as error:
            raise InputError(f"{self.path} is not UTF-8 ({error}). Save it as UTF-8.") from None

    def _append(self, lines: list[str]) -> bool:
        """It costs the same for any length of file, but needs this version, in UTF-8."""
        with open(self.path, "rb") as file:
            if file.readline().removeprefix(codecs.BOM_UTF8).strip() != _FIRST_LINE.encode():
                return False
        append_lines(self.path, _encode(lines))
        return True


def _entry(cut_id: str, comment: str, version: int) -> Entry:
    """A line is the guard's only if its checksum fits, so one that was edited or copied is not."""
    if version in (1, 2):  # they had no checksum
        return Entry.from_comment(comment)
    text, _, checksum = comment.rpartition(" ")
    return (
        Entry.from_comment(text) if checksum == _checksum(cut_id, text) else Entry(detail=comment)
    )


def _checksum(cut_id: str, comment: str) -> str:
    return f"[{zlib.crc32(f'{cut_id} {comment}'.encode(errors='replace')):08x}]"


def _encode(lines: list[str]) -> bytes:
    return "\n".join([*lines, ""]).encode(errors="replace")


def _line(cut_id: str, entry: Entry) -> str:
    name, note = str(cut_id), str(entry)
    if entry.reason is not None:
        note += f" {_checksum(name, note)}"
    printable = name.isprintable()
    if not (printable and name and name[0] != '"' and _split(name) == (name, "")):
        name = json.dumps(name, ensure_ascii=not printable)
    return f"{name}  # {note}" if note else name


def _unquote(line: str) -> tuple[str, str] | None:
    try:
        cut_id, end = json.JSONDecoder().raw_decode(line.strip())
    except ValueError:
        return None
    rest, note = _split(line.strip()[end:])
    return None if rest else (cut_id, note)


def _split(line: str) -> tuple[str, str]:
    """A line's cut ID and its comment. A ``#`` inside an ID is part of it."""
    cut_id, *note = _COMMENT.split(line.strip(), maxsplit=1)
    return cut_id, "".join(note)
