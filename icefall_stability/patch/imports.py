"""Bring a script's imports in line with an edit, in the order and layout of isort."""

from __future__ import annotations

import ast
from collections.abc import Collection
from typing import Any

from .script import Script
from .syntax import WIDTH, Refusal, blank_lines, statement, text

PACKAGE = "icefall_stability"
ERROR_HELPER = "raise_grad_scale_is_too_small_error"

_PUBLIC_NAMES = {"Guard", "GuardConfig", "StableBucketingSampler", "check_grad_scale"}
_PUBLIC_NAMES |= {ERROR_HELPER, "forwarding_signals", "guarded_scan", "reduce_metrics"}


def package_names(script: Script) -> set[str]:
    """The names that the script takes from this package, in either form of import."""
    found = set()
    for node in script.nodes:
        if isinstance(node, ast.ImportFrom) and _module(node).split(".")[0] == PACKAGE:
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == PACKAGE:
            found.add(node.attr)
    return found


def update_imports(before: Script, after: Script, exported: Collection[str]) -> Script:
    """Import what an edit has begun to use, and drop what it no longer does.

    Args:
      exported: Names that other scripts import from this one, and so must stay.
    """
    old, new = _mentions(before), _mentions(after)
    needed = {name for name in _PUBLIC_NAMES if new.count(name) > old.count(name)}
    stale = set(old) - set(new) - set(exported)
    if ERROR_HELPER in new and _passes_params(after):
        needed.add(ERROR_HELPER)  # the drop-in takes over from icefall's helper
    imports = [node for node in _header(after) if isinstance(node, ast.ImportFrom)]
    for node in imports:
        if _module(node).split(".")[0] == PACKAGE:
            needed -= {text(alias) for alias in node.names}
        elif ERROR_HELPER in needed and ERROR_HELPER in map(text, node.names):
            stale.add(ERROR_HELPER)
    if clash := needed & (_bound(after) - package_names(after) - stale):
        raise Refusal(f"the script has a `{min(clash)}` of its own")

    for node in imports:
        if node.module != PACKAGE:
            _prune(after, node, stale)
    after = after.edited()
    if needed:
        _add(after, needed)
    return after.edited()


def _header(script: Script) -> list[Any]:
    """The imports above the first function or class."""
    found = []
    for node in script.tree.body:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            break
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            found.append(node)
    return found


def _module(node: Any) -> str:
    if isinstance(node, ast.Import):
        return node.names[0].name
    return "." * node.level + (node.module or "")


def _mentions(script: Script) -> list[str]:
    return [node.id for node in script.nodes if isinstance(node, ast.Name)]


def _passes_params(script: Script) -> bool:
    return any(
        isinstance(node, ast.Call)
        and getattr(node.func, "id", "") == ERROR_HELPER
        and any(keyword.arg == "params" for keyword in node.keywords)
        for node in script.nodes
    )


def _bound(script: Script) -> set[str]:
    found = set()
    for node in script.nodes:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            found.add(node.name)
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            found.add(node.id)
    return found


def _add(script: Script, names: set[str]) -> None:
    header = _header(script)
    if not header:
        raise Refusal("it has no imports at its top to add ours to")
    for node in header:
        if getattr(node, "module", "") == PACKAGE and text(node.names[0]) != "*":
            _set_names(script, node, sorted(names | {text(alias) for alias in node.names}))
            return
    new = statement(_import_code(script, PACKAGE, sorted(names)))
    modules = [_module(node).split(".")[0] for node in header]
    # The third-party imports begin no later than the first of these.
    start = next((i for i, name in enumerate(modules) if name in ("k2", "lhotse", "torch")), None)
    following = None if start is None else next(filter(_sorts_after_ours, header[start:]), None)
    if following is None:
        script.replace(header[-1], script.cst_of(header[-1]), new)
    elif following is header[start or 0]:  # ours opens the section, below its blank line
        line = script.cst_of(following)
        blank = blank_lines(line)
        line = line.with_changes(leading_lines=line.leading_lines[len(blank) :])
        script.replace(following, *blank, new, line)
    else:
        script.insert_before(following, new)


def _sorts_after_ours(node: Any) -> bool:
    """isort puts plain imports first, and icefall's own in a later section."""
    module = _module(node).lower()
    later_section = module.split(".")[0] in ("icefall", "")
    return later_section or (isinstance(node, ast.ImportFrom) and module > PACKAGE)


def _import_code(script: Script, module: str, names: list[str]) -> str:
    line = f"from {module} import {', '.join(names)}"
    if len(line) <= WIDTH:
        return line
    indent = script.module.default_indent
    return f"from {module} import (\n" + "".join(f"{indent}{name},\n" for name in names) + ")"


def _set_names(script: Script, node: ast.ImportFrom, names: list[str]) -> None:
    code = _import_code(script, _module(node), names)
    above = script.cst_of(node).leading_lines
    within = script.comments([node])[sum(bool(line.comment) for line in above) :]
    first, newline, rest = code.partition("\n")
    remarks = "".join(f"  {line.comment.value}" for line in within if line.comment)
    script.replace(node, statement(first + remarks + newline + rest, above))


def _prune(script: Script, node: ast.ImportFrom, stale: Collection[str]) -> None:
    kept = [text(alias) for alias in node.names if (alias.asname or alias.name) not in stale]
    if len(kept) == len(node.names):
        return
    if kept:
        _set_names(script, node, kept)
        return
    body = script.tree.body
    script.replace(node)
    above = script.cst_of(node).leading_lines
    following = body[body.index(node) + 1]
    if above and isinstance(following, (ast.Import, ast.ImportFrom)):
        line = script.cst_of(following)
        script.replace(following, line.with_changes(leading_lines=line.leading_lines or above))
