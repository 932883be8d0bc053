"""The list of cuts that are kept out of training: a text file that users may edit."""

from __future__ import annotations

import codecs
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..err import InputError, check_version
from ..files import atomic_write

VERSION = 1
FILENAME = "quarantine.txt"

BAD_INPUT = "non_finite_input"
UNREADABLE = "unreadable"
EXTREME_INPUT = "extreme_input"
TOO_LARGE = "too_large"
_DATA_REASONS = (BAD_INPUT, UNREADABLE, EXTREME_INPUT, TOO_LARGE)

_HEADER = (
    f"# icefall_stability quarantine, version {VERSION}\n"
    "# One cut ID a line; these are kept out of training. Edits count from the next start.\n"
)
_VERSION_NOTE = re.compile(r"icefall_stability quarantine, version (\d+)")
_NOTE = re.compile(r"(\w+), step (\d+), ([\d.]+) s")


class Blame(NamedTuple):
    """One bad cut."""

    cut_id: str | None
    reason: str
    seconds: float
    detail: str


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
    return set(read_notes(path / "stability" / FILENAME if path.is_dir() else path) or ())


def read_notes(path: Path) -> dict[str, str] | None:
    """Each cut's ID with the comment behind it; None if there is no file."""
    if not path.is_file():
        return None
    notes = {}
    for line in _decode(path).splitlines():
        cut_id, note = _split(line)
        if cut_id:
            notes[cut_id] = note
        elif version := _VERSION_NOTE.match(note):
            check_version(int(version[1]), VERSION, str(path))
    return notes


def _decode(path: Path) -> str:
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text ({error}); save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} has NUL bytes; save it as UTF-8 text.")
    return text


def _split(line: str) -> tuple[str, str]:
    """A line's cut ID and its comment. A ``#`` inside an ID is part of it."""
    cut_id, *note = re.split(r"(?:^|\s+)#\s*", line.strip(), maxsplit=1)
    return cut_id, "".join(note)


class Quarantine:
    """The same on every rank; only rank 0 has the file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self.notes: dict[str, str] = {}
        """Replaced, never changed in place, so that a saved state can share it."""
        self.ids: set[str] = set()

    def adopt(self, notes: Mapping[str, str]) -> None:
        """Start from this list, and write it out if the file is missing."""
        self.notes, self.ids = dict(notes), set(notes)
        if notes and self._path is not None and not self._path.exists():
            self._append(self.notes)

    def add(self, blames: Iterable[Blame], step: int) -> None:
        """Add those that have a name and are new."""
        new = {
            b.cut_id: f"{b.reason}, step {step}, {b.seconds:.2f} s. {one_line(b.detail)}".strip()
            for b in blames
            if b.cut_id is not None and b.cut_id not in self.notes
        }
        if new:
            self.notes = {**self.notes, **new}
            self.ids.update(new)
            self._append(new)

    def release(self, *, after_step: int, unreadable: bool = False) -> list[str]:
        """Pardon cuts blamed after a step: those that the model failed on, or the unreadable."""
        freed = [
            cut_id
            for cut_id, note in self.notes.items()
            if (m := _NOTE.match(note))
            and int(m[2]) > after_step
            and (m[1] == UNREADABLE if unreadable else m[1] not in _DATA_REASONS)
        ]
        if freed:
            self.ids.difference_update(freed)
            self.notes = {k: v for k, v in self.notes.items() if k in self.ids}
            self._rewrite(set(freed), "")
        return freed

    def not_to_load(self) -> frozenset[str]:
        """The unreadable cuts and those that the user listed. The others are dropped after
        loading, so that augmentation does not depend on how far the workers are ahead."""
        return frozenset(
            k for k, v in self.notes.items() if not (m := _NOTE.match(v)) or m[1] == UNREADABLE
        )

    def seconds(self) -> float:
        """The audio that is lost, as far as it is known."""
        return sum(float(m[3]) for m in map(_NOTE.match, self.notes.values()) if m)

    def _append(self, notes: Mapping[str, str]) -> None:
        self._rewrite(set(), "".join(f"{k}  # {v}\n" if v else f"{k}\n" for k, v in notes.items()))

    def _rewrite(self, drop: set[str], more: str) -> None:
        """Edit the file as it is now, so that what the user wrote in it stays."""
        if self._path is None:
            return
        try:
            text = _decode(self._path) if self._path.exists() else _HEADER
            kept = "".join(f"{line}\n" for line in text.splitlines() if _split(line)[0] not in drop)
            with atomic_write(self._path, sync=False) as file:
                file.write((kept + more).encode(errors="replace"))
        except (OSError, InputError) as error:
            logging.error(f"Could not update {self._path}: {error}")


def one_line(text: str, limit: int = 300) -> str:
    """Text from an exception, made to fit on one line."""
    text = " ".join(text.split())
    return text if len(text) <= limit else text[: limit - 3] + "..."
