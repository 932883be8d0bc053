"""Write an edited script over its file, or show the edit as a diff."""

from __future__ import annotations

import difflib
import io
import os
from pathlib import Path

from ..files import atomic_write
from .syntax import Refusal


def replace_script(path: Path, old: bytes, new: bytes) -> None:
    """Replace the file in one step, if it still holds what was patched."""
    if not (path.stat().st_mode & 0o222 and os.access(path, os.W_OK)):
        raise Refusal("it is read-only; make it writable, or use --diff")
    if path.read_bytes() != old:
        raise Refusal("it changed while it was being patched; run the command again")
    with atomic_write(path) as file:
        file.write(new)


def unified_diff(path: Path, old: bytes, new: bytes) -> bytes:
    """The edit, for ``git apply`` or ``patch -p1``."""
    name = os.fsencode(display_path(path).lstrip("/"))
    name += b"\t" if b" " in name else b""
    before, after = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, b"a/" + name, b"b/" + name)
    unended = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith(b"\n") else line + unended for line in lines)


def display_path(path: Path) -> str:
    """Relative to the working directory, if it lies there."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
