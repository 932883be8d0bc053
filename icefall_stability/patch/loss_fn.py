"""The statements that lead from a batch to its loss, and the ``loss_fn`` that they become."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from typing import Any

import libcst as cst

from .running_totals import summed_infos
from .script import Script
from .syntax import (
    OutOfReach,
    Refusal,
    assigned,
    blank_lines,
    callee,
    changed,
    find,
    is_autocast,
    is_pure,
    names,
    quote,
    root,
    spelled,
    statement,
    text,
    uses,
)

_COLLECTIVES = re.compile(r"all_reduce|all_gather\w*|broadcast|barrier|reduce_scatter\w*")
_ALONE = "but a rank must be able to retry alone"


@dataclass
class Forward:
    """All that a loop computes from the model and the batch on the way to its loss and info."""

    statements: list[Any]
    """The body of ``loss_fn``, in the script's order."""

    anchor: Any
    """The one of them that runs the model. ``loss_fn`` takes its place."""

    copied: list[ast.stmt]
    """Those of them that the rest of the script needs too, such as the batch's size."""

    model: str
    batch: str
    loss: ast.expr
    info: str

    @property
    def moved(self) -> list[ast.stmt]:
        return [node for node in self.statements if node not in self.copied]

    @property
    def autocast(self) -> ast.Call | None:
        """The context around the model, if that is one autocast and nothing else."""
        return self.anchor.items[0].context_expr if is_autocast(self.anchor) else None


def read_forward(
    script: Script, loop: Any, consumer: ast.stmt, loss: ast.expr, ignored: list[ast.stmt]
) -> Forward:
    """Raises :class:`Refusal` unless the loss is a function of the bare model and the batch.

    Args:
      consumer: The statement of the loop that takes the results: the backward pass, or a sum.
      loss: What is to be returned as the loss.
      ignored: Statements that may go on mentioning the results.
    """
    function, batch = script.enclosing(loop, ast.FunctionDef), batch_of(loop)
    line = _line_through(script, loop, consumer)
    model = _model_name(line)
    aliases = _model_aliases(function, loop, model)
    models = {model, *map(assigned, aliases)}

    derived = _derived(line, {batch, *models}) - {"params"}
    info = next((name for name in summed_infos(function, loop, line) if name in derived), "")
    needed = _inputs(line, (names(loss) | {info}) & derived, derived)
    body = [node for node in line if changed(node) & needed]
    anchor = next((s for s in body if _runs_model(s, models)), None)
    if anchor is None or anchor not in script.block(consumer):
        what = "is not computed from `model`" if anchor is None else "comes from another block"
        raise Refusal(f"its loss, {quote(loss)}, {what}")
    if batch not in names(*body):
        raise Refusal(f"{quote(anchor)} is not given the batch")
    for node in body:
        if any(item.optional_vars for item in getattr(node, "items", ())):
            raise Refusal(f"{quote(node)} binds a name")
        _check_move(line, node, anchor, body, batch)

    body = [node for node in aliases if assigned(node) in names(*body)] + body
    forward = Forward(body, anchor, [], model, batch, loss, info)
    _find_shared(script, function, forward, [consumer, *ignored])
    _check_local(script, body)
    return forward


def loss_function(
    script: Script, forward: Forward, header: str, keep_context: bool, above: list[cst.EmptyLine]
) -> cst.FunctionDef:
    """``def loss_fn(model, batch): ...``, with each statement as it was typed.

    Args:
      keep_context: False if the guard does the autocast.
    """
    results = [spelled(forward.loss), *filter(None, [forward.info])]
    last = forward.statements[-1]
    inner = last.body[-1] if isinstance(last, ast.With) else last
    targets = inner.targets if isinstance(inner, ast.Assign) else []
    given = [text(name) for target in targets for name in getattr(target, "elts", [target])]
    returns = given[: len(results)] == results and len(given) <= 2 and len(targets) == 1

    def lines(node: Any) -> list[Any]:
        old = script.cst_of(node).deep_clone()
        if node is forward.anchor or node in forward.copied:
            old = old.with_changes(
                leading_lines=[] if node is forward.statements[0] else blank_lines(old)
            )
        if node is inner and returns:
            return [old.with_changes(body=[cst.Return(old.body[0].value)])]
        if not isinstance(node, ast.With):
            return [old]
        body = [new for part in node.body for new in lines(part)]
        if node is forward.anchor and not keep_context:
            return body
        return [old.with_changes(body=old.body.with_changes(body=body))]

    body = []
    for node in forward.statements:
        new = lines(node)
        if not (keep_context or node is forward.anchor or is_pure(node)):
            new = [_without_autocast(forward, new[0])]
        body += new
    if not returns:
        body.append(statement(f"return {', '.join(results)}"))
    body[0] = body[0].with_changes(leading_lines=[c for c in body[0].leading_lines if c.comment])
    return statement(f"def {header}: ...", above).with_changes(body=cst.IndentedBlock(body))


def loader_of(loop: Any) -> ast.Name | None:
    """The variable that a ``for`` draws its batches from, through enumerate and tqdm."""
    source: Any = getattr(loop, "iter", None)
    while callee(source) in ("enumerate", "tqdm") and source.args:
        source = source.args[0]
    return source if isinstance(source, ast.Name) else None


