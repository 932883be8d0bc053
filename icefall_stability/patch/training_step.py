"""Recognise a training step, and make sure that the guard can do all that it does."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from typing import Any

from .loss_fn import Forward, read_forward
from .plain_form import deepspeed_switch, holds, plain_backward
from .script import Script
from .syntax import (
    JUMPS,
    Refusal,
    assigned,
    callee,
    calls,
    changed,
    find,
    is_pure,
    names,
    quote,
    receiver,
    text,
)

_UPDATES = {"step", "step_batch", "update", "zero_grad", "unscale_", "clip_grad_norm_"}
_COUNT = "params.batch_idx_train += 1"


@dataclass
class Gate:
    """The ``if`` under which a script that accumulates gradients updates."""

    statement: ast.If
    conditions: list[ast.expr]
    """Its test, and those of the ``if`` statements that are all of its body."""
    body: list[ast.stmt]


@dataclass
class TrainingStep:
    """The parts of a step. Variables go by the names that they have in ``function``."""

    function: ast.FunctionDef
    loop: Any
    forward: Forward
    optimizer: str = ""
    scheduler: str = ""
    steps_scheduler_itself: bool = False
    """The script steps the scheduler in a way of its own, and goes on doing so."""
    scaler: str = ""
    clip_norm: ast.expr | None = None
    norm: str = ""
    """The variable that gets the gradient's norm."""
    wrapper: ast.Try | None = None
    """A ``try`` around the backward pass alone."""
    gate: Gate | None = None
    deepspeed: list[ast.stmt] = field(default_factory=list)
    """The branch that runs in place of this step, without a guard."""
    guarded_if: ast.expr | None = None
    """With such a branch: the condition under which this step runs."""
    taken_over: list[ast.stmt] = field(default_factory=list)
    """Statements that ``guard.step`` does instead."""
    hoisted: list[ast.stmt] = field(default_factory=list)
    """Statements that must still come before the update."""
    discards: list[ast.stmt] = field(default_factory=list)
    """``zero_grad()`` outside the loop, which drops an unfinished accumulation."""
    order: list[str] = field(default_factory=list)
    """What ``taken_over`` does, in the script's order."""

    @property
    def counts_late(self) -> bool:
        """Whether ``batch_idx_train`` is raised between the forward pass and the update."""
        return _COUNT in map(text, self.hoisted)


def read_step(script: Script) -> TrainingStep:
    """Raises :class:`Refusal` unless every statement of the step is understood."""
    call: Any = plain_backward(script)
    backward, loss, scaler = script.parent(call), call.func.value, ""
    if callee(loss) == "scale" and len(loss.args) == 1:
        scaler, loss = receiver(loss), loss.args[0]
    if call.args or call.keywords or not isinstance(backward, ast.Expr):
        raise Refusal(f"{quote(call)} is not a plain backward pass")
    function = script.enclosing(call, ast.FunctionDef)
    loop = script.enclosing(call, ast.For, ast.While)
    outer = script.parent(backward)
    wrapper = outer if isinstance(outer, ast.Try) and outer.body == [backward] else None
    block = script.block(wrapper or backward)
    if not changed(*block) & names(loss):
        around = script.parent(wrapper or backward)
        raise Refusal(f"its backward pass alone runs under {quote(around)}")

    deepspeed, guarded_if = [], None
    if switch := deepspeed_switch(script):
        first = holds(switch.body, call)
        deepspeed = switch.orelse if first else switch.body
        guarded_if = switch.test if first else ast.UnaryOp(ast.Not(), switch.test)
    forward = read_forward(script, loop, wrapper or backward, loss, deepspeed)
    step = TrainingStep(function, loop, forward, scaler=scaler, wrapper=wrapper)
    step.deepspeed, step.guarded_if = deepspeed, guarded_if
    _check_surroundings(script, step, backward)
    _read_update(step, block, wrapper or backward)
    _check_rest(script, step)
    _check_order(step)
    return step


def _check_surroundings(script: Script, step: TrainingStep, backward: ast.stmt) -> None:
    for up in script.ancestors(backward):
        if up is step.loop:
            return
        if isinstance(up, ast.If):
            continue
        if not isinstance(up, ast.Try):
            raise Refusal(f"the step runs under {quote(up)}")
        for handler in up.handlers:
            if not isinstance(handler.body[-1], ast.Raise) or find(handler, *JUMPS[:3]):
                raise Refusal(f"its {quote(handler)} could swallow the guard's stop")
        if up is step.wrapper and (up.orelse or up.finalbody):
            raise Refusal("the `try` around its backward pass has an `else` or a `finally`")


