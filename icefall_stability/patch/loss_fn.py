"""The statement that computes a loss, and the ``loss_fn`` that it becomes."""

from __future__ import annotations

import ast
import re
from dataclasses import dataclass
from typing import Any

import libcst as cst

from .script import Script
from .syntax import Refusal, assigned, callee, find, names, quote, statement, text

_COLLECTIVES = re.compile(r"all_reduce|all_gather\w*|broadcast|barrier|reduce_scatter\w*")


@dataclass
class Forward:
    """``loss, info = compute_loss(model=model, batch=batch, ...)``, perhaps in a ``with``."""

    statement: Any
    assignment: ast.Assign
    model: str
    batch: str
    loss: str
    info: str

    @property
    def autocast(self) -> ast.Call | None:
        """The context around it, if that is one autocast and nothing else."""
        items = getattr(self.statement, "items", [])
        if len(items) == 1 and callee(items[0].context_expr).endswith("autocast"):
            return items[0].context_expr
        return None


def read_forward(script: Script, node: Any, loop: Any) -> Forward:
    """Raises :class:`Refusal` unless the loss is a function of the bare model and the batch."""
    inner = node.body[0] if isinstance(node, ast.With) and len(node.body) == 1 else node
    if not (isinstance(inner, ast.Assign) and isinstance(inner.value, ast.Call)):
        raise Refusal(f"its forward pass, at {quote(node)}, is not one call such as compute_loss()")
    results = [text(name) for name in getattr(inner.targets[0], "elts", inner.targets)]
    if len(inner.targets) > 1 or len(results) > 2 or not all(map(str.isidentifier, results)):
        raise Refusal(f"{quote(inner)} gives more than a loss and its info")
    if any(item.optional_vars for item in getattr(node, "items", ())):
        raise Refusal(f"{quote(node)} binds a name")
    batch, model = _batch(loop), _model(inner.value)
    if batch not in names(inner.value):
        raise Refusal(f"{quote(inner.value)} is not given the batch")
    derived = _derived(loop, batch, node) & names(node, context=ast.Load)
    if derived:
        raise Refusal(f"its loss needs `{min(derived)}`, which would not follow a split batch")
    _check_local(script, inner.value)
    return Forward(node, inner, model, batch, results[0], "".join(results[1:]))


def loss_function(
    script: Script, forward: Forward, name: str, keep_context: bool, above: list[cst.EmptyLine]
) -> cst.FunctionDef:
    """``def loss_fn(model, batch): return compute_loss(...)``, with the call as it was typed."""
    line = script.cst_of(forward.assignment)
    body = line.with_changes(body=[cst.Return(line.body[0].value)])
    if forward.statement is forward.assignment:
        body = body.with_changes(leading_lines=[])
    elif keep_context:
        context = script.cst_of(forward.statement)
        body = context.with_changes(leading_lines=[], body=context.body.with_changes(body=[body]))
    header = statement(f"def {name}({forward.model}, {forward.batch}): ...", above)
    return header.with_changes(body=cst.IndentedBlock([body]))


def loader_of(loop: Any) -> ast.Name | None:
    """The variable that a ``for`` draws its batches from, through enumerate and tqdm."""
    source: Any = getattr(loop, "iter", None)
    while callee(source) in ("enumerate", "tqdm") and source.args:
        source = source.args[0]
    return source if isinstance(source, ast.Name) else None


def _batch(loop: Any) -> str:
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


def _model(call: ast.Call) -> str:
    for keyword in call.keywords:
        if keyword.arg == "model" and isinstance(keyword.value, ast.Name):
            return keyword.value.id
    if "model" in names(call):
        return "model"
    raise Refusal(f"{quote(call)} is not given `model`")


def _derived(loop: Any, batch: str, forward: ast.stmt) -> set[str]:
    """The variables that the loop computes from the batch before the forward pass."""
    tainted = {batch}
    earlier = [s for s in find(loop, ast.stmt) if s is not loop and s.end_lineno < forward.lineno]
    for node in sorted(earlier, key=lambda s: s.lineno):
        if names(node, context=ast.Load) & tainted:
            tainted |= names(node, context=ast.Store)
    return tainted - {batch}


def _check_local(script: Script, call: ast.Call) -> None:
    """The guard calls the loss on the bare model, any number of times, on one rank alone."""
    definition = script.function(callee(call))
    for node in ast.walk(definition or call):
        if _COLLECTIVES.fullmatch(callee(node)):
            raise Refusal(f"its loss calls {quote(node)}, but a rank must be able to retry alone")
        if isinstance(node, ast.Attribute) and text(node) == "model.module":
            tests = [text(up.test) for up in script.ancestors(node) if hasattr(up, "test")]
            if not any("isinstance(model" in test or "hasattr(model" in test for test in tests):
                raise Refusal("its loss reads `model.module`, but the guard passes the bare model")
    if any(callee(node) == "convert_sync_batchnorm" for node in script.nodes):
        raise Refusal("it uses SyncBatchNorm, but a rank must be able to retry alone")
