"""The third level: hand the backward pass and the update to the guard."""

from __future__ import annotations

import ast
from typing import Any

import libcst as cst

from .guard_setup import GuardSetup, pass_down
from .guarded_loop import complete_loop, find_guarded_loop
from .imports import package_names
from .level_edit import LevelEdit
from .loss_fn import loss_function
from .loss_reduction import is_mean, is_sum
from .plain_form import backward_passes, make_plain
from .running_totals import summed_infos
from .script import Script
from .syntax import (
    BLANK,
    OutOfReach,
    Refusal,
    blank_lines,
    callee,
    calls,
    find,
    quote,
    spelled,
    statement,
    text,
    unused_name,
    uses,
)
from .training_step import Gate, TrainingStep, read_step
from .unattended import make_unattended
from .validation import guard_validation

BY_HAND = """\
Once the optimizer, the scheduler and the scaler are loaded:
    guard = Guard(model, optimizer, scheduler, scaler, exp_dir=params.exp_dir,
                  params=params, model_avg=model_avg, amp_dtype=...)
    guard.resume(checkpoints)
    guard.resume_unfinished()
In the loop, in place of autocast, backward(), the steps and zero_grad():
    for batch_idx, batch in enumerate(guard.batches(train_dl)):
        params.batch_idx_train += 1
        step = guard.step(batch, lambda model, batch: compute_loss(...))
        loss_info = step.info or MetricsTracker()
Accumulation and clipping are GuardConfig(accumulate=N, clip_norm=X)."""


def add_guard(edit: LevelEdit) -> None:
    """Guard the step, unless that is done, and then whatever around it is not guarded yet."""
    edit.present = "Guard" in package_names(edit.script)
    if not edit.present and backward_passes(edit.script):
        _guard_step(edit)
        edit.commit()
    if loop := find_guarded_loop(edit.script):
        complete_loop(edit)
        make_unattended(edit)
        guard_validation(edit, {loop.function.name, loop.setup.name}, loop.guard, loop.optional)


def _guard_step(edit: LevelEdit) -> None:
    if any(callee(node) == "Noam" for node in edit.script.nodes):
        raise OutOfReach("its Noam optimizer sets the rate itself, so the guard cannot lower it")
    edit.record("guard.step does the backward pass and the update; checkpoints hold its state")
    make_plain(edit)
    script = edit.script
    step = read_step(script)
    setup = GuardSetup(edit, step)
    guard = unused_name("guard", script.tree)
    amp_dtype = _amp_dtype(script, step, setup)
    setup.build(edit, guard, amp_dtype)
    if setup.calls:
        pass_down(script, step.function, setup.calls, guard, optional=bool(step.guarded_if))
    _replace_step(script, step, guard, keep_context=not amp_dtype)
    if step.gate:
        edit.record("gradients accumulate, and update at the same batches as before")
    if step.clip_norm is not None:
        edit.record(f"the guard clips at {spelled(step.clip_norm)}, as the script did")
    if "['supervisions']" not in text(script.tree):
        edit.note(
            "To name a bad cut, the guard needs the cuts in the batch. If the recipe has"
            " --return-cuts, set it to True."
        )
    if not (is_mean(script, step.forward) or is_sum(script, step.forward)):
        edit.note(
            "The loss is taken for a sum over the utterances. If it is a mean, pass the guard"
            ' config=GuardConfig(loss_reduction="mean").'
        )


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
        enabled = setup.translate(given["enabled"])
        if on_cuda and setup.scaler_is_enabled_by(enabled):
            # Without a GPU both switch themselves off; the guard's autocast would not.
            enabled = f"{setup.outer_name(step.scaler)}.is_enabled()"
        return f"{dtype} if {enabled} else None"
    except Refusal:
        return ""


