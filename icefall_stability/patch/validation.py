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
from .running_totals import protect_divisions, summed_infos
from .script import Script
from .syntax import (
    BLANK,
    Refusal,
    assigned,
    callee,
    calls,
    changed,
    find,
    is_pure,
    names,
    negation,
    parameters,
    quote,
    statement,
    text,
    unused_name,
    uses,
    variables,
    with_keyword,
)

_BY_HAND = """ In place of its loop write
    tot_loss = {}.validate(valid_dl, loss_fn) or MetricsTracker()"""


def guard_validation(
    edit: LevelEdit, have_guard: Collection[str], guard: str, optional: bool
) -> None:
    """Rewrite each validation function that the functions with a guard call.

    Args:
      optional: The guard is None in some runs.
    """
    wanted = {
        callee(call)
        for function in edit.script.functions
        if function.name in have_guard
        for call in find(function, ast.Call)
        if re.search("validat", callee(call)) and isinstance(call.func, ast.Name)
    }
    for name in sorted(wanted):
        script = edit.script
        sites = [
            call
            for call in calls(script.tree, name)
            if _has_guard(script.enclosing(call, ast.FunctionDef), have_guard, guard, call)
        ]
        if not sites or any(guard in names(call) for call in sites):
            continue
        function = script.function(name)
        try:
            if function is None:
                _pass_to_neighbour(edit, name, sites, guard)
            else:
                shared = name in edit.exported or len(callers(script, function)) > len(sites)
                _rewrite(script, function, guard, optional or shared)
                pass_down(script, function, sites, guard, optional or shared)
        except Refusal as reason:
            script.discard_edits()
            by_hand = _BY_HAND.format(guard) if function else ""
            edit.note(f"Left to do: {name}() is not guarded, as {reason}.{by_hand}")
        else:
            edit.commit()
            edit.record("validation leaves out bad dev cuts and names them")


def _has_guard(caller: Any, have_guard: Collection[str], guard: str, call: ast.Call) -> bool:
    if caller is None or caller.name not in have_guard:
        return False
    built = [use for use in uses(caller, guard) if isinstance(use.ctx, ast.Store)]
    return all(use.lineno < call.lineno for use in built)


def _pass_to_neighbour(edit: LevelEdit, name: str, sites: list[ast.Call], guard: str) -> None:
    """The function is imported; the script that defines it may have been patched."""
    imports = find(edit.script.tree, ast.ImportFrom)
    module = next((i.module for i in imports if name in [a.name for a in i.names]), None)
    if module is None:
        raise Refusal("it is defined in another file")
    parameter = edit.guard_parameters.get(f"{module}.{name}")
    if parameter is None:
        raise Refusal(f"it takes no guard; patch {module}.py, and then this script again")
    for call in sites:
        edit.script.edit(call, lambda old: with_keyword(old, parameter, guard))


def _rewrite(script: Script, function: ast.FunctionDef, guard: str, optional: bool) -> None:
    if guard in parameters(function):
        raise Refusal("it takes a guard already")
    loops = [s for s in find(function, ast.For, ast.While) if not script.enclosing(s, ast.For)]
    loader = loader_of(loops[0]) if len(loops) == 1 else None
    if loader is None or loops[0].orelse:
        raise Refusal("it is not one loop over a data loader")
    loop = loops[0]
    total = _total(function, loop)
    reduces = [c for c in calls(function, "reduce") if text(c).startswith(f"{total}.reduce(")]
    unguarded_if = _needs_last_batch(script, function, loop, total, reduces)
    forward = _read_loss(script, function, loop)
    for variable in sorted((names(loop.target) - {forward.batch}) & names(*forward.statements)):
        raise Refusal(f"its loss needs `{variable}`")

    old, loss_fn = script.cst_of(loop), unused_name("loss_fn", function)
    above = [line for line in script.cst_of(forward.anchor).leading_lines if line.comment]
    tests = [*([guard] if optional else []), *map(negation, unguarded_if)]
    above = above if tests else [*old.leading_lines, *above]
    header = f"{loss_fn}({forward.model}, {forward.batch})"
    code = f"{total} = {guard}.validate({loader.id}, {loss_fn}) or {total}"
    new = [loss_function(script, forward, header, True, above), statement(code, [BLANK])]
    if tests or script.block(loop)[0] is loop:  # as black would have it
        new[0] = new[0].with_changes(leading_lines=[BLANK, *above])
    if tests:  # the loop stays for the runs that need it
        stock = cst.Else(cst.IndentedBlock([old.with_changes(leading_lines=[])]))
        choice = statement(f"if {' and '.join(tests)}: ...", old.leading_lines)
        new = [choice.with_changes(body=cst.IndentedBlock(new), orelse=stock)]
    else:
        for node in forward.moved:
            if node in function.body:
                script.replace(node)
    script.replace(loop, *new)
    for call in reduces:
        script.rewrite(call, f"reduce_metrics({total}, {forward.model})")
    protect_divisions(script, function)


def _total(function: ast.FunctionDef, loop: Any) -> str:
    """The tracker that the loop's last statement sums into."""
    for info, totals in summed_infos(function, loop, loop.body[-1:]).items():
        for total in totals:
            earlier = [use for use in uses(function, total) if use.lineno < loop.lineno]
            sums = (f"{total} = {total} + {info}", f"{total} += {info}")
            if text(loop.body[-1]) in sums and len(earlier) == 1:
                return total
    raise Refusal("its loop does not end by summing a MetricsTracker")


def _needs_last_batch(
    script: Script, function: ast.FunctionDef, loop: Any, total: str, reduces: list[ast.Call]
) -> list[ast.expr]:
    """The options, such as ``params.visualize``, under which the loop's results are read later."""
    tests = []
    for variable in sorted(changed(loop) - {total}):
        for use in uses(function, variable, [loop, *reduces]):
            branch = [up for up in script.ancestors(use) if isinstance(up, ast.If)][-1:]
            option = branch and is_pure(branch[0].test) and names(branch[0].test) == {"params"}
            if not option or branch[0].orelse:
                raise Refusal(f"{quote(script.enclosing(use, ast.stmt))} needs `{variable}`")
            tests += [] if branch[0].test in tests else [branch[0].test]
    return tests


def _read_loss(script: Script, function: ast.FunctionDef, loop: Any) -> Forward:
    """The loop must do no more than compute a loss and its info, and sum the info."""
    asserts = [s for s in loop.body if isinstance(s, ast.Assert) and "requires_grad" in text(s)]
    later = [s for s in find(function, ast.stmt) if s.lineno > loop.end_lineno]
    forward = read_forward(
        script, loop, loop.body[-1], _loss(script, loop, asserts), asserts + later
    )
    for node in loop.body[:-1]:
        if node not in forward.statements + asserts:
            raise Refusal(f"{quote(node)} is more than a part of its loss")
    return forward


def _loss(script: Script, loop: Any, asserts: list[ast.Assert]) -> ast.expr:
    """The loop's own loss; or, if it never sums its terms, the sum that training takes of them."""
    for name in (*sorted(names(*asserts)), "loss"):
        if name in changed(loop):
            return ast.Name(name, ast.Load())
    for node in script.nodes:
        if assigned(node) == "loss" and node.value and is_pure(node):
            own = names(node.value) & variables(script.enclosing(node, ast.FunctionDef))
            if own and own <= changed(loop):
                return node.value
    raise Refusal("its loop has no `loss`")
