"""Recognise a training step, and make sure that the guard can do all that it does."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass, field
from typing import Any

from .loss_fn import Forward, read_forward
from .script import Script
from .syntax import (
    JUMPS,
    Refusal,
    assigned,
    callee,
    calls,
    find,
    names,
    quote,
    receiver,
    text,
    uses,
)

_PURE = {"len", "float", "int", "min", "max", "info", "debug", "warning", "print", "time"}
_UPDATES = {"step", "step_batch", "update", "zero_grad", "unscale_", "clip_grad_norm_"}


@dataclass
class TrainingStep:
    """The parts of a step. Variables go by the names that they have in ``function``."""

    function: ast.FunctionDef
    loop: Any
    forward: Forward
    optimizer: str = ""
    scheduler: str = ""
    scaler: str = ""
    clip_norm: ast.expr | None = None
    norm: str = ""
    """The variable that gets the gradient's norm."""
    wrapper: ast.Try | None = None
    """A ``try`` around the backward pass alone."""
    taken_over: list[ast.stmt] = field(default_factory=list)
    """Statements that ``guard.step`` does instead."""
    hoisted: list[ast.stmt] = field(default_factory=list)
    """Statements that must still come before the update."""
    order: list[str] = field(default_factory=list)
    """What ``taken_over`` does, in the script's order."""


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


def read_step(script: Script, passes: list[ast.Call]) -> TrainingStep:
    """Raises :class:`Refusal` unless every statement of the step is understood."""
    if len(passes) > 1:
        listed = " and ".join(map(quote, passes))
        raise Refusal(f"it has more than one backward pass, {listed}")
    call = passes[0]
    scaled = re.fullmatch(r"(\w+)\.scale\((\w+)\)\.backward\(\)|(\w+)\.backward\(\)", text(call))
    if scaled is None:
        what = "accumulates gradients" if "accum" in text(call) else "is not a plain backward pass"
        raise Refusal(f"{quote(call)} {what}")
    function = script.enclosing(call, ast.FunctionDef)
    loop = script.enclosing(call, ast.For, ast.While)
    backward = script.parent(call)
    outer = script.parent(backward)
    wrapper = outer if isinstance(outer, ast.Try) and outer.body == [backward] else None
    block = script.block(wrapper or backward)
    loss = scaled[2] or scaled[3]
    sources = [s for s in block if loss in names(s, context=ast.Store)]
    if not sources:
        raise Refusal(
            f"its backward pass alone runs under {quote(script.parent(wrapper or backward))}"
        )
    if len(sources) > 1:
        raise Refusal(f"{quote(sources[-1])} changes the loss after the forward pass")
    step = TrainingStep(function, loop, read_forward(script, sources[0], loop), wrapper=wrapper)
    step.scaler = scaled[1] or ""
    if step.forward.loss != loss:
        raise Refusal(f"{quote(step.forward.assignment)} does not give the loss first")
    _check_surroundings(script, step, backward)
    _read_update(step, block, wrapper or backward)
    _check_order(step)
    for use in uses(function, loss, [step.forward.statement, backward]):
        raise Refusal(f"{quote(script.enclosing(use, ast.stmt))} needs the loss tensor")
    return step


def _check_surroundings(script: Script, step: TrainingStep, backward: ast.stmt) -> None:
    for up in script.ancestors(backward):
        if up is step.loop:
            return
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

    roles = {node: "backward" if node is backward else _role(step, node) for node in block}
    start = block.index(step.forward.statement)
    end = max(i for i, node in enumerate(block) if roles[node])
    for index, node in enumerate(block[: end + 1]):
        if roles[node]:
            step.order.append(roles[node])
            step.taken_over.append(node)
        elif index <= start:
            continue
        elif "step" not in step.order and _sets_epoch(step, node):
            step.hoisted.append(node)
        elif not _can_follow(step, node):
            raise Refusal(
                f"{quote(node)} stands between the forward pass and the end of the update"
            )

    owned = {step.optimizer, step.scheduler} - {""}
    hidden = {part for node in step.taken_over for part in ast.walk(node)}
    for call in find(step.loop, ast.Call):
        foreign = callee(call) in _UPDATES and (receiver(call) in owned or "step" in callee(call))
        ends_step = step.scaler and text(call) == f"{step.scaler}.update()"
        if (foreign or ends_step) and call not in hidden:
            up = next(s for s in find(step.loop, ast.stmt)[::-1] if call in ast.walk(s))
            raise Refusal(f"{quote(up)} does not run at every batch, as a plain part of the update")
    for node in find(step.function, ast.Attribute, ast.Call):
        if getattr(node, "attr", "") == "grad" or "gradient" in callee(node):
            raise Refusal(f"{quote(node)} needs gradients, which the guard clears")


def _role(step: TrainingStep, node: Any) -> str:
    """Which part of ``guard.step`` a statement is, if any."""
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


def _sets_epoch(step: TrainingStep, node: Any) -> bool:
    """Eden's rate depends on the batch and the epoch, whichever is set first."""
    computed = names(*find(step.loop, ast.Assign), context=ast.Store)
    return callee(getattr(node, "value", None)) == "step_epoch" and not names(node) & computed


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
    pure = all(callee(call) in _PURE for call in find(node, ast.Call))
    return pure and not stores and not names(node) & live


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
        raise Refusal("it does not step the optimizer at every batch")
    complete = "zero" in step.order and ("update" in ending) == bool(step.scaler)
    once = all(step.order.count(role) == 1 for role in step.order if role != "zero")
    if not (expected and complete and once and set(ending) <= {"schedule", "update", "zero"}):
        listed = ", ".join(quote(node) for node in step.taken_over)
        raise Refusal(f"its update ({listed}) differs from the guard's")
    if "step_batch" in step.order:
        counts = [s for s in find(step.loop, ast.stmt) if text(s) == "params.batch_idx_train += 1"]
        if len(counts) != 1 or counts[0].lineno > step.forward.statement.lineno:
            raise Refusal("it does not count `params.batch_idx_train` before the forward pass")
