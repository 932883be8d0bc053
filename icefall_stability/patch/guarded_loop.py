"""What a script needs around ``guard.step``. Each edit is made only where it is missing."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from functools import partial
from typing import Any

import libcst as cst

from .guard_setup import epoch_loop
from .level_edit import LevelEdit
from .loss_fn import loader_of
from .plain_form import holds
from .running_totals import protect_divisions
from .script import Script
from .syntax import (
    BLANK,
    assigned,
    callee,
    calls,
    find,
    names,
    parameters,
    quote,
    receiver,
    root,
    spelled,
    statement,
    text,
)

_IN_AN_EMPTY_BATCH = {"['inputs']", "['supervisions']"} | {
    f"['supervisions']['{key}']" for key in ("text", "cut", "num_frames", "start_frame")
}


@dataclass
class GuardedLoop:
    """A loop that calls ``guard.step(batch, loss_fn)``."""

    guard: str
    optional: bool
    """The guard is None in some runs."""
    batch: str
    call: ast.Call
    loop: Any
    function: ast.FunctionDef
    setup: ast.FunctionDef
    """The function that builds the guard."""

    def if_guarded(self, code: str, otherwise: str) -> str:
        return f"{code} if {self.guard} else {otherwise}" if self.optional else code


def find_guarded_loop(script: Script) -> GuardedLoop | None:
    """None unless the script builds one guard and steps it in one loop."""
    built = [s for s in script.nodes if assigned(s) and callee(s.value) == "Guard"]
    guard = assigned(built[0]) if len(built) == 1 else None
    steps = [call for call in calls(script.tree, "step") if receiver(call) == guard and call.args]
    if guard is None or len(steps) != 1:
        return None
    call, setup = steps[0], script.enclosing(built[0], ast.FunctionDef)
    loop = script.enclosing(call, ast.For, ast.While)
    function = script.enclosing(call, ast.FunctionDef)
    if not (loop and function and setup):
        return None
    optional = any(text(node) == f"{guard} = None" for node in find(setup, ast.Assign))
    return GuardedLoop(guard, optional, text(call.args[0]), call, loop, function, setup)


def complete_loop(edit: LevelEdit) -> None:
    for add in (_wrap_loader, _survive_rejection, _decorate_scan, _finish):
        loop = find_guarded_loop(edit.script)
        assert loop is not None
        add(edit, loop)
        edit.commit()


def _wrap_loader(edit: LevelEdit, found: GuardedLoop) -> None:
    script, guard, loop = edit.script, found.guard, found.loop
    if _takes_batches(found):
        return
    loader = loader_of(loop)
    iterators = [call for call in calls(found.function, "iter") if text(call) == "iter(train_dl)"]
    lookups = _unsafe_lookups(script, found)
    stuck = [node for node in lookups if not assigned(node)]
    if stuck or (loader is None and len(iterators) != 1):
        why = f"{quote(stuck[0])} fails on an empty batch" if stuck else "it draws them by itself"
        edit.note(
            f"Left to do: take the batches from {guard}.batches(train_dl); not done, as {why}."
            " Until then an unreadable cut ends the run, and a resume loses prefetched batches."
        )
        return

    def wrap(source: Any) -> Any:
        if isinstance(source, cst.Name):
            code = found.if_guarded(f"{guard}.batches({source.value})", source.value)
            return cst.parse_expression(code)
        return source.with_deep_changes(source.args[0], value=wrap(source.args[0].value))

    if loader is None:
        script.edit(iterators[0], wrap)
    else:
        script.edit(loop, lambda old: old.with_changes(iter=wrap(old.iter)))
    for node, tests in lookups.items():
        script.edit(node, partial(_or_zero, test=" and ".join(tests)))
    edit.record("guard.batches leaves out unreadable and quarantined cuts")
    if loader is None and len(calls(script.tree, "iter")) > 1:
        edit.note("An unreadable cut in a loader other than train_dl still ends the run.")


def _takes_batches(found: GuardedLoop) -> bool:
    sources = calls(found.function, "batches") + calls(found.setup, "batches")
    return any(receiver(call) == found.guard for call in sources)


def _unsafe_lookups(script: Script, found: GuardedLoop) -> dict[Any, list[str]]:
    """The statements outside ``loss_fn`` that would fail on a batch with no cut left, each with
    the tests that it would need."""
    unsafe: dict[Any, list[str]] = {}
    definitions = find(found.loop, ast.FunctionDef, ast.Lambda)
    for node in find(found.loop, ast.Subscript)[::-1]:
        if root(node) != found.batch or not isinstance(node.slice, ast.Constant):
            continue
        key, holder = node.slice.value, spelled(node.value)
        known = text(node).removeprefix(found.batch) in _IN_AN_EMPTY_BATCH
        known = known or holder.endswith(".shape")
        if not (known or isinstance(node.ctx, ast.Store) or holds(definitions, node)):
            test = (
                f"len({holder})" if isinstance(key, int) else f"{spelled(node.slice)} in {holder}"
            )
            unsafe.setdefault(script.enclosing(node, ast.stmt), []).append(test)
    return unsafe


def _or_zero(old: Any, test: str) -> Any:
    value = cst.parse_expression(f"_ if {test} else 0")
    body = old.value
    if isinstance(body, cst.IfExp) and not body.lpar:
        body = body.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    return old.with_changes(value=value.with_changes(body=body))


def _survive_rejection(edit: LevelEdit, found: GuardedLoop) -> None:
    """What follows the step must work when no batch has counted."""
    script, result = edit.script, assigned(edit.script.parent(found.call))
    infos = [s for s in find(found.loop, ast.Assign) if text(s.value).startswith(f"{result}.info")]
    if (
        protect_divisions(script, found.function, *map(assigned, infos), "batch_size")
        and edit.present
    ):
        edit.record("the log and the totals work when no batch has counted")


def _decorate_scan(edit: LevelEdit, found: GuardedLoop) -> None:
    script = edit.script
    for scan in script.tree.body:
        if not (isinstance(scan, ast.FunctionDef) and calls(scan, "find_pessimistic_batches")):
            continue
        decorated = "guarded_scan" in names(*scan.decorator_list)
        if decorated or not calls(scan, "backward") or scan is found.setup:
            continue
        gives_result = any(node.value for node in find(scan, ast.Return))
        if {"model", "optimizer"} <= set(parameters(scan)) and not gives_result:
            code = "guarded_scan(updates=True)" if calls(scan, "step") else "guarded_scan()"
            script.edit(scan, partial(_decorated, code=code))
            edit.record(f"a bad cut in {scan.name}() is left for the guard to name")
        else:
            edit.note(f"{scan.name}() runs unguarded: a bad cut there still ends the run.")


def _decorated(function: cst.FunctionDef, code: str) -> cst.FunctionDef:
    mark = cst.Decorator(cst.parse_expression(code))
    return function.with_changes(decorators=[*function.decorators, mark])


def _finish(edit: LevelEdit, found: GuardedLoop) -> None:
    script, guard = edit.script, found.guard
    if any(receiver(call) == guard for call in calls(script.tree, "finish")):
        return
    sites = calls(found.setup, found.function.name)
    if found.function is not found.setup and len(sites) != 1:
        edit.note(f"Left to do: call {guard}.finish() after the last epoch.")
        return
    epochs = epoch_loop(script, sites[0] if sites else found.loop)
    code = f"if {guard}:\n    {guard}.finish()" if found.optional else f"{guard}.finish()"
    script.replace(epochs, script.cst_of(epochs), statement(code, [BLANK]))
    edit.record("guard.finish checks the final weights")