def _replace_step(script: Script, step: TrainingStep, guard: str, keep_context: bool) -> None:
    forward, function, gate = step.forward, step.function, step.gate
    result, loss_fn = unused_name("step", function), unused_name("loss_fn", function)
    update = unused_name("update", function)
    new = [_definition(script, step, loss_fn, keep_context), *_before_step(script, step, update)]

    backward = next(node for node in step.taken_over if calls(node, "backward"))
    old = script.cst_of(backward)
    arguments = [forward.batch, loss_fn, *([f"update={update}"] if gate else [])]
    call = statement(f"{result} = {guard}.step({', '.join(arguments)})")
    if step.wrapper:
        call = old.with_changes(body=old.body.with_changes(body=[call]))
    # icefall's note on the loss's reduction still holds. Other comments go with their code.
    above = [line for line in old.leading_lines if line.comment]
    holds_still = any("reduction" in line.comment.value for line in above)
    new.append(call.with_changes(leading_lines=[BLANK, *(above if holds_still else [])]))

    if forward.info:
        new += _read_info(step, result)
    if step.norm:
        new.append(statement(f"{step.norm} = {result}.grad_norm"))
        for use in uses(function, step.norm, step.taken_over):
            if isinstance(script.parent(use), ast.Attribute):
                raise Refusal(f"{quote(script.parent(use))} needs the norm as a tensor")
    for node in (*forward.moved, *step.taken_over, *step.hoisted):
        script.replace(node)
    script.replace(forward.anchor, *new)
    if gate:
        _replace_gate(script, gate, [*step.taken_over, *step.hoisted], update)
    for node in step.discards:
        script.rewrite(node, f"{guard}.discard()")


def _definition(script: Script, step: TrainingStep, name: str, keep_context: bool) -> Any:
    forward = step.forward
    old = script.cst_of(forward.anchor)
    above = list(old.leading_lines) if blank_lines(old) else [BLANK, *old.leading_lines]
    arguments = [forward.model, forward.batch]
    if step.counts_late:
        arguments.append("params=type(params)(params)")
        reason = "# The loss sees params as they are before this update is counted."
        above.append(cst.EmptyLine(comment=cst.Comment(reason)))
    return loss_function(script, forward, f"{name}({', '.join(arguments)})", keep_context, above)


def _before_step(script: Script, step: TrainingStep, update: str) -> list[Any]:
    """Whether this batch updates, and the statements that must come before the update."""
    gate, new = step.gate, []
    if gate:
        tests = gate.conditions
        test = ast.BoolOp(ast.And(), tests) if len(tests) > 1 else tests[0]
        new.append(statement(f"{update} = {spelled(test)}"))
    for node in step.hoisted:
        line = script.cst_of(node)
        line = line.with_changes(leading_lines=[c for c in line.leading_lines if c.comment])
        if gate and node in gate.body:
            line = statement(f"if {update}: ...").with_changes(body=cst.IndentedBlock([line]))
        new.append(line)
    return [
        line.with_changes(leading_lines=[BLANK, *line.leading_lines]) for line in new[:1]
    ] + new[1:]


def _replace_gate(script: Script, gate: Gate, gone: list[ast.stmt], update: str) -> None:
    """Keep what else the script does at an update, and at a batch without one."""
    old = script.cst_of(gate.statement)
    kept = [script.cst_of(node) for node in gate.body if node not in gone]
    if kept:
        kept[0] = kept[0].with_changes(
            leading_lines=kept[0].leading_lines[len(blank_lines(kept[0])) :]
        )
        new = statement(f"if {update}: ...", blank_lines(old))
        new = new.with_changes(body=cst.IndentedBlock(kept), orelse=old.orelse)
    elif old.orelse:
        body = cst.IndentedBlock([script.cst_of(node) for node in gate.statement.orelse])
        new = statement(f"if not {update}: ...", blank_lines(old)).with_changes(body=body)
    else:
        script.replace(gate.statement)
        return
    script.replace(gate.statement, new)


def _read_info(step: TrainingStep, result: str) -> list[Any]:
    """An empty tracker stands in on a rejected step, and a rollback restarts the totals."""
    info = step.forward.info
    totals = summed_infos(step.function, step.loop, step.loop.body)[info]
    resets = "".join(f"    {name} = {empty}\n" for name, empty in totals.items())
    return [
        statement(f"{info} = {result}.info or {next(iter(totals.values()))}"),
        statement(f"if {result}.rolled_back:\n{resets}"),
    ]
