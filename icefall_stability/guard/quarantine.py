"""``quarantine.txt``: the cuts that are kept out of training, as text that users may edit."""

from __future__ import annotations

import codecs
import json
import logging
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from ..err import InputError, check_version
from ..events import Event, Pardoned, Quarantined
from ..files import atomic_write, read_text

VERSION = 2
FILENAME = "quarantine.txt"

_FIRST_LINE = f"# icefall_stability quarantine, version {VERSION}"
_HEADER = (
    f"{_FIRST_LINE}\n"
    "# One cut ID a line; these are kept out of training. Edits count from the next start.\n"
    '# Write an ID with a # or a line break in it as a JSON string: "take #2".\n'
)
_VERSION_NOTE = re.compile(r"icefall_stability quarantine, version (\d+)")
_COMMENT = re.compile(r"(?:^|\s+)#\s*")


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


class QuarantineFile:
    """Rank 0's. As a listener it keeps the file up to date."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self, known: Mapping[str, str]) -> Mapping[str, str]:
        """Each cut's ID with the comment behind it. A missing file is rebuilt from ``known``."""
        if not self._path.is_file():
            self._edit(add=known)
            return known
        return {cut_id: note for _, cut_id, note in self._lines() if cut_id is not None}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Quarantined):
            self._edit(add=event.notes)
        elif isinstance(event, Pardoned):
            self._edit(add={}, drop=set(event.cuts))

    def _lines(self) -> Iterator[tuple[str, str | None, str]]:
        """Each line as the present version has it, with its cut ID and its comment."""
        version = 1
        for number, line in enumerate(self._text().splitlines(), start=1):
            cut_id, note = _split(line)
            if not cut_id and (stated := _VERSION_NOTE.match(note)):
                version = int(stated[1])
                check_version(version, VERSION, str(self._path))
            elif not cut_id.startswith('"'):
                yield line, cut_id or None, note
            elif version == 1:  # it had no quoting
                yield _line(cut_id, note), cut_id, note
            elif (quoted := _unquote(line)) is not None:
                yield line, *quoted
            else:
                raise InputError(
                    f"{self._path}:{number}: {line.strip()} begins with a quote, but is not one "
                    'JSON string. Write it as "take #2", and any comment after a #.'
                )

    def _text(self) -> str:
        try:
            return read_text(self._path)
        except UnicodeDecodeError as error:
            raise InputError(f"{self._path} is not UTF-8 ({error}). Save it as UTF-8.") from None

    def _edit(self, add: Mapping[str, str], drop: Collection[str] = ()) -> None:
        """Edit the file as it is now, so that what the user wrote in it stays."""
        if not (add or drop):
            return
        new = [_line(cut_id, note) for cut_id, note in add.items()]
        try:
            if not self._path.exists():
                lines = _HEADER.splitlines()
            elif not drop and self._append(new):
                return
            else:
                lines = [_FIRST_LINE, *(line for line, cut, _ in self._lines() if cut not in drop)]
            with atomic_write(self._path, sync=False) as file:
                file.write(_encode([*lines, *new]))
        except (OSError, ValueError, InputError) as error:
            logging.error(f"Could not update {self._path}: {error}")

    def _append(self, lines: list[str]) -> bool:
        """It costs the same for any length of file, but needs this version, in UTF-8."""
        with open(self._path, "rb+") as file:
            if file.readline().removeprefix(codecs.BOM_UTF8).strip() != _FIRST_LINE.encode():
                return False
            file.seek(-1, os.SEEK_END)
            file.write(_encode(lines if file.read(1) == b"\n" else ["", *lines]))
        return True


def _encode(lines: list[str]) -> bytes:
    return "\n".join([*lines, ""]).encode(errors="replace")


def _line(cut_id: str, note: str) -> str:
    name = str(cut_id)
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
