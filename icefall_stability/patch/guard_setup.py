"""Build the guard where the script sets up its run, and hand it down to the loops."""

from __future__ import annotations

import ast
import copy
from typing import Any

import libcst as cst

from .level_edit import LevelEdit
from .script import Script
from .syntax import (
    BLANK,
    Refusal,
    assigned,
    blank_lines,
    call_code,
    callee,
    find,
    names,
    parameters,
    quote,
    statement,
    text,
    variables,
    with_item,
    with_keyword,
)
from .training_step import TrainingStep


def callers(edit: LevelEdit, function: ast.FunctionDef) -> list[ast.Call]:
    """Every call of a function whose signature is about to change."""
    script = edit.script
    if function.name in edit.exported:
        raise Refusal(f"another script imports {function.name}(), and would not pass it a guard")
    mentions = [n for n in script.nodes if isinstance(n, ast.Name) and n.id == function.name]
    found = [script.parent(name) for name in mentions]
    plain = all(getattr(call, "func", None) is name for call, name in zip(found, mentions))
    if not (found and plain) or function not in script.tree.body or function.decorator_list:
        raise Refusal(f"{function.name}() is not simply called from this script")
    for call in found:
        if find(call, ast.Starred) or any(keyword.arg is None for keyword in call.keywords):
            raise Refusal(f"{quote(call)} unpacks its arguments")
    return found


def pass_down(script: Script, function: ast.FunctionDef, calls: list[ast.Call], name: str) -> None:
    """Give a function the guard as a new parameter."""
    required = len(function.args.args) - len(function.args.defaults)
    index = max(required, 0)
    by_position = required >= 0 and all(len(call.args) <= index for call in calls)
    new = cst.Param(cst.Name(name), cst.Annotation(cst.Name("Guard")))

    def add(old: cst.FunctionDef) -> cst.FunctionDef:
        given, opening = old.params, old.whitespace_before_params
        if by_position and (index < len(given.params) or not _has_stars(function)):
            given = given.with_changes(params=with_item(given.params, index, new, opening))
        elif given.kwonly_params:
            given = given.with_changes(
                kwonly_params=with_item(given.kwonly_params, 0, new, opening)
            )
        elif _has_stars(function):
            raise Refusal(f"{function.name}() takes * or ** arguments")
        else:  # callers fill optional parameters by position, so ours comes after a star
            *before, last = with_item(given.params, len(given.params), new, opening)
            star = cst.ParamStar(cst.Comma(whitespace_after=cst.SimpleWhitespace(" ")))
            given = given.with_changes(params=before, star_arg=star, kwonly_params=[last])
        return old.with_changes(params=given)

    script.edit(function, add)
    for call in calls:
        script.edit(call, lambda old: with_keyword(old, name, name))


def _has_stars(function: ast.FunctionDef) -> bool:
    return bool(function.args.vararg or function.args.kwarg or function.args.kwonlyargs)