def _read_update(step: TrainingStep, block: list[ast.stmt], backward: ast.stmt) -> None:
    steps = [
        c for s in block for c in calls(s, "step") if receiver(c) == step.scaler or not step.scaler
    ]
    if not steps:
        raise Refusal("no optimizer step follows its backward pass")
    first = steps[0]
    step.optimizer = "".join(map(text, first.args)) if step.scaler else receiver(first)
    if not step.optimizer.isidentifier() or first.keywords:
        raise Refusal(f"{quote(first)} is not a plain optimizer step")

    step.gate = _find_gate(step, block, first)
    line = [node for node in block if node not in step.forward.moved or node is step.forward.anchor]
    if step.gate:
        at = line.index(step.gate.statement)
        line[at : at + 1] = step.gate.body
    roles = {node: "backward" if node is backward else _role(step, node) for node in line}
    if step.gate:
        for node in line:
            if roles[node] not in ("", "backward", "step_batch") and node not in step.gate.body:
                raise Refusal(f"{quote(node)} runs at every batch, and the optimizer does not")
    start = line.index(step.forward.anchor)
    end = max(i for i, node in enumerate(line) if roles[node])
    for index, node in enumerate(line):
        updated = "step" in step.order
        if updated and roles[node] in ("", "step_batch") and _steps_scheduler(step, node):
            step.steps_scheduler_itself = True
        elif roles[node]:
            step.order += roles[node].split()
            step.taken_over.append(node)
        elif not start < index < end:
            continue
        elif not updated and (text(node) == _COUNT or _sets_epoch(step, node)):
            step.hoisted.append(node)
        elif not _can_follow(step, node):
            raise Refusal(f"{quote(node)} stands between the forward pass and the update's end")


def _find_gate(step: TrainingStep, block: list[ast.stmt], update: ast.Call) -> Gate | None:
    outer = next(node for node in block if holds([node], update))
    if not isinstance(outer, ast.If) or not holds(outer.body, update):
        return None
    gate = Gate(outer, [outer.test], outer.body)
    while len(gate.body) == 1 and isinstance(inner := gate.body[0], ast.If) and not outer.orelse:
        if inner.orelse:
            break
        gate.conditions.append(inner.test)
        gate.body = inner.body
    earlier = block[block.index(step.forward.anchor) : block.index(outer)]
    by_rank = {step.forward.batch}
    for node in find(step.loop, ast.Assign, ast.AugAssign):
        by_rank |= changed(node) if names(node.value) & by_rank else set()
    for test in gate.conditions:
        if names(test) & by_rank or not is_pure(test):
            raise Refusal(f"{quote(outer)} may not update at the same batches on every rank")
        if names(test) & changed(*earlier):
            raise Refusal(f"{quote(outer)} cannot be decided before the forward pass")
    return gate


def _check_rest(script: Script, step: TrainingStep) -> None:
    """Nothing else in the function may take part in the update."""
    owned = {step.optimizer, step.scheduler} - {""}
    if step.gate:
        zero = f"{step.optimizer}.zero_grad("
        drops = [node for node in find(step.function, ast.Expr) if text(node).startswith(zero)]
        step.discards = [node for node in drops if not holds([step.loop], node)]
    known = [*step.taken_over, *step.deepspeed, *step.discards]
    for call in find(step.function if step.gate else step.loop, ast.Call):
        foreign = callee(call) in _UPDATES and (receiver(call) in owned or "step" in callee(call))
        ends_step = step.scaler and text(call) == f"{step.scaler}.update()"
        kept = step.steps_scheduler_itself and receiver(call) == step.scheduler
        if (foreign or ends_step) and not (kept or holds(known, call)):
            up = script.enclosing(call, ast.stmt)
            raise Refusal(f"{quote(up)} is not a plain part of the update")
    if step.steps_scheduler_itself and {"schedule", "step_batch"} & set(step.order):
        raise Refusal(f"it steps `{step.scheduler}` in two places")
    for node in find(step.function, ast.Attribute, ast.Call):
        if getattr(node, "attr", "") == "grad" or "gradient" in callee(node):
            raise Refusal(f"{quote(node)} needs gradients, which the guard clears")


