"""A loop's running totals, which stay empty for as long as no batch counts."""

from __future__ import annotations

import ast
from typing import Any

import libcst as cst

from .script import Script
from .syntax import assigned, callee, find, names, spelled, text


def trackers(function: ast.FunctionDef) -> dict[str, str]:
    """The variables that start as an empty tracker, each with the call that makes it."""
    return {
        assigned(node): text(node.value)
        for node in find(function, ast.Assign)
        if assigned(node) and _is_tracker(node.value)
    }


def summed_infos(
    function: ast.FunctionDef, loop: Any, line: list[ast.stmt]
) -> dict[str, dict[str, str]]:
    """Each variable that these statements of a loop add to trackers, with those trackers."""
    fresh = set(map(assigned, [s for s in find(loop, ast.Assign) if _is_tracker(s.value)]))
    everything = trackers(function)
    found: dict[str, dict[str, str]] = {}
    for node in (s for part in line for s in find(part, ast.Assign, ast.AugAssign)):
        total = assigned(node) or text(getattr(node, "target", node))
        if total in everything and (total in names(node.value) or not assigned(node)):
            for name in sorted(names(node.value) - (set(everything) - fresh) - {total}):
                found.setdefault(name, {})[total] = everything[total]
    return found


def _is_tracker(value: Any) -> bool:
    return callee(value).endswith("Tracker") and not value.args


def protect_divisions(script: Script, function: ast.FunctionDef, *also: str) -> bool:
    """Make ``a / total["frames"]`` infinite, so never a new best, when there are no frames.

    The same goes for ``loss_value = total["loss"]``.
    """
    totals, changed = {*trackers(function), *also}, False
    for division in find(function, ast.BinOp):
        count = division.right
        holder = count.value if isinstance(count, ast.Subscript) else count
        if not isinstance(division.op, ast.Div) or text(holder) not in totals:
            continue
        tests = [up.test for up in script.ancestors(division) if hasattr(up, "test")]
        if any(text(count) in text(test) for test in tests):
            continue
        script.edit(division, _protector(script, division))
        changed = True
    for node in find(function, ast.Assign):
        whole = isinstance(node.value, ast.Subscript) and text(node.value.value) in totals
        if whole and "loss" in assigned(node):
            # Indexing would add the key, and icefall cannot print a loss without frames.
            loss = f"{spelled(node.value.value)}.get({spelled(node.value.slice)})"
            script.rewrite(node, f'{assigned(node)} = {loss} or float("inf")')
            changed = True
    return changed


def _protector(script: Script, division: ast.BinOp) -> Any:
    whole = script.enclosing(division, ast.stmt)
    alone = script.parent(division) is whole
    in_string = script.enclosing(division, ast.JoinedStr) is not None

    def protect(old: cst.BinaryOperation) -> cst.BaseExpression:
        count = script.module.code_for_node(old.right)
        mark = "'" if in_string and '"' not in count else '"'
        code = f"_ if {count} else float({mark}inf{mark})"
        return cst.parse_expression(code if alone else f"({code})").with_changes(body=old)

    return protect
