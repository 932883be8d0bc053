"""The third level: hand the backward pass and the update to the guard."""

from __future__ import annotations

import ast
import re
from functools import partial
from typing import Any

import libcst as cst

from .guard_setup import GuardSetup, pass_down
from .helpers_level import READS_SCALE
from .imports import package_names
from .level_edit import LevelEdit
from .loss_fn import loader_of, loss_function
from .running_totals import protect_divisions, trackers
from .script import Script
from .syntax import (
    BLANK,
    Refusal,
    blank_lines,
    callee,
    calls,
    find,
    names,
    parameters,
    quote,
    statement,
    text,
    unused_name,
    uses,
)
from .training_step import TrainingStep, backward_passes, read_step
from .validation import guard_validation

_IN_AN_EMPTY_BATCH = ("inputs", "supervisions", "text", "cut", "num_frames", "start_frame")
_AVERAGES = re.compile(r"reduction='mean'|loss\w*\.mean\(\)|\bloss (/=|= loss /)")

BY_HAND = """\
Once the optimizer, the scheduler and the scaler are loaded:
    guard = Guard(model, optimizer, scheduler, scaler, exp_dir=params.exp_dir,
                  params=params, model_avg=model_avg, amp_dtype=...)
    guard.resume(checkpoints)
In the loop, in place of autocast, backward(), the steps and zero_grad():
    for batch_idx, batch in enumerate(guard.batches(train_dl)):
        params.batch_idx_train += 1
        step = guard.step(batch, lambda model, batch: compute_loss(...))
        loss_info = step.info or MetricsTracker()
Accumulation and clipping are GuardConfig(accumulate=N, clip_norm=X).
A guard has one loss and one optimizer: it does not fit a GAN or DeepSpeed."""


def add_guard(edit: LevelEdit) -> None:
    """Guard the training step, then the validation and the start-up scan."""
    script = edit.script
    edit.present = "Guard" in package_names(script)
    passes = backward_passes(script)
    if edit.present or not passes:
        return
    step = read_step(script, passes)
    setup = GuardSetup(edit, step)
    guard = unused_name("guard", script.tree)
    amp_dtype = _amp_dtype(script, step, setup)
    setup.build(edit, guard, amp_dtype)
    if setup.calls:
        pass_down(script, step.function, setup.calls, guard)
    _replace_step(script, step, guard, keep_context=not amp_dtype)
    edit.record("guard.step does the backward pass and the update; checkpoints hold its state")
    if step.clip_norm is not None:
        edit.record(f"the guard clips at {text(step.clip_norm)}, as the script did")
    _wrap_loader(edit, step, guard)
    _decorate_scan(edit, setup)
    _check_loss(edit, step)
    edit.commit()
    _survive_rejection(edit.script, step)
    edit.commit()
    guard_validation(edit, {step.function.name, setup.function.name}, guard)


def _amp_dtype(script: Script, step: TrainingStep, setup: GuardSetup) -> str:
    """The script's autocast as the guard's argument; empty if it has to stay as it is."""
    call = step.forward.autocast
    if call is None:
        return ""
    given = {keyword.arg: keyword.value for keyword in call.keywords}
    devices = [text(node) for node in (*call.args, given.pop("device_type", None)) if node]
    on_cuda = devices in ([], ["'cuda'"]) and not script.function(callee(call))
    if not set(given) <= {"enabled", "dtype"} or len(devices) > 1:
        return ""
    if call.args and ("cuda.amp" in text(call.func) or devices[0] in ("True", "False")):
        return ""  # there the first argument is `enabled`
    imported = [node for node in script.tree.body if isinstance(node, ast.Import)]
    has_torch = any(
        a.name.split(".")[0] == "torch" and not a.asname for i in imported for a in i.names
    )
    if "dtype" not in given and not (on_cuda and has_torch):
        return ""
    try:
        dtype = setup.translate(given["dtype"]) if "dtype" in given else "torch.float16"
        if "enabled" not in given:
            return dtype
        if find(given["enabled"], ast.IfExp) or " if " in dtype:
            return ""
        return f"{dtype} if {setup.translate(given['enabled'])} else None"
    except Refusal:
        return ""