def batch_of(loop: Any) -> str:
    """The variable that holds a loop's batch."""
    if isinstance(loop, ast.For) and callee(loop.iter) != "range":
        target = loop.target
        if callee(loop.iter) == "enumerate" and isinstance(target, ast.Tuple):
            target = target.elts[-1]
        if isinstance(target, ast.Name):
            return target.id
    else:
        drawn = {assigned(s) for s in find(loop, ast.Assign) if callee(s.value) == "next"}
        if len(drawn) == 1:
            return drawn.pop()
    raise Refusal(f"{quote(loop)} does not hold its batch in one variable")


def _without_autocast(forward: Forward, line: Any) -> Any:
    """The guard's autocast covers all of ``loss_fn``; the script's did not cover this line."""
    call: Any = forward.autocast
    kept = [*call.args, *(word for word in call.keywords if word.arg == "device_type")]
    arguments = ", ".join([*map(spelled, kept), "enabled=False"])
    context = statement(f"with {spelled(call.func)}({arguments}): ...", line.leading_lines)
    return context.with_changes(body=cst.IndentedBlock([line.with_changes(leading_lines=[])]))


def _line_through(script: Script, loop: Any, consumer: ast.stmt) -> list[ast.stmt]:
    """The consumer's block, after the statements of the loop that lead to that block."""
    line = list(script.block(consumer))
    for up in script.ancestors(consumer):
        if up is loop:
            break
        line = script.block(up)[: script.block(up).index(up)] + line
    return line


def _model_name(line: list[ast.stmt]) -> str:
    for keyword in (word for node in line for word in find(node, ast.keyword)):
        if keyword.arg == "model" and isinstance(keyword.value, ast.Name):
            return keyword.value.id
    return "model"


def _model_aliases(function: ast.FunctionDef, loop: Any, model: str) -> list[ast.stmt]:
    """Assignments such as ``get_losses = model.get_losses``, of a name that the loop calls."""
    called = {root(call.func) for call in find(loop, ast.Call)} - {model}
    return [
        node
        for node in function.body
        if assigned(node) in called and model in names(node) and is_pure(node)
    ]


def _runs_model(node: ast.stmt, models: set[str]) -> bool:
    return bool(names(node) & models) and not is_pure(node)


def _derived(line: list[ast.stmt], sources: set[str]) -> set[str]:
    """The variables that are computed from the sources."""
    found = set(sources)
    for node in line:
        if names(node, context=ast.Load) & found:
            found |= changed(node)
    return found - sources


def _inputs(line: list[ast.stmt], results: set[str], derived: set[str]) -> set[str]:
    """The results, and the derived variables that go into them."""
    found = set(results)
    for node in reversed(line):
        if changed(node) & found:
            found |= names(node) & derived
    return found


def _check_move(
    line: list[ast.stmt], node: ast.stmt, anchor: ast.stmt, body: list[ast.stmt], batch: str
) -> None:
    """A statement moves to the anchor, past others that must not change what it reads."""
    start, end = sorted((line.index(node), line.index(anchor)))
    for other in line[start + 1 : end]:
        steps = callee(getattr(other, "value", None)) == "step" and "model" in names(node)
        if other not in body and (changed(other) & names(node) or steps):
            raise Refusal(f"{quote(node)} is part of its loss, and cannot pass {quote(other)}")
    if batch in changed(node) and node is not anchor:
        raise Refusal(f"{quote(node)} changes the batch on the way to its loss")


def _find_shared(
    script: Script, function: ast.FunctionDef, forward: Forward, ignored: list[ast.stmt]
) -> None:
    """What ``loss_fn`` computes stays inside it, but for the info and what is cheap to redo."""
    inside = changed(*forward.statements) - {forward.batch, "params"}
    read = names(*forward.statements, context=ast.Load)
    for name in sorted(inside - {forward.info}):
        outside = uses(function, name, [*forward.statements, *ignored])
        outside = [use for use in outside if name in read or isinstance(use.ctx, ast.Load)]
        sources = [node for node in forward.statements if name in changed(node)]
        cheap = all(
            is_pure(node) and not names(node, context=ast.Load) & inside for node in sources
        )
        if outside and not cheap:
            what = "the loss tensor" if name in names(forward.loss) else f"`{name}`"
            raise Refusal(f"{quote(script.enclosing(outside[0], ast.stmt))} needs {what}")
        forward.copied += sources if outside else []


def _check_local(script: Script, body: list[ast.stmt]) -> None:
    """The guard calls the loss on the bare model, any number of times, on one rank alone."""
    for node in (part for code in loss_code(script, body) for part in ast.walk(code)):
        if _COLLECTIVES.fullmatch(callee(node)):
            raise OutOfReach(f"its loss calls {quote(node)}, {_ALONE}")
        if isinstance(node, ast.Attribute) and text(node) == "model.module":
            tests = [text(up.test) for up in script.ancestors(node) if hasattr(up, "test")]
            if not any("isinstance(model" in test or "hasattr(model" in test for test in tests):
                raise Refusal("its loss reads `model.module`, but the guard passes the bare model")
    if any(callee(node) == "convert_sync_batchnorm" for node in script.nodes):
        raise OutOfReach(f"it uses SyncBatchNorm, {_ALONE}")


def loss_code(script: Script, body: list[Any]) -> list[ast.stmt]:
    """These statements, and the script's own functions that they call."""
    called = [callee(call) for node in body for call in find(node, ast.Call)]
    return [*body, *filter(None, map(script.function, called))]
