"""Read and write a script as its bytes are, and find out who else uses it."""

from __future__ import annotations

import ast
import contextlib
import difflib
import io
import os
import re
import stat
import tempfile
import tokenize
import warnings
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from .syntax import Unfit


@dataclass(frozen=True)
class ScriptFile:
    path: Path
    """The real file, behind any symlinks."""

    code: str
    """With its own line ends, and no BOM."""

    encoding: str

    @classmethod
    def read(cls, path: Path) -> ScriptFile:
        data = path.read_bytes()
        try:
            encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
            return cls(path.resolve(), data.decode(encoding), encoding)
        except (SyntaxError, UnicodeError):
            raise Unfit("Python cannot decode it; save it as UTF-8") from None

    def write(self, code: str) -> None:
        """Replace the file in one step, keeping its mode and, if we may, its owner."""
        status = self.path.stat()
        if not (status.st_mode & 0o222 and os.access(self.path, os.W_OK)):
            raise Unfit("it is read-only; make it writable, or use --diff")
        if self.path.read_bytes() != self.code.encode(self.encoding):
            raise Unfit("it changed while it was being patched; run the command again")
        handle, temporary = tempfile.mkstemp(dir=self.path.parent, prefix=f".{self.path.name}.")
        try:
            with os.fdopen(handle, "wb") as out:
                out.write(code.encode(self.encoding))
                out.flush()
                os.fsync(out.fileno())
            with contextlib.suppress(OSError, AttributeError):
                os.chown(temporary, status.st_uid, status.st_gid)
            os.chmod(temporary, stat.S_IMODE(status.st_mode))
            os.replace(temporary, self.path)
        finally:
            Path(temporary).unlink(missing_ok=True)

    def diff(self, code: str) -> bytes:
        """A unified diff of the real file, for ``git apply`` or ``patch -p1``."""
        name = os.fsencode(shown(self.path).lstrip("/"))
        name += b"\t" if b" " in name else b""
        old, new = (io.BytesIO(c.encode(self.encoding)).readlines() for c in (self.code, code))
        lines = difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name)
        unended = b"\n\\ No newline at end of file\n"
        return b"".join(line if line.endswith(b"\n") else line + unended for line in lines)


def shown(path: Path) -> str:
    """Relative to the working directory, if it lies there."""
    here = Path.cwd()
    return str(path.relative_to(here) if path.is_relative_to(here) else path)


def links_to(real: Path, given: Path) -> list[Path]:
    """The symlinks to a file in the recipes around it."""
    given = given.parent.resolve() / given.name
    found = {given} if given.is_symlink() else set()
    for path in (real, given):
        egs = next((up for up in path.parents if up.name == "egs"), None)
        root, pattern = (egs, "*/*/*/*.py") if egs else (path.parent.parent, "*/*.py")
        found.update(link for link, target in _symlinks(root, pattern) if target == real)
    return sorted(found)


@lru_cache(maxsize=None)
def _symlinks(root: Path, pattern: str) -> list[tuple[Path, Path]]:
    try:
        links = [path for path in root.glob(pattern) if path.is_symlink()]
    except OSError:
        return []
    return [(link, Path(os.path.realpath(link))) for link in links]


def neighbours(homes: list[Path]) -> dict[Path, str]:
    """The text of the other scripts in the folders where a file appears."""
    found = {}
    for path in sorted({path for home in homes for path in home.parent.glob("*.py")} - {*homes}):
        with contextlib.suppress(OSError):
            found[path] = path.read_text(encoding="utf-8-sig", errors="replace")
    return found


def imported_names(homes: list[Path], others: dict[Path, str]) -> set[str]:
    """What the neighbouring scripts import from a file."""
    found = set()
    for home in homes:
        mention = re.compile(rf"^\s*(from|import) +\.?{re.escape(home.stem)}\b", re.MULTILINE)
        for path, code in others.items():
            if path.parent == home.parent and mention.search(code):
                found |= _taken_from(home.stem, code)
    return found


def _taken_from(module: str, code: str) -> set[str]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError):
        return set()
    found, spellings = set(), {module}
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module == module:
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Import):
            spellings |= {a.asname for a in node.names if a.name == module and a.asname}
    for node in nodes:
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in spellings:
            found.add(node.attr)
    if "*" in found:
        own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        found |= {node.id for node in nodes if isinstance(node, ast.Name)} - own
    return found
