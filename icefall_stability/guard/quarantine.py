"""``quarantine.txt``: the cuts that are kept out of training, as text that users may edit."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path

from ..err import InputError, check_version
from ..events import Event, Pardoned, Quarantined
from ..files import atomic_write, read_text

VERSION = 1
FILENAME = "quarantine.txt"

_HEADER = (
    f"# icefall_stability quarantine, version {VERSION}\n"
    "# One cut ID a line; these are kept out of training. Edits count from the next start.\n"
)
_VERSION_NOTE = re.compile(r"icefall_stability quarantine, version (\d+)")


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
        notes = {}
        for cut_id, note in map(_split, read_text(self._path).splitlines()):
            if cut_id:
                notes[cut_id] = note
            elif version := _VERSION_NOTE.match(note):
                check_version(int(version[1]), VERSION, str(self._path))
        return notes

    def __call__(self, event: Event) -> None:
        if isinstance(event, Quarantined):
            self._edit(add=event.notes)
        elif isinstance(event, Pardoned):
            self._edit(add={}, drop=set(event.cuts))

    def _edit(self, add: Mapping[str, str], drop: Collection[str] = ()) -> None:
        """Edit the file as it is now, so that what the user wrote in it stays."""
        if not (add or drop):
            return
        try:
            lines = (read_text(self._path) if self._path.exists() else _HEADER).splitlines()
            if drop:
                lines = [line for line in lines if _split(line)[0] not in drop]
            lines += [f"{cut_id}  # {note}" if note else cut_id for cut_id, note in add.items()]
            with atomic_write(self._path, sync=False) as file:
                file.write("\n".join([*lines, ""]).encode(errors="replace"))
        except (OSError, ValueError) as error:
            logging.error(f"Could not update {self._path}: {error}")


def _split(line: str) -> tuple[str, str]:
    """A line's cut ID and its comment. A ``#`` inside an ID is part of it."""
    cut_id, *note = re.split(r"(?:^|\s+)#\s*", line.strip(), maxsplit=1)
    return cut_id, "".join(note)
