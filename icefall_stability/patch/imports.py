"""Bring a script's imports in line with an edit."""

from __future__ import annotations

import ast
from collections.abc import Collection
from typing import Any

import libcst as cst

from .script import Script
from .syntax import WIDTH, Refusal, statement

PACKAGE = "icefall_stability"
ERROR_HELPER = "raise_grad_scale_is_too_small_error"

_PUBLIC_NAMES = {"Guard", "GuardConfig", "StableBucketingSampler", "check_grad_scale"}
_PUBLIC_NAMES |= {ERROR_HELPER, "forwarding_signals", "guarded_scan", "reduce_metrics"}


def package_names(script: Script) -> set[str]:
    """The names that the script takes from this package, in either form of import."""
    found = set()
    for node in script.nodes:
        if isinstance(node, ast.ImportFrom) and (node.module or "").split(".")[0] == PACKAGE:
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
    imports = [node for node in _header(after) if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if (node.module or "").split(".")[0] == PACKAGE]
    needed -= {alias.name for node in ours for alias in node.names if not alias.asname}
    stale = set(old) - set(new) - set(exported)
    header = _header(after)
    for node in header:
        if isinstance(node, ast.ImportFrom) and node.module == "icefall.err":
            # The drop-in takes over from icefall's helper, also where only an argument is new.
            bound = {alias.asname or alias.name for alias in node.names}
            if ERROR_HELPER in bound - stale and _passes_params(after):
                needed.add(ERROR_HELPER)
                stale.add(ERROR_HELPER)
    clash = needed & (_bound(after) - package_names(after) - stale)
    if clash:
        raise Refusal(f"the script has a `{min(clash)}` of its own")

    for node in header:
        if isinstance(node, ast.ImportFrom) and node.module != PACKAGE:
            _prune(after, node, stale)
    line = next((s for s in header if getattr(s, "module", "") == PACKAGE), None)
    indent = after.module.default_indent
    if needed and line and not any(alias.asname or alias.name == "*" for alias in line.names):
        after.rewrite(line, _import_code(needed | {alias.name for alias in line.names}, indent))
    elif needed:
        if not header:
            raise Refusal("it has no imports at its top to add ours to")
        body = after.tree.body
        after.insert_before(
            body[body.index(header[-1]) + 1], statement(_import_code(needed, indent))
        )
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


def _import_code(wanted: Collection[str], indent: str) -> str:
    line = f"from {PACKAGE} import {', '.join(sorted(wanted))}"
    if len(line) <= WIDTH:
        return line
    return f"from {PACKAGE} import (\n" + "".join(f"{indent}{n},\n" for n in sorted(wanted)) + ")"


def _prune(script: Script, node: ast.ImportFrom, stale: Collection[str]) -> None:
    kept = [i for i, alias in enumerate(node.names) if (alias.asname or alias.name) not in stale]
    if len(kept) == len(node.names):
        return
    if not kept:
        body = script.tree.body
        script.replace(node)
        above = script.cst_of(node).leading_lines
        following = body[body.index(node) + 1]
        if above and isinstance(following, (ast.Import, ast.ImportFrom)):
            line = script.cst_of(following)
            script.replace(following, line.with_changes(leading_lines=line.leading_lines or above))
        return

    def change(line: cst.ImportFrom) -> cst.ImportFrom:
        aliases: Any = line.names
        left = [aliases[i] for i in kept]
        return line.with_changes(names=[*left[:-1], left[-1].with_changes(comma=aliases[-1].comma)])

    script.edit(node, change)
