"""The scripts beside a script, and what they import from it."""

from __future__ import annotations

import ast
import contextlib
import re
import warnings
from collections.abc import Iterable
from pathlib import Path

from .imports import PACKAGE
from .limits import check_limits
from .script_file import read_script
from .syntax import Refusal, parameters


def neighbours(homes: list[Path]) -> dict[Path, str]:
    """The text of the other scripts in the folders where a file appears."""
    return _texts({path for home in homes for path in home.parent.glob("*.py")} - {*homes})


def _texts(paths: Iterable[Path]) -> dict[Path, str]:
    found = {}
    for path in sorted(paths):
        with contextlib.suppress(OSError, Refusal):
            if path.is_file():
                found[path] = read_script(path).decode("utf-8-sig", errors="replace")
    return found


def imported_names(homes: list[Path], others: dict[Path, str]) -> set[str]:
    """What the neighbouring scripts import from a file."""
    found = set()
    for home in homes:
        mention = re.compile(rf"^[ \t]*(from|import) +\.?{re.escape(home.stem)}\b", re.MULTILINE)
        for path, code in others.items():
            if path.parent == home.parent and mention.search(code):
                found |= _taken_from(home.stem, code)
    return found


def in_import_order(paths: Iterable[Path]) -> list[Path]:
    """Scripts whose validation another imports come first, so that it can pass them its guard."""
    paths = list(paths)
    texts = _texts(paths)
    return sorted(paths, key=lambda path: "validat" not in str(imported_names([path], texts)))


def guard_parameters(others: dict[Path, str]) -> dict[str, str]:
    """For each ``module.function`` of these scripts that takes a guard, the parameter's name."""
    return {
        f"{path.stem}.{node.name}": name
        for path, code in others.items()
        if "Guard" in code
        for node in _nodes(code)
        if isinstance(node, ast.FunctionDef)
        for name in parameters(node)
        if re.fullmatch("(stability_)*guard", name)
    }


def local_imports(script: Path, code: str) -> list[str]:
    """The files beside a script that it imports."""
    nodes = _nodes(code)
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {a.name for node in nodes if isinstance(node, ast.Import) for a in node.names}
    return sorted(f"{name}.py" for name in modules if script.with_name(f"{name}.py").exists())


def training_scripts(folder: Path) -> list[Path]:
    """The scripts in a folder that run a backward pass on batches, and were never patched."""
    return [
        path
        for path, code in _texts(folder.glob("*.py")).items()
        if ".backward(" in code and re.search("train_dl|batch_idx_train", code)
        if PACKAGE not in code
    ]


def _nodes(code: str) -> list[ast.AST]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            check_limits(code)
            return list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError, MemoryError, Refusal):
        return []


def _taken_from(module: str, code: str) -> set[str]:
    nodes = _nodes(code)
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
