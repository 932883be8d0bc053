"""Read a script, write the edited one in its place, or show the edit as a diff."""

from __future__ import annotations

import difflib
import io
import os
from pathlib import Path

from ..files import atomic_write
from .limits import LARGEST_SCRIPT
from .links import links_to_redirect
from .syntax import Refusal


def read_script(path: Path) -> bytes:
    if path.stat().st_size > LARGEST_SCRIPT:
        raise Refusal(f"it is larger than {LARGEST_SCRIPT:,} bytes, the limit for a script")
    return path.read_bytes()


def replace_script(path: Path, old: bytes, new: bytes) -> None:
    """Replace the file or the symlink in one step, if it still holds what was patched."""
    writable = path.stat().st_mode & 0o222 and os.access(path, os.W_OK)
    if not (writable or path.is_symlink()):
        raise Refusal("it is read-only; make it writable, or use --diff")
    if read_script(path) != old:
        raise Refusal("it changed while it was being patched; run the command again")
    redirected = links_to_redirect(path)
    with atomic_write(path) as file:
        file.write(new)
        for link, target in redirected.items():
            beside = link.with_name(f".{link.name}.{os.getpid()}.partial")
            beside.symlink_to(target)
            beside.replace(link)


def unified_diff(path: Path, old: bytes, new: bytes) -> bytes:
    """The edit, for ``git apply``."""
    if not path.is_symlink():
        name = display_path(path).lstrip("/")
        return _hunks(f"a/{name}", f"b/{name}", old, new)

    # Only git's own format can describe symlinks, and its paths start at the top of the checkout.
    top = next((up for up in path.parents if (up / ".git").exists()), Path.cwd())
    diff = b""
    for link, target in links_to_redirect(path).items():
        name = os.path.relpath(link, top)
        diff += os.fsencode(f"diff --git a/{name} b/{name}\n")
        diff += _hunks(f"a/{name}", f"b/{name}", os.readlink(bytes(link)), os.fsencode(target))
    name, real = os.path.relpath(path, top), os.path.relpath(path.resolve(), top)
    diff += os.fsencode(f"diff --git a/{name} b/{name}\ndeleted file mode 120000\n")
    diff += _hunks(f"a/{name}", "/dev/null", os.readlink(bytes(path)), b"")
    diff += os.fsencode(f"diff --git a/{real} b/{name}\ncopy from {real}\ncopy to {name}\n")
    return diff + _hunks(f"a/{real}", f"b/{name}", old, new)


def _hunks(old_name: str, new_name: str, old: bytes, new: bytes) -> bytes:
    # A tab marks the end of a name that has spaces.
    names = [os.fsencode(name + "\t" if " " in name else name) for name in (old_name, new_name)]
    before, after = io.BytesIO(old).readlines(), io.BytesIO(new).readlines()
    lines = difflib.diff_bytes(difflib.unified_diff, before, after, names[0], names[1])
    unended = b"\n\\ No newline at end of file\n"
    return b"".join(line if line.endswith(b"\n") else line + unended for line in lines)


def display_path(path: Path) -> str:
    """Relative to the working directory, if it lies there."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)
