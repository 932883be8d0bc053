"""Build the guard where the script sets up its run, and hand it down to the loops."""

from __future__ import annotations

import ast
import copy
import re
from typing import Any

import libcst as cst

from .level_edit import LevelEdit
from .loss_reduction import is_mean
from .plain_form import holds
from .script import Script
from .syntax import (
    BLANK,
    Refusal,
    assigned,
    blank_lines,
    call_code,
    callee,
    calls,
    changed,
    find,
    is_pure,
    names,
    parameters,
    quote,
    root,
    spelled,
    statement,
    text,
    uses,
    variables,
    with_item,
    with_keyword,
)
from .training_step import TrainingStep


def callers(script: Script, function: ast.FunctionDef) -> list[ast.Call]:
    """Every call of a function whose signature is about to change."""
    mentions = [n for n in script.nodes if isinstance(n, ast.Name) and n.id == function.name]
    found = [script.parent(name) for name in mentions]
    plain = all(getattr(call, "func", None) is name for call, name in zip(found, mentions))
    if not (found and plain) or function not in script.tree.body or function.decorator_list:
        raise Refusal(f"{function.name}() is not simply called from this script")
    for call in found:
        if find(call, ast.Starred) or any(keyword.arg is None for keyword in call.keywords):
            raise Refusal(f"{quote(call)} unpacks its arguments")
    return found


def pass_down(
    script: Script, function: ast.FunctionDef, sites: list[ast.Call], name: str, optional: bool
) -> None:
    """Give a function the guard as a new parameter.

    Args:
      optional: There may be no guard. The parameter comes last, so that no other call changes.
    """
    required = len(function.args.args) - (0 if optional else len(function.args.defaults))
    index = max(required, 0)
    by_position = required >= 0 and all(len(call.args) <= index for call in sites)
    new = cst.Param(cst.Name(name), cst.Annotation(cst.Name("Guard")))
    if optional:
        new = statement(f'def _({name}: "Guard | None" = None): ...').params.params[0]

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
    for call in sites:
        script.edit(call, lambda old: with_keyword(old, name, name))


def _has_stars(function: ast.FunctionDef) -> bool:
    return bool(function.args.vararg or function.args.kwarg or function.args.kwonlyargs)


def epoch_loop(script: Script, inner: ast.AST) -> Any:
    """The outermost loop around a node in its function; without one, the node's statement."""
    chain = [inner, *script.ancestors(inner)]
    chain = chain[: chain.index(script.enclosing(inner, ast.FunctionDef))]
    statements = [up for up in chain if isinstance(up, ast.stmt)]
    loops = [up for up in statements if isinstance(up, (ast.For, ast.While))]
    return loops[-1] if loops else statements[0]


