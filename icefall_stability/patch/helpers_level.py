"""The first level: ``check_grad_scale`` in place of the grad-scale block."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from typing import Any

import libcst as cst

from .imports import ERROR_HELPER, package_names
from .level_edit import LevelEdit
from .script import Script
from .syntax import (
    BLANK,
    JUMPS,
    Refusal,
    assigned,
    blank_lines,
    call_code,
    callee,
    find,
    names,
    quote,
    statement,
    text,
    unused_name,
    uses,
    variables,
)

_READS_SCALE = re.compile(r"(\w+)\.(?:_scale\.item|get_scale)\(\)")

# The (period, limit) pairs under which a block doubles the scale; a period of 1 is "always".
_RULES = {
    frozenset({(1, 8.0), (400, 32.0)}): "standard",
    frozenset({(1, 1.0), (400, 8.0)}): "cautious",
    frozenset({(25, 2.0), (100, 8.0), (400, 32.0)}): "eager",
}

BY_HAND = """\
After the update, in place of the grad-scale block:
    check_grad_scale(scaler, batch_idx, params=params, growth="standard")"""


@dataclass
class _GradScaleBlock:
    """What a grad-scale block does, in the terms of ``check_grad_scale``."""

    scale: str
    scaler: str
    statements: list[ast.stmt]
    index: str = ""
    growth: str = ""
    warns: bool = False
    raises: bool = False
    saves: list[str] = field(default_factory=list)
    flag: str = ""
    on_first_warning: list[ast.stmt] = field(default_factory=list)


def add_helpers(edit: LevelEdit) -> None:
    """Replace each block that follows one of icefall's rules; in others, only the error."""
    script = edit.script
    edit.present = bool(package_names(script) & {"check_grad_scale", ERROR_HELPER})
    for node in script.nodes:
        read = assigned(node) and _READS_SCALE.fullmatch(text(node.value or node))
        function = read and script.enclosing(node, ast.FunctionDef)
        if not read or not function:
            continue
        siblings = script.block(node)
        block = _GradScaleBlock(assigned(node), read[1], [node])
        for other in siblings[siblings.index(node) + 1 :]:
            if not (isinstance(other, ast.If) and block.scale in names(other.test)):
                break
            block.statements.append(other)
        if len(block.statements) == 1:
            continue
        try:
            _read(script, function, block)
        except Refusal as reason:
            _swap_error(edit, function, block)
            edit.note(f"The grad-scale block stays, with its own rule: {reason}.")
        else:
            _replace(script, function, block)
            edit.record(f'check_grad_scale, with this script\'s growth rule ("{block.growth}")')


def _read(script: Script, function: ast.FunctionDef, block: _GradScaleBlock) -> None:
    branch: Any
    for branch in block.statements[1:]:
        test, body = text(branch.test), branch.body
        if branch.orelse:
            raise Refusal(f"{quote(branch)} has an else")
        if test == f"{block.scale} < 0.01" and not block.warns:
            _read_warning(body, block)
        elif test == f"{block.scale} < 1e-05" and not block.raises:
            if not _is_error(body[-1]) or len(body) > 2:
                raise Refusal(f"{quote(branch)} does more than save and raise")
            block.raises = True
            block.saves += [text(save) for save in body[:-1]]
        elif not block.growth and _doubles(body, block):
            _read_growth(script, branch, block)
        else:
            raise Refusal(f"{quote(branch)} is not one of icefall's checks")
    if not (block.growth and block.warns and block.raises):
        raise Refusal("it does not grow the scale, warn and raise, as icefall's do")
    if block.saves:
        save = block.saves[0].partition("(")[0]
        if sorted(block.saves) != [f"{save}()", f"{save}(suffix='-first-warning')"]:
            raise Refusal("it saves the model at other times than icefall does")
    if block.flag:
        others = [script.parent(use) for use in uses(function, block.flag, block.statements)]
        if [text(other) for other in others] != [f"{block.flag} = False"]:
            raise Refusal(f"`{block.flag}` is used outside it")


def _doubles(body: list[ast.stmt], block: _GradScaleBlock) -> bool:
    forms = [f"{block.scaler}.update({block.scale} * {two})" for two in ("2", "2.0")]
    return len(body) == 1 and text(body[0]) in forms


def _terms(test: ast.expr, operator: type) -> list[ast.expr]:
    return test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, operator) else [test]