def _role(step: TrainingStep, node: Any) -> str:
    """Which part of ``guard.step`` a statement is, if any."""
    if isinstance(node, ast.If) and not node.orelse and is_pure(node.test):
        roles = " ".join(_role(step, part) for part in node.body)
        if roles in ("unscale clip", "clip") and step.clip_norm and not step.norm:
            step.clip_norm = ast.IfExp(node.test, step.clip_norm, ast.Constant(None))
            return roles
    call, code = getattr(node, "value", None), text(node)
    if not isinstance(call, ast.Call):
        return ""
    optimizer, scaler = step.optimizer, step.scaler
    known = {
        f"{scaler}.step({optimizer})" if scaler else f"{optimizer}.step()": "step",
        f"{scaler}.update()": "update",
        f"{scaler}.unscale_({optimizer})": "unscale",
        f"{optimizer}.zero_grad()": "zero",
        f"{optimizer}.zero_grad(set_to_none=True)": "zero",
    }
    if code in known:
        return known[code]
    schedule = re.fullmatch(
        r"(\w*sched\w*)\.(step\(\)|step_batch\(params\.batch_idx_train\))", code
    )
    if schedule and step.scheduler in ("", schedule[1]):
        step.scheduler = schedule[1]
        return "schedule" if schedule[2] == "step()" else "step_batch"
    if callee(call) == "clip_grad_norm_" and (isinstance(node, ast.Expr) or assigned(node)):
        given = dict(zip(("parameters", "max_norm", "norm_type"), call.args))
        given.update({keyword.arg or "": keyword.value for keyword in call.keywords})
        rest = {key: text(value) for key, value in given.items() if key != "max_norm"}
        everything = rest.pop("parameters", "") == f"{step.forward.model}.parameters()"
        if everything and rest in ({}, {"norm_type": "2"}, {"norm_type": "2.0"}):
            step.clip_norm, step.norm = given.get("max_norm"), assigned(node)
            return "clip"
    return ""


def _steps_scheduler(step: TrainingStep, node: ast.stmt) -> bool:
    """Whether a statement steps one scheduler, and calls nothing else of note."""
    called = [call for call in find(node, ast.Call) if callee(call) in ("step", "step_batch")]
    receivers = {receiver(call) for call in called} | ({step.scheduler} - {""})
    if not called or len(receivers) > 1 or not re.fullmatch(r"\w*sched\w*", min(receivers)):
        return False
    step.scheduler = min(receivers)
    return all(call in called or is_pure(call) for call in find(node, ast.Call))


def _sets_epoch(step: TrainingStep, node: Any) -> bool:
    """Eden's rate depends on the batch and the epoch, whichever is set first."""
    computed = names(*find(step.loop, ast.Assign), context=ast.Store)
    plain = isinstance(node, ast.If) and not node.orelse and is_pure(node.test)
    called = {callee(getattr(part, "value", None)) for part in (node.body if plain else [node])}
    return called == {"step_epoch"} and not names(node) & computed


def _can_follow(step: TrainingStep, node: Any) -> bool:
    """Whether a statement does the same after the update as before it."""
    if isinstance(node, ast.If):
        parts = [ast.Expr(node.test), *node.body, *node.orelse]
        return all(_can_follow(step, part) for part in parts)
    if not isinstance(node, (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr)):
        return False
    if callee(node.value) == "set_batch_count":  # read by the next forward pass only
        return "backward" in step.order
    live = {step.forward.model, step.optimizer, step.scheduler or "scheduler", step.scaler}
    stores = [n for n in find(node, ast.Attribute) if isinstance(n.ctx, ast.Store)]
    return is_pure(node) and not stores and not names(node) & live


def _check_order(step: TrainingStep) -> None:
    order = " ".join(step.order)
    middle = "backward( step_batch)?{clip}( step_batch)? step"
    if step.scaler:
        middle = middle.format(clip="( unscale( clip)?)?")
    else:
        middle = middle.format(clip="( clip)?")
    ending = sorted(order.partition(" step ")[2].split())
    expected = re.match(rf"(zero )?{middle}( |$)", order)
    if "step" not in step.order:
        raise Refusal("its optimizer step is not a plain statement of the update")
    complete = "zero" in step.order and ("update" in ending) == bool(step.scaler)
    once = all(step.order.count(role) == 1 for role in step.order if role != "zero")
    if not (expected and complete and once and set(ending) <= {"schedule", "update", "zero"}):
        listed = ", ".join(quote(node) for node in step.taken_over)
        raise Refusal(f"its update ({listed}) differs from the guard's")
    if "step_batch" in step.order:
        counts = [s for s in find(step.loop, ast.stmt) if text(s) == _COUNT]
        scheduled = next(s for s in step.taken_over if calls(s, "step_batch"))
        if len(counts) != 1 or counts[0].lineno > scheduled.lineno:
            raise Refusal("it does not count `params.batch_idx_train` before it sets the rate")