def _replace_step(script: Script, step: TrainingStep, guard: str, keep_context: bool) -> None:
    forward, function = step.forward, step.function
    result, loss_fn = unused_name("step", function), unused_name("loss_fn", function)
    old = script.cst_of(forward.statement)
    above = list(old.leading_lines) if blank_lines(old) else [BLANK, *old.leading_lines]
    if forward.statement is not forward.assignment and not keep_context:
        header = old.body.header.comment
        above += [cst.EmptyLine(comment=header)] if header else []
    new: list[Any] = [loss_function(script, forward, loss_fn, keep_context, above)]
    for line in map(script.cst_of, step.hoisted):
        new.append(
            line.with_changes(leading_lines=[BLANK, *line.leading_lines[len(blank_lines(line)) :]])
        )

    taken = [node.body[0] if node is step.wrapper else node for node in step.taken_over]  # type: ignore[attr-defined]
    comments = script.comments(taken)
    call = statement(f"{result} = {guard}.step({forward.batch}, {loss_fn})")
    if step.wrapper:
        wrapper = script.cst_of(step.wrapper)
        comments = [line for line in wrapper.leading_lines if line.comment] + comments
        call = wrapper.with_changes(body=wrapper.body.with_changes(body=[call]))
    new.append(call.with_changes(leading_lines=[BLANK, *comments]))

    if forward.info and uses(function, forward.info, [forward.statement]):
        new += _read_info(step, result)
    if step.norm:
        new.append(statement(f"{step.norm} = {result}.grad_norm"))
        for use in uses(function, step.norm, step.taken_over):
            if isinstance(script.parent(use), ast.Attribute):
                raise Refusal(f"{quote(script.parent(use))} needs the norm as a tensor")
    script.replace(forward.statement, *new)
    for node in (*step.taken_over, *step.hoisted):
        script.replace(node)


def _read_info(step: TrainingStep, result: str) -> list[Any]:
    """An empty tracker stands in on a rejected step, and a rollback restarts the totals."""
    info = step.forward.info
    sums = [s for s in find(step.loop, ast.Assign, ast.AugAssign) if info in names(s.value)]
    totals = {
        name: empty
        for name, empty in trackers(step.function).items()
        if name in names(*sums, context=ast.Store)
    }
    if not totals:
        raise Refusal(f"`{info}` is not summed in a MetricsTracker, so a rejected step has none")
    resets = "".join(f"    {name} = {empty}\n" for name, empty in totals.items())
    return [
        statement(f"{info} = {result}.info or {next(iter(totals.values()))}"),
        statement(f"if {result}.rolled_back:\n{resets}"),
    ]


def _wrap_loader(edit: LevelEdit, step: TrainingStep, guard: str) -> None:
    script, loader, batch = edit.script, loader_of(step.loop), step.forward.batch
    rows = [
        node
        for node in find(step.loop, ast.Subscript)
        if batch in names(node.value)
        and isinstance(node.slice, ast.Constant)
        and node.slice.value not in _IN_AN_EMPTY_BATCH
        and not text(node).endswith(".shape[0]")
    ]
    if loader is None or rows:
        why = f"{quote(rows[0])} fails on an empty batch" if rows else "it draws them by itself"
        edit.note(
            f"Left to do: take the batches from {guard}.batches(train_dl); not done, as {why}."
            " Until then an unreadable cut ends the run, and a resume loses prefetched batches."
        )
        return

    def wrap(source: Any) -> Any:
        if isinstance(source, cst.Name):
            return cst.parse_expression(f"{guard}.batches({source.value})")
        return source.with_deep_changes(source.args[0], value=wrap(source.args[0].value))

    script.edit(step.loop, lambda old: old.with_changes(iter=wrap(old.iter)))


def _check_loss(edit: LevelEdit, step: TrainingStep) -> None:
    """Say where the loss seems to differ from what the guard takes it for."""
    definition = edit.script.function(callee(step.forward.assignment.value))
    if definition is None:
        return
    code = text(definition)
    if "batch['inputs']" not in code or "batch['supervisions']" not in code:
        edit.note(
            "These batches do not look like K2SpeechRecognitionDataset's. The guard skips a bad"
            " batch of another kind whole: it cannot split it, or name a cut in it."
        )
    elif _AVERAGES.search(code):
        edit.note(
            f"Left to do, if {definition.name}() gives a mean over the utterances and not a sum:"
            ' pass the guard config=GuardConfig(loss_reduction="mean").'
        )


def _decorate_scan(edit: LevelEdit, setup: GuardSetup) -> None:
    script = edit.script
    for scan in script.tree.body:
        if not (isinstance(scan, ast.FunctionDef) and calls(scan, "find_pessimistic_batches")):
            continue
        if not calls(scan, "backward") or scan is setup.function:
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


def _survive_rejection(script: Script, step: TrainingStep) -> None:
    """What follows the step must work when no batch has counted, and no loss was ever scaled."""
    function = next(f for f in script.functions if f.name == step.function.name)
    protect_divisions(script, function, step.forward.info, "batch_size")
    for call in calls(function, "item"):
        if read := READS_SCALE.fullmatch(text(call)):
            script.rewrite(call, f"{read[1]}.get_scale()")
