"""Bring a training step to the plain form: forward, backward and update, in one block."""

from __future__ import annotations

import ast
import re
from typing import Any

import libcst as cst

from .level_edit import LevelEdit
from .script import Script
from .syntax import (
    BLANK,
    OutOfReach,
    Refusal,
    callee,
    calls,
    changed,
    is_autocast,
    names,
    negation,
    quote,
    receiver,
    spelled,
    statement,
    text,
)

_TESTS_FINITENESS = re.compile(r"finite|(\b|_|is)(inf|nan)(\b|_)", re.IGNORECASE)


def backward_passes(script: Script) -> list[ast.Call]:
    """The ``backward`` calls in training loops: not those of the start-up scan or a self-test."""
    found: list[Any] = [node for node in script.nodes if callee(node) == "backward"]
    return [
        call
        for call in found
        if script.enclosing(call, ast.For, ast.While)
        and (function := script.enclosing(call, ast.FunctionDef))
        and not calls(function, "find_pessimistic_batches")
        and not function.name.lstrip("_").startswith("test")
    ]


def plain_backward(script: Script) -> ast.Call:
    """The one backward pass that is not DeepSpeed's ``model.backward(loss)``."""
    plain = [call for call in backward_passes(script) if not _is_deepspeeds(call)]
    if not plain:
        raise OutOfReach("DeepSpeed owns its backward pass and its update")
    if len(plain) > 1:
        function = script.enclosing(plain[0], ast.FunctionDef)
        stepped = [text(call) for call in calls(function, "step") if "optim" in text(call)]
        if len(set(stepped)) > 1:
            raise OutOfReach("it has two losses and two optimizers, as a GAN does; a guard has one")
        raise Refusal(f"it has more than one backward pass, {' and '.join(map(quote, plain))}")
    return plain[0]


def deepspeed_switch(script: Script) -> ast.If | None:
    """The ``if`` that has DeepSpeed's backward pass on one side and the plain one on the other."""
    theirs = [call for call in backward_passes(script) if _is_deepspeeds(call)]
    if not theirs:
        return None
    plain = plain_backward(script)
    for up in script.ancestors(plain):
        if isinstance(up, ast.If):
            other = up.orelse if holds(up.body, plain) else up.body
            if all(holds(other, call) for call in theirs):
                return up
    raise Refusal(f"no `if` chooses between {quote(theirs[0])} and {quote(plain)}")


def holds(block: list[ast.stmt], node: ast.AST) -> bool:
    return any(node in ast.walk(part) for part in block)


def make_plain(edit: LevelEdit) -> None:
    """Apply each rewrite that the step needs. None of them changes a healthy run."""
    for rewrite in (_end_autocast_early, _part_from_deepspeed, _fold_finite_test):
        rewrite(edit, plain_backward(edit.script))
        edit.commit()


def _is_deepspeeds(call: ast.Call) -> bool:
    return bool(re.search("model|engine", receiver(call)) and call.args)


def _end_autocast_early(edit: LevelEdit, backward: ast.Call) -> None:
    """Move the backward pass, and all that follows it, out of the autocast."""
    script = edit.script
    context = script.enclosing(backward, ast.With)
    if context is None or not is_autocast(context):
        return
    end = next(i for i, node in enumerate(context.body) if holds([node], backward))
    lines = [script.cst_of(node) for node in context.body]
    old = script.cst_of(context)
    if end:
        shorter = old.with_changes(body=old.body.with_changes(body=lines[:end]))
        script.replace(context, shorter, *lines[end:])


def _part_from_deepspeed(edit: LevelEdit, backward: ast.Call) -> None:
    """Give each side of the switch a forward pass of its own, so that one can be guarded."""
    script = edit.script
    switch = deepspeed_switch(script)
    if switch is None:
        return
    edit.record("DeepSpeed's branch stays as it is, and runs without a guard")
    earlier = script.block(switch)[: script.block(switch).index(switch)]
    first = next((i for i, s in enumerate(earlier) if changed(s) & names(backward)), len(earlier))
    shared = [script.cst_of(node) for node in earlier[first:]]
    if not shared:
        return
    old = script.cst_of(switch)
    if not isinstance(old.orelse, cst.Else):
        raise Refusal(f"{quote(switch)} has more than two branches")
    above = shared[0].leading_lines
    shared[0] = shared[0].with_changes(leading_lines=[])

    def with_forward(side: Any, comments: Any = ()) -> Any:
        head, *rest = side.body.body
        head = head.with_changes(leading_lines=[BLANK, *comments, *head.leading_lines])
        return side.with_changes(
            body=side.body.with_changes(body=[*(line.deep_clone() for line in shared), head, *rest])
        )

    comments = [line for line in old.leading_lines if line.comment]
    new = with_forward(old, comments).with_changes(orelse=with_forward(old.orelse))
    script.replace(switch, new.with_changes(leading_lines=above))
    for node in earlier[first:]:
        script.replace(node)


def _fold_finite_test(edit: LevelEdit, backward: ast.Call) -> None:
    """Where the script skips a batch whose loss is not finite, let the guard see that loss."""
    script = edit.script
    home = script.enclosing(backward, ast.stmt)
    around = script.parent(home)
    earlier = script.block(home)[: script.block(home).index(home)]
    skips = [s for s in earlier if isinstance(s, ast.If) and isinstance(s.body[-1], ast.Continue)]
    for branch in (*skips, around):
        if not (isinstance(branch, ast.If) and _TESTS_FINITENESS.search(text(branch.test))):
            continue
        on_true = holds(branch.body, backward)
        good, bad = (branch.body, branch.orelse) if on_true else (branch.orelse, branch.body)
        results = changed(*(s for s in script.block(branch) if s.lineno < branch.lineno)) - {
            "params"
        }
        losses = sorted(results & names(backward))
        logs = [s for s in bad if not isinstance(s, ast.Continue) and not calls(s, "zero_grad")]
        only_logs = all(isinstance(s, ast.Expr) for s in logs)
        if len(losses) != 1 or not only_logs or not results & names(branch.test):
            continue
        failed = negation(branch.test) if on_true else spelled(branch.test)
        spoil = statement(f'{losses[0]} = {losses[0]} * float("nan")  # the guard finds the cut')
        body = cst.IndentedBlock([*map(script.cst_of, logs), spoil])
        comments = [line for line in script.cst_of(branch).leading_lines if line.comment]
        kept = [script.cst_of(node) for node in good]
        if kept:
            kept[0] = kept[0].with_changes(leading_lines=[*comments, *kept[0].leading_lines])
        test = statement(f"if {failed}: ...", [] if kept else comments).with_changes(body=body)
        script.replace(branch, test, *kept)
        edit.record(f"where {quote(branch)} skipped a whole batch, the guard drops the bad cut")
        return