class GuardSetup:
    """The function that makes the optimizer, and the statement there that starts training."""

    def __init__(self, edit: LevelEdit, step: TrainingStep) -> None:
        script = self._script = edit.script
        self._step = step
        self.function, self.calls = step.function, []
        self._given = {name: name for name in variables(step.function)}
        inner = step.loop
        if step.optimizer in parameters(step.function):
            self.calls = callers(edit, step.function)
            inner = self.calls[0]
            self.function = script.enclosing(inner, ast.FunctionDef)
            if len(self.calls) > 1 or self.function is None:
                raise Refusal(f"{step.function.name}() is not called once, from a function")
            given = dict(zip(parameters(step.function), inner.args))
            given.update({keyword.arg or "": keyword.value for keyword in inner.keywords})
            self._given = {name: text(value) for name, value in given.items()}
        chain = [inner, *script.ancestors(inner)]
        chain = [up for up in chain[: chain.index(self.function)] if isinstance(up, ast.stmt)]
        loops = [up for up in chain if isinstance(up, (ast.For, ast.While))]
        self.start = loops[-1] if loops else chain[0]
        if step.optimizer not in self._given or (
            self._given[step.optimizer] not in names(self.function, context=ast.Store)
        ):
            raise Refusal(f"{self.function.name}() does not make the optimizer itself")

    def outer_name(self, name: str) -> str:
        """What a variable of the training loop is called here. It must last for the whole run."""
        value = self._given.get(name, "")
        rebound = bool(self.calls) and name in names(self._step.function, context=ast.Store)
        if not value.isidentifier() or rebound or value in names(self.start, context=ast.Store):
            raise Refusal(f"`{name}` is not one object that is made before the first epoch")
        return value

    def translate(self, expression: ast.expr) -> str:
        """An expression of the training loop, for use here."""
        moved = copy.deepcopy(expression)
        for name in find(moved, ast.Name):
            if name.id in variables(self._step.function):
                name.id = self.outer_name(name.id)
        during = find(self.start, ast.Attribute)
        during += find(self._step.function, ast.Attribute) if self.calls else []
        for read in find(moved, ast.Attribute):
            for node in during:
                if isinstance(node.ctx, ast.Store) and node.attr == read.attr:
                    raise Refusal(f"{quote(read)} changes during the run")
        return text(moved).replace("'", '"') if '"' not in text(moved) else text(moved)

    def build(self, edit: LevelEdit, name: str, amp_dtype: str) -> None:
        """Insert ``guard = Guard(...)`` and ``guard.resume(...)`` before the epochs."""
        step, script = self._step, self._script
        self._check_schedule()
        if not any(getattr(node, "attr", "") == "exp_dir" for node in script.nodes):
            raise Refusal("it has no `params.exp_dir` for the guard's snapshots")
        params = self.outer_name("params")
        arguments = [self.outer_name(step.forward.model), self.outer_name(step.optimizer)]
        if step.scheduler:
            arguments.append(self.outer_name(step.scheduler))
        if step.scaler:
            arguments.append(("" if step.scheduler else "scaler=") + self.outer_name(step.scaler))
        arguments += [f"exp_dir={params}.exp_dir", f"params={params}"]
        if self._given.get("model_avg", "None") != "None":
            arguments.append(f"model_avg={self.outer_name('model_avg')}")
        if amp_dtype:
            arguments.append(f"amp_dtype={amp_dtype}")
        if step.clip_norm is not None:
            arguments.append(f"config=GuardConfig(clip_norm={self.translate(step.clip_norm)})")
        code = call_code(f"{name} = Guard", arguments, self.start.col_offset)
        new = [statement(code, blank_lines(script.cst_of(self.start)) or [BLANK])]
        checkpoint = self._checkpoint()
        if checkpoint:
            new.append(statement(f"{name}.resume({checkpoint})"))
        elif "load_checkpoint" in script.code or "torch.load" in script.code:
            edit.note(
                f"Left to do: after building the guard, call {name}.resume(checkpoint) with the"
                " dict that the run resumes from, or a restart forgets quarantine and back-off."
            )
        script.insert_before(self.start, *new)

    def _check_schedule(self) -> None:
        """A rate that is set behind the guard's back would undo its back-off."""
        step = self._step
        for node in find(self.function, ast.Assign):
            if assigned(node) == self._given[step.optimizer] and callee(node.value) == "Noam":
                raise Refusal(
                    "its Noam optimizer sets the rate itself, so the guard cannot lower it"
                )
        for call in find(self.start, ast.Call) + find(step.function, ast.Call):
            schedules = callee(call) in ("step", "step_epoch") and "sched" in text(call.func)
            if schedules and not step.scheduler:
                raise Refusal(f"{quote(call)} is outside the step, so a rollback would miss it")

    def _checkpoint(self) -> str:
        """The variable with the checkpoint that the run resumes from, if it is surely set."""
        earlier: list[Any] = [s for s in self.function.body if s.end_lineno < self.start.lineno]  # type: ignore[operator]
        loads = [a for s in earlier for a in find(s, ast.Assign)]
        for name in [assigned(a) for a in loads if callee(a.value).startswith("load_checkpoint")]:
            tested = any(isinstance(s, ast.If) and name in names(s.test) for s in earlier)
            deleted = name in names(self.function, context=ast.Del)
            if name and not deleted and (tested or name in map(assigned, earlier)):
                return name
        return ""