def _read_growth(script: Script, branch: ast.If, block: _GradScaleBlock) -> None:
    pairs, indexes = set(), set()
    for case in _terms(branch.test, ast.Or):
        terms = sorted(map(text, _terms(case, ast.And)), key=lambda term: "%" in term)
        pattern = rf"{block.scale} < ([\d.]+)(?:;([\w.]+) % (\d+) == 0)?"
        match = re.fullmatch(pattern, ";".join(terms))
        if match is None:
            raise Refusal(f"{quote(branch)} is not one of icefall's growth rules")
        pairs.add((int(match[3] or 1), float(match[1])))
        indexes |= {match[2]} - {None}
    if frozenset(pairs) not in _RULES or len(indexes) != 1:
        raise Refusal(f"{quote(branch)} is not one of icefall's growth rules")
    block.growth, block.index = _RULES[frozenset(pairs)], indexes.pop()
    outer = script.parent(branch)
    inside = isinstance(outer, ast.If) and branch in outer.body
    conditions = map(text, _terms(outer.test, ast.And)) if inside else ()
    if block.growth != "eager" and f"{block.index} % 100 == 0" not in conditions:
        raise Refusal("it does not run every 100 batches")


def _read_warning(body: list[Any], block: _GradScaleBlock) -> None:
    *first, warning = body
    if not text(warning).startswith("logging.warning(f'Grad scale is small") or len(first) > 1:
        raise Refusal("its warning is not icefall's")
    block.warns = True
    if not first:
        return
    once = first[0]
    flag = re.fullmatch(r"not (\w+)", text(once.test)) if isinstance(once, ast.If) else None
    rest = [s for s in once.body if text(s) != f"{flag[1]} = True"] if flag else []
    if not flag or once.orelse or not 0 < len(rest) < len(once.body):
        raise Refusal(f"{quote(once)} is not icefall's first warning")
    block.flag, block.on_first_warning = flag[1], rest[1:]
    block.saves.append(text(rest[0]))
    for extra in block.on_first_warning:
        if find(extra, *JUMPS) or names(extra, context=ast.Store) or block.scale in names(extra):
            raise Refusal(f"{quote(extra)} cannot move into a callback")


def _is_error(node: ast.stmt) -> bool:
    if isinstance(node, ast.Raise):
        return callee(node.exc) == "RuntimeError" and ", exiting" in text(node)
    return isinstance(node, ast.Expr) and callee(node.value) == ERROR_HELPER


def _params(function: ast.FunctionDef) -> list[str]:
    return ["params=params"] if "params" in variables(function) else []


def _replace(script: Script, function: ast.FunctionDef, block: _GradScaleBlock) -> None:
    first, *rest = block.statements
    arguments = [block.scaler, block.index, *_params(function), f'growth="{block.growth}"']
    if block.saves:
        arguments.append(f"save_bad_model={block.saves[0].partition('(')[0]}")
    new, above = [], blank_lines(script.cst_of(first))
    if block.on_first_warning:
        name = unused_name("on_first_warning", function)
        body = cst.IndentedBlock([script.cst_of(s) for s in block.on_first_warning])
        new.append(statement(f"def {name}(): ...", [BLANK]).with_changes(body=body))
        arguments.append(f"on_first_warning={name}")
        above = [BLANK]
    keep = f"{block.scale} = " if _read_later(script, function, block) else ""
    code = call_code(f"{keep}check_grad_scale", arguments)
    script.replace(first, *new, statement(code, above))
    for node in rest:
        script.replace(node)
    for use in uses(function, block.flag, block.statements):
        script.replace(script.parent(use))


def _read_later(script: Script, function: ast.FunctionDef, block: _GradScaleBlock) -> bool:
    """Whether anything reads the block's variable without first assigning it anew."""

    def assigned_above(use: ast.AST) -> bool:
        return any(
            assigned(other) == block.scale and other not in block.statements
            for up in script.ancestors(use)
            if isinstance(up, ast.stmt)
            for other in script.block(up)[: script.block(up).index(up)]
        )

    others = uses(function, block.scale, block.statements)
    return any(isinstance(use.ctx, ast.Load) and not assigned_above(use) for use in others)


def _swap_error(edit: LevelEdit, function: ast.FunctionDef, block: _GradScaleBlock) -> None:
    if edit.present or not _params(function):
        return
    for node in (s for branch in block.statements for s in find(branch, ast.stmt)):
        if _is_error(node):
            code = call_code(ERROR_HELPER, [block.scale, *_params(function)])
            edit.script.rewrite(node, code)
            edit.record("the error for a collapsed scale gives advice for this run")
