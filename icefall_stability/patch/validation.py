"""Guarded validation: one NaN dev cut otherwise makes icefall's validation loss look better."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from typing import Any

import libcst as cst

from .guard_setup import callers, pass_down
from .level_edit import LevelEdit
from .loss_fn import Forward, loader_of, loss_function, read_forward
from .running_totals import protect_divisions, trackers
from .syntax import (
    BLANK,
    Refusal,
    callee,
    calls,
    find,
    names,
    quote,
    statement,
    text,
    unused_name,
    uses,
)


def guard_validation(edit: LevelEdit, have_guard: Collection[str], guard: str) -> None:
    """Rewrite each validation function that the functions with a guard call."""
    script = edit.script
    wanted = {
        callee(call)
        for function in script.functions
        if function.name in have_guard
        for call in find(function, ast.Call)
        if re.search("validat", callee(call)) and isinstance(call.func, ast.Name)
    }
    for name in sorted(wanted):
        try:
            _rewrite(edit, name, have_guard, guard)
        except Refusal as reason:
            edit.script.discard_edits()
            edit.note(
                f"Left to do: {name}() is not guarded, as {reason}. In place of its loop write\n"
                f"    tot_loss = {guard}.validate(valid_dl, loss_fn) or MetricsTracker()"
            )
        else:
            edit.commit()
            edit.record("validation leaves out bad dev cuts and names them")


def _rewrite(edit: LevelEdit, name: str, have_guard: Collection[str], guard: str) -> None:
    script = edit.script
    function = script.function(name)
    if function is None:
        raise Refusal("it is defined in another file")
    sites = callers(edit, function)
    for call in sites:
        caller = script.enclosing(call, ast.FunctionDef)
        if caller is None or caller.name not in have_guard or not _is_built(caller, guard, call):
            raise Refusal("it is also called where there is no guard")
    loops = find(function, ast.For, ast.While)
    loader = loader_of(loops[0]) if len(loops) == 1 else None
    if loader is None or loops[0].orelse:
        raise Refusal("it is not one loop over a data loader")
    loop = loops[0]
    forward = read_forward(script, loop.body[0], loop)
    total = _total(function, loop, forward)
    for variable in names(loop.target) - {forward.batch}:
        if variable in names(forward.statement):
            raise Refusal(f"its loss needs `{variable}`")
    reduces = [c for c in calls(function, "reduce") if text(c).startswith(f"{total}.reduce(")]
    for variable in sorted(names(loop, context=ast.Store) - {total}):
        for use in uses(function, variable, [loop, *reduces]):
            raise Refusal(f"{quote(script.enclosing(use, ast.stmt))} needs `{variable}`")

    old, loss_fn = script.cst_of(loop), unused_name("loss_fn", function)
    inner = script.cst_of(forward.statement)
    above = [*old.leading_lines, *(line for line in inner.leading_lines if line.comment)]
    above += [cst.EmptyLine(comment=old.body.header.comment)] if old.body.header.comment else []
    comments = script.comments(loop.body[1:]) + [c for c in old.body.footer if c.comment]
    code = f"{total} = {guard}.validate({loader.id}, {loss_fn}) or {total}"
    definition = loss_function(script, forward, loss_fn, keep_context=True, above=above)
    script.replace(loop, definition, statement(code, [BLANK, *comments]))
    for call in reduces:
        script.rewrite(call, f"reduce_metrics({total}, {forward.model})")
    protect_divisions(script, function)
    pass_down(script, function, sites, guard)


def _is_built(caller: ast.FunctionDef, guard: str, call: ast.Call) -> bool:
    built = [use for use in uses(caller, guard) if isinstance(use.ctx, ast.Store)]
    return all(use.lineno < call.lineno for use in built)


def _total(function: ast.FunctionDef, loop: Any, forward: Forward) -> str:
    """The tracker that the loop sums into, which must be all that it does."""
    rest = [text(s) for s in loop.body[1:] if not _asserts_no_grad(s, forward)]
    for total in trackers(function):
        sums = [f"{total} = {total} + {forward.info}", f"{total} += {forward.info}"]
        earlier = [use for use in uses(function, total) if use.lineno < loop.lineno]
        if len(rest) == 1 and rest[0] in sums and len(earlier) == 1:
            return total
    raise Refusal("its loop does more than sum a MetricsTracker")


def _asserts_no_grad(node: ast.stmt, forward: Forward) -> bool:
    flag = f"{forward.loss}.requires_grad"
    return text(node) in (f"assert {flag} is False", f"assert not {flag}")
