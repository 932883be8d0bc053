"""Small questions about ``ast`` nodes, and new libcst nodes."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import Any

import libcst as cst

WIDTH = 88  # icefall's line length
BLANK = cst.EmptyLine(indent=False)
JUMPS = (ast.Continue, ast.Break, ast.Return, ast.Raise, ast.Yield, ast.YieldFrom)
_PURE = {"len", "float", "int", "bool", "min", "max", "sum", "range", "isinstance", "hasattr"}
_PURE |= {"items", "values", "size", "detach", "cpu", "item", "isfinite", "isnan", "isinf"}
_PURE |= {"info", "debug", "warning", "print", "time"}


class Refusal(Exception):
    """The script does something that an edit could not carry over. The message says what."""


class OutOfReach(Refusal):
    """An edit by hand would not fit either."""


def text(node: ast.AST) -> str:
    """The node's source in one normal form, whatever its layout and quotes."""
    return ast.unparse(node)


def spelled(node: ast.AST) -> str:
    """:func:`text` with black's quotes, for writing into a script."""
    return text(node) if '"' in text(node) else text(node).replace("'", '"')


def negation(test: ast.expr) -> str:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return spelled(test.operand)
    return spelled(ast.UnaryOp(ast.Not(), test))


def quote(node: ast.AST) -> str:
    line = text(node).splitlines()[0]
    return f"`{line}`" if len(line) <= 70 else f"`{line[:67]}...`"


def names(*nodes: ast.AST, context: type = ast.expr_context) -> set[str]:
    """The variables in these nodes; ``ast.Load`` or ``ast.Store`` narrows them down."""
    return {
        use.id for node in nodes for use in find(node, ast.Name) if isinstance(use.ctx, context)
    }


def root(node: Any) -> str:
    """The variable at the start of ``a.b[c].d``; else empty."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return getattr(node, "id", "")


def changed(*nodes: ast.AST) -> set[str]:
    """The variables that these nodes assign, or assign an item or an attribute of."""
    parts = [part for node in nodes for part in find(node, ast.Name, ast.Attribute, ast.Subscript)]
    return {root(part) for part in parts if isinstance(part.ctx, ast.Store)}


def is_pure(node: ast.AST) -> bool:
    """Whether it calls only what neither changes training nor depends on autocast."""
    called = map(callee, find(node, ast.Call))
    known = all(name in _PURE or name.endswith("Tracker") for name in called)
    return known and not find(node, ast.MatMult)


def is_autocast(node: Any) -> bool:
    """Whether this is a ``with`` of one autocast and nothing else."""
    items = getattr(node, "items", [])
    return len(items) == 1 and callee(items[0].context_expr).endswith("autocast")


def find(node: ast.AST, *kinds: type) -> list[Any]:
    return [part for part in ast.walk(node) if isinstance(part, kinds)]


def uses(scope: ast.AST, name: str, outside: Iterable[ast.AST] = ()) -> list[ast.Name]:
    """Where ``scope`` mentions a variable, leaving out some of its parts."""
    hidden = {part for node in outside for part in ast.walk(node)}
    return [use for use in find(scope, ast.Name) if use.id == name and use not in hidden]


def callee(node: Any) -> str:
    """The last name of what a call calls: ``step`` for ``a.b.step()``; else empty."""
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "attr", None) or getattr(function, "id", "")


def calls(node: ast.AST, name: str) -> list[ast.Call]:
    return [call for call in find(node, ast.Call) if callee(call) == name]


def receiver(call: Any) -> str:
    """What a method is called on: ``a.b`` for ``a.b.step()``; else empty."""
    function = getattr(call, "func", None)
    return text(function.value) if isinstance(function, ast.Attribute) else ""


def assigned(statement: Any) -> str:
    """The variable in ``x = ...``; else empty."""
    if isinstance(statement, ast.Assign) and len(statement.targets) == 1:
        return getattr(statement.targets[0], "id", "")
    return getattr(statement.target, "id", "") if isinstance(statement, ast.AnnAssign) else ""


def parameters(function: ast.FunctionDef) -> list[str]:
    given = function.args
    return [argument.arg for argument in (*given.posonlyargs, *given.args, *given.kwonlyargs)]


def variables(function: ast.FunctionDef) -> set[str]:
    """A function's parameters and whatever it assigns or defines."""
    defined = {inner.name for inner in find(function, ast.FunctionDef)}
    return names(function, context=ast.Store) | set(parameters(function)) | defined


def unused_name(wanted: str, scope: ast.AST) -> str:
    fields = ("id", "arg", "name", "asname")
    taken = {getattr(node, field, None) for node in ast.walk(scope) for field in fields}
    while wanted in taken:
        wanted = "stability_" + wanted
    return wanted


def statement(code: str, above: Sequence[cst.EmptyLine] = ()) -> Any:
    """Parse one statement. It takes on the line ends and indentation of its new home."""
    return cst.parse_statement(code).with_changes(leading_lines=list(above))


def call_code(head: str, arguments: Sequence[str]) -> str:
    return f"{head}({', '.join(arguments)})"


def blank_lines(node: Any) -> list[cst.EmptyLine]:
    """The blank lines above a libcst statement and its comments."""
    lines = list(node.leading_lines)
    return lines[: next((i for i, line in enumerate(lines) if line.comment), len(lines))]


def with_item(items: Sequence[Any], index: int, new: Any, opening: Any) -> list[Any]:
    """Add an argument or a parameter to a list, on a line of its own if the others have one.

    Args:
      opening: The whitespace after the opening parenthesis.
    """
    items = list(items)
    space: Any = cst.SimpleWhitespace(" ")
    breaks = [
        isinstance(getattr(item.comma, "whitespace_after", None), cst.ParenthesizedWhitespace)
        for item in items[:-1]
    ]
    if isinstance(opening, cst.ParenthesizedWhitespace) and all(breaks):
        space = cst.ParenthesizedWhitespace(indent=opening.indent, last_line=opening.last_line)
    if index < len(items):
        items.insert(index, new.with_changes(comma=cst.Comma(whitespace_after=space)))
        return items
    if not items:
        return [new]
    last = items[-1]
    field = "whitespace_after_arg" if isinstance(last, cst.Arg) else "whitespace_after_param"
    trailing_comma = isinstance(last.comma, cst.Comma)
    own = closing = getattr(last, field)
    if trailing_comma and closing.empty:
        own = closing = last.comma.whitespace_after
    if isinstance(own, cst.ParenthesizedWhitespace):
        if own.first_line.comment or own.empty_lines or not isinstance(space, cst.SimpleWhitespace):
            indent = getattr(opening, "last_line", own.last_line)
            space = own.with_changes(last_line=indent)  # a comment stays with its argument
        closing = cst.ParenthesizedWhitespace(indent=own.indent, last_line=own.last_line)
    items[-1] = last.with_changes(
        comma=cst.Comma(whitespace_after=space), **{field: cst.SimpleWhitespace("")}
    )
    ending = {"comma": cst.Comma(whitespace_after=closing)} if trailing_comma else {field: closing}
    return [*items, new.with_changes(**ending)]


def with_keyword(call: cst.Call, name: str, value: str) -> cst.Call:
    """The call with one more keyword argument."""
    tight = cst.SimpleWhitespace("")
    new = cst.Arg(cst.parse_expression(value), cst.Name(name), cst.AssignEqual(tight, tight))
    arguments = with_item(call.args, len(call.args), new, call.whitespace_before_args)
    return call.with_changes(args=arguments)
