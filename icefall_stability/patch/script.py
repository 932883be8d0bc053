"""A script held twice: as ``ast`` to ask questions, as libcst to edit without losing format."""

from __future__ import annotations

import ast
import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

import libcst as cst

from .syntax import Refusal, quote, text

_Edit = Callable[[Any], Any]
_STATEMENTS = (cst.BaseSmallStatement, cst.BaseCompoundStatement)
_BLOCK_FIELDS = ("body", "handlers", "orelse", "finalbody", "cases")
_EXPRESSIONS = {ast.Call: cst.Call, ast.BinOp: cst.BinaryOperation}


class Script:
    """Edits name ``ast`` nodes, and are collected until :meth:`edited` applies them all."""

    def __init__(self, module: cst.Module) -> None:
        self.module = module
        self.code = module.code
        self.tree = ast.parse(self.code)
        self.nodes: list[Any] = [self.tree]
        self._parents: dict[Any, Any] = {}
        for node in self.nodes:  # grows as it is read
            for child in ast.iter_child_nodes(node):
                if not isinstance(child, ast.expr_context):
                    self._parents[child] = node
                    self.nodes.append(child)
        self.functions = [node for node in self.nodes if isinstance(node, ast.FunctionDef)]
        statements = [node for node in self.nodes if isinstance(node, ast.stmt)]
        statements.sort(key=lambda node: (node.lineno, node.col_offset))
        self._cst_nodes = dict(zip(statements, _statements(module)))
        self.discard_edits()

    def discard_edits(self) -> None:
        self._edits: dict[Any, list[_Edit]] = defaultdict(list)
        self._before: dict[Any, list[Any]] = defaultdict(list)
        self._instead: dict[Any, list[Any]] = {}
        self._edited_expressions: set[tuple[ast.stmt, str]] = set()

    def edited(self) -> Script:
        """A new script with the collected edits; this one, if there are none."""
        if not (self._edits or self._before or self._instead):
            return self
        module = self._rebuild(self.module)
        self.discard_edits()
        return Script(module)

    def parent(self, node: ast.AST) -> Any:
        return self._parents[node]

    def ancestors(self, node: ast.AST) -> Iterator[Any]:
        while node in self._parents:
            node = self._parents[node]
            yield node

    def enclosing(self, node: ast.AST, *kinds: type) -> Any:
        return next((up for up in self.ancestors(node) if isinstance(up, kinds)), None)

    def block(self, statement: ast.AST) -> list[ast.stmt]:
        """The statement and its siblings."""
        blocks = (getattr(self.parent(statement), name, []) for name in _BLOCK_FIELDS)
        return next(block for block in blocks if statement in block)

    def function(self, name: str) -> ast.FunctionDef | None:
        found = [s for s in self.tree.body if isinstance(s, ast.FunctionDef) and s.name == name]
        return found[0] if len(found) == 1 else None

    def cst_of(self, statement: ast.stmt) -> Any:
        """The libcst node; for a simple statement, its whole line. Clone it to use it twice."""
        node, line = self._cst_nodes[statement]
        if line is None:
            return node
        if not isinstance(line, cst.SimpleStatementLine) or len(line.body) > 1:
            raise Refusal(f"{quote(statement)} shares its line with another statement")
        return line

    def replace(self, statement: ast.stmt, *new: Any) -> None:
        """Put libcst statements or comment lines in its place; with none, remove it."""
        self._instead[self.cst_of(statement)] = list(new)

    def insert_before(self, statement: ast.stmt, *new: Any) -> None:
        self._before[self.cst_of(statement)].extend(new)

    def edit(self, node: ast.AST, change: _Edit) -> None:
        """Pass the libcst form of a statement, a call or an operation through ``change``."""
        if isinstance(node, ast.stmt):
            self._edits[self._cst_nodes[node][0]].append(change)
            return
        kind, wanted = _EXPRESSIONS[type(node)], text(node)
        home = self.enclosing(node, ast.stmt)
        if (home, wanted) in self._edited_expressions:
            return  # one edit covers all like expressions of a statement
        self._edited_expressions.add((home, wanted))

        def visit(part: Any) -> Any:
            if isinstance(part, cst.BaseSuite):
                return part
            if isinstance(part, kind) and self._normal_form(part) == wanted:
                return change(part)
            return _map_fields(part, visit)

        self.edit(home, visit)

    def rewrite(self, node: ast.AST, code: str) -> None:
        """Put other code in place of an expression or a simple statement."""
        line: Any = cst.parse_statement(code)
        new = line.body[0] if isinstance(node, ast.stmt) else line.body[0].value
        self.edit(node, lambda _: new)

    def comments(self, statements: Sequence[ast.stmt]) -> list[cst.EmptyLine]:
        """All comments in and above these statements."""
        found: list[cst.EmptyLine] = []

        def visit(part: Any) -> Any:
            if isinstance(part, cst.Comment):
                found.append(cst.EmptyLine(comment=part))
            else:
                for child in part.children:
                    visit(child)

        for statement in statements:
            visit(self.cst_of(statement))
        return found

    def _normal_form(self, expression: Any) -> str:
        return text(ast.parse(f"({self.module.code_for_node(expression)})", mode="eval"))

    def _rebuild(self, node: Any) -> Any:
        changes: dict[str, Any] = {}
        for name in _BLOCK_FIELDS:
            old = getattr(node, name, None)
            if isinstance(node, cst.BaseSmallStatement) or old is None:
                continue
            if isinstance(old, cst.CSTNode):
                changes[name] = self._rebuild(old)
                continue
            changes[name], loose = _attach_comments(
                new
                for item in old
                for new in self._before.get(item, [])
                + (self._instead[item] if item in self._instead else [self._rebuild(item)])
            )
            if loose:
                changes["footer"] = (*loose, *node.footer)
        changes = {name: new for name, new in changes.items() if new != getattr(node, name)}
        new = node.with_changes(**changes) if changes else node
        for change in self._edits.get(node, ()):
            new = change(new)
        return new


def _attach_comments(items: Iterable[Any]) -> tuple[tuple[Any, ...], list[cst.EmptyLine]]:
    """The statements, each with the comment lines before it; and the lines after the last."""
    statements, loose = [], []
    for item in items:
        if isinstance(item, cst.EmptyLine):
            loose.append(item)
        elif loose:
            statements.append(item.with_changes(leading_lines=[*loose, *item.leading_lines]))
            loose = []
        else:
            statements.append(item)
    return tuple(statements), loose


def _statements(node: Any, line: Any = None) -> Iterator[tuple[Any, Any]]:
    """Each statement in source order, and the line that holds it if it is a simple one."""
    if isinstance(node, _STATEMENTS):
        simple = isinstance(node, cst.BaseSmallStatement)
        yield node, line if simple else None
        if simple:
            return
    for name in _BLOCK_FIELDS:
        value = getattr(node, name, None) or ()
        for child in [value] if isinstance(value, cst.CSTNode) else value:
            yield from _statements(child, node)


def _map_fields(node: Any, visit: _Edit) -> Any:
    changes = {}
    for field in dataclasses.fields(node):
        value = getattr(node, field.name)
        if isinstance(value, cst.CSTNode):
            changes[field.name] = visit(value)
        elif isinstance(value, (list, tuple)):
            changes[field.name] = [visit(item) for item in value]
    return node.with_changes(**changes)