class GuardSetup:
    """The function that makes the optimizer, and the statement there that starts training."""

    def __init__(self, edit: LevelEdit, step: TrainingStep) -> None:
        script = self._script = edit.script
        self._step = step
        self.function, self.calls = step.function, []
        self._given = {name: name for name in variables(step.function)}
        self._settings: list[ast.stmt] = []
        inner = step.loop
        if step.optimizer in parameters(step.function):
            if step.function.name in edit.exported:
                name = step.function.name
                raise Refusal(f"another script imports {name}(), and would not pass it a guard")
            self.calls = callers(script, step.function)
            inner = self.calls[0]
            self.function = script.enclosing(inner, ast.FunctionDef)
            if len(self.calls) > 1 or self.function is None:
                raise Refusal(f"{step.function.name}() is not called once, from a function")
            given = dict(zip(parameters(step.function), inner.args))
            given.update({keyword.arg or "": keyword.value for keyword in inner.keywords})
            self._given = {name: text(value) for name, value in given.items()}
        self.start = epoch_loop(script, inner)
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

    def scaler_is_enabled_by(self, condition: str) -> bool:
        """Whether the scaler is made with ``enabled=condition``."""
        scaler = self._given.get(self._step.scaler)
        made = [node for node in find(self.function, ast.Assign) if assigned(node) == scaler]
        return len(made) == 1 and f"enabled={condition}" in map(spelled, find(made[0], ast.keyword))

    def translate(self, expression: ast.expr) -> str:
        """An expression of the training loop, for use here."""
        moved, settings = copy.deepcopy(expression), self._settings_of(expression)
        for name in find(moved, ast.Name):
            if name.id in variables(self._step.function) - changed(*settings):
                name.id = self.outer_name(name.id)
        during = find(self.start, ast.Attribute)
        during += find(self._step.function, ast.Attribute) if self.calls else []
        for read in (part for node in (moved, *settings) for part in find(node, ast.Attribute)):
            for node in during:
                if isinstance(node.ctx, ast.Store) and node.attr == read.attr:
                    raise Refusal(f"{quote(read)} changes during the run")
        self._settings += [node for node in settings if node not in self._settings]
        return spelled(moved)

    def _settings_of(self, expression: ast.expr) -> list[ast.stmt]:
        """The statements before the loop that work out its variables from ``params`` alone."""
        function = self._step.function
        own = names(expression) & names(function, context=ast.Store) if self.calls else set()
        settings = [node for node in function.body if changed(node) & own]
        for node in settings:
            reads = (names(node) - changed(*settings)) & variables(function)
            fixed = is_pure(node) and all(self.outer_name(name) == name for name in reads)
            if not fixed or changed(node) & variables(self.function) or holds([node], expression):
                raise Refusal(f"{quote(node)} cannot be worked out before the first epoch")
        return settings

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
        config = ["step_scheduler=False"] if step.steps_scheduler_itself else []
        if step.clip_norm is not None:
            config.append(f"clip_norm={self.translate(step.clip_norm)}")
        if is_mean(script, step.forward):
            config.append('loss_reduction="mean"')
            edit.record("the guard is told that the loss is a mean")
        if config:
            arguments.append(call_code("config=GuardConfig", config))
        new = [statement(call_code(f"{name} = Guard", arguments))]
        new += self._resume(edit, name)
        if step.guarded_if:
            chosen = statement(f"if {self.translate(step.guarded_if)}: ...")
            new = [statement(f"{name} = None"), chosen.with_changes(body=cst.IndentedBlock(new))]
        settings = sorted(self._settings, key=lambda node: node.lineno)
        new = [script.cst_of(node).deep_clone() for node in settings] + new
        above = blank_lines(script.cst_of(self.start)) or [BLANK]
        script.insert_before(self.start, new[0].with_changes(leading_lines=above), *new[1:])
        if amp_dtype:
            self._drop_unused(settings)

    def _drop_unused(self, settings: list[ast.stmt]) -> None:
        """In the training function, what only its autocast read is no longer needed."""
        function, script = self._step.function, self._script
        hidden = [*settings, *getattr(self._step.forward.anchor, "items", ())]
        unused = {name for name in changed(*settings) if not uses(function, name, hidden)}
        never_read = "|".join(unused - names(*settings, context=ast.Load))
        for node in settings:
            if unused == changed(*settings):
                script.replace(node)
            elif never_read:
                for old in find(node, ast.Assign):
                    code = ast.get_source_segment(script.code, old) or text(old)
                    script.rewrite(old, re.sub(rf"^([\w, ]*?)\b({never_read})\b", r"\1_", code))

    def _check_schedule(self) -> None:
        """A rate that is set behind the guard's back would undo its back-off."""
        step = self._step
        for call in find(self.start, ast.Call) + find(step.function, ast.Call):
            schedules = callee(call) in ("step", "step_epoch") and "sched" in text(call.func)
            if schedules and not step.scheduler:
                raise Refusal(f"{quote(call)} is outside the step, so a rollback would miss it")

    def _resume(self, edit: LevelEdit, guard: str) -> list[Any]:
        """``guard.resume(checkpoints)``, under the test that the checkpoint is loaded under."""
        earlier: list[Any] = self.function.body
        earlier = [node for node in earlier if node.end_lineno < self.start.lineno]
        restores = [call for node in earlier for call in calls(node, "load_state_dict")]
        restored = {root(argument) for call in restores for argument in call.args}
        for node in earlier:
            for load in find(node, ast.Assign):
                name = assigned(load)
                loads = re.fullmatch(r"(load|resume)_checkpoint\w*", callee(load.value))
                if not (loads and name) or name in names(self.function, context=ast.Del):
                    continue
                code = f"{guard}.resume({name})"
                tested = any(isinstance(s, ast.If) and name in names(s.test) for s in earlier)
                if name in map(assigned, earlier):
                    return [statement(code)]
                if isinstance(node, ast.If) and node.body == [load] and not node.orelse:
                    if name in restored:
                        return [statement(f"if {spelled(node.test)}:\n    {code}")]
                elif tested:
                    return [statement(code)]
        if "load_checkpoint" in self._script.code or "torch.load" in self._script.code:
            edit.note(
                f"Left to do: after building the guard, call {guard}.resume(checkpoint) with the"
                " dict that the run resumes from, or a restart forgets quarantine and back-off."
            )
        return []
