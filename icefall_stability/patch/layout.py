"""Break the lines that an edit has made too long, as black would."""

from __future__ import annotations

import ast
import contextlib
from typing import Any

from .script import Script
from .syntax import WIDTH, Refusal, text

_INDENT = "    "


def wrap_long_lines(before: Script, after: Script) -> Script:
    """A statement stays as it is if wrapping would lose a comment or change its meaning."""
    old, lines = set(before.code.splitlines()), after.code.split("\n")
    for node in after.nodes:
        if not isinstance(node, (ast.Assign, ast.Return, ast.Expr)) or node.value is None:
            continue
        own = [line.rstrip("\r") for line in lines[node.lineno - 1 : node.end_lineno]]
        if all(len(line) <= WIDTH or line in old for line in own) or "#" in "".join(own):
            continue
        with contextlib.suppress(Refusal, SyntaxError):
            head = "return " if isinstance(node, ast.Return) else ""
            head += "".join(f"{_flat(lines, name)} = " for name in getattr(node, "targets", ()))
            code = "\n".join(_wrap(lines, head, node.value, "", WIDTH - node.col_offset))
            if text(ast.parse(code)) == text(node):  # a part may have needed its parentheses
                after.rewrite(node, code)
    return after.edited()


def _wrap(source: list[str], head: str, node: ast.expr, tail: str, room: int) -> list[str]:
    """An expression between head and tail: on one line, on three, or with a line for each part."""
    line, inner = head + _flat(source, node) + tail, room - len(_INDENT)
    parts = _parts(node)
    if len(line) <= room or not parts:
        return [line]
    if isinstance(node, ast.Call):
        opening, comma, body = f"{_flat(source, node.func)}(", ",", [_arguments(source, node)]
    else:
        opening, comma, body = "(", "", [_flat(source, node)]
    if len(body[0]) > inner:
        body = [new for word, part in parts for new in _wrap(source, word, part, comma, inner)]
    return [head + opening, *(_INDENT + line for line in body), ")" + tail]


def _parts(node: Any) -> list[tuple[str, ast.expr]]:
    """Where an expression can be broken: each part, with the words that come before it."""
    if isinstance(node, ast.Call):
        named = [(f"{word.arg}=" if word.arg else "**", word.value) for word in node.keywords]
        return [("", argument) for argument in node.args] + named
    if isinstance(node, ast.IfExp):
        return [("", node.body), ("if ", node.test), ("else ", node.orelse)]
    if isinstance(node, ast.BoolOp):
        word = "and " if isinstance(node.op, ast.And) else "or "
        return [(word if i else "", value) for i, value in enumerate(node.values)]
    return []


def _arguments(source: list[str], call: ast.Call) -> str:
    return ", ".join(word + _flat(source, part) for word, part in _parts(call))


def _flat(source: list[str], node: ast.expr) -> str:
    """The expression on one line, with each part as it was typed."""
    if isinstance(node, ast.Call):
        return f"{_flat(source, node.func)}({_arguments(source, node)})"
    if node.lineno != node.end_lineno:
        raise Refusal("a part has line breaks of its own")
    return source[node.lineno - 1].encode()[node.col_offset : node.end_col_offset].decode()
