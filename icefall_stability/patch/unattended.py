"""What a guarded script needs in order to be left alone on a cluster. Each edit is made only where
it is missing."""

from __future__ import annotations

import ast
from typing import Any

import libcst as cst

from .guard_setup import epoch_loop
from .guarded_loop import GuardedLoop, find_guarded_loop
from .level_edit import LevelEdit
from .script import Script
from .syntax import (
    BLANK,
    Refusal,
    assigned,
    call_code,
    callee,
    calls,
    find,
    names,
    receiver,
    spelled,
    statement,
    text,
)


def make_unattended(edit: LevelEdit) -> None:
    for add in (_add_flags, _pass_writer, _resume_unfinished, _forward_signals):
        loop = find_guarded_loop(edit.script)
        assert loop is not None
        try:
            add(edit, loop)
        except Refusal as refusal:
            edit.script.discard_edits()
            edit.note(f"Left to do: {refusal}.")
        edit.commit()


def _add_flags(edit: LevelEdit, found: GuardedLoop) -> None:
    script, (built, given) = edit.script, _construction(found)
    config = given.get("config")
    if "GuardConfig.add_arguments" in script.code or "params" not in given:
        return
    place = _where_the_parser_is_complete(script)
    if place is None or (config and callee(config) != "GuardConfig") or (config and config.args):
        raise Refusal(
            "for --guard-* flags, call GuardConfig.add_arguments(parser), and pass the guard"
            " config=GuardConfig.from_params(params)"
        )
    before, parser = place
    script.insert_before(before, statement(f"GuardConfig.add_arguments({parser})", [BLANK]))
    settings = [spelled(given["params"]), *map(spelled, config.keywords if config else ())]
    _set_argument(script, built, "config", call_code("config=GuardConfig.from_params", settings))
    edit.record("each setting of the guard is a --guard-* flag")


def _where_the_parser_is_complete(script: Script) -> tuple[ast.stmt, str] | None:
    """The statement that returns or uses it, and its name."""
    parsing: list[Any] = calls(script.tree, "parse_args")
    if len(parsing) != 1:
        return None
    use, parser = script.enclosing(parsing[0], ast.stmt), parsing[0].func.value
    if isinstance(parser, ast.Name):
        block: list[Any] = script.block(use)
        made = [s.value for s in block if assigned(s) == parser.id]
        function = script.function(callee(made[0])) if len(made) == 1 else None
    else:
        function = script.function(callee(parser))
    last = function.body[-1] if function else None
    if isinstance(last, ast.Return) and isinstance(last.value, ast.Name):
        return last, last.value.id
    return (use, parser.id) if isinstance(parser, ast.Name) else None


def _pass_writer(edit: LevelEdit, found: GuardedLoop) -> None:
    built, given = _construction(found)
    earlier = [node for node in found.setup.body if (node.end_lineno or 0) < built.lineno]
    if "tb_writer" not in given and any(_always_sets(node, "tb_writer") for node in earlier):
        _set_argument(edit.script, built, "tb_writer", "tb_writer=tb_writer")
        edit.record("the guard's curves and events go to TensorBoard")


def _always_sets(node: ast.stmt, name: str) -> bool:
    if isinstance(node, ast.If):
        return all(any(_always_sets(s, name) for s in part) for part in (node.body, node.orelse))
    return assigned(node) == name


def _resume_unfinished(edit: LevelEdit, found: GuardedLoop) -> None:
    script, (built, given) = edit.script, _construction(found)
    if calls(found.setup, "resume_unfinished") or "params" not in given:
        return
    sites = (
        [found.loop] if found.function is found.setup else calls(found.setup, found.function.name)
    )
    epochs = epoch_loop(script, sites[0]) if len(sites) == 1 else None
    start = f"{text(given['params'])}.start_epoch"
    if not (isinstance(epochs, ast.For) and text(epochs.iter).startswith(f"range({start},")):
        raise Refusal(
            f"for a requeued job to go on by itself, begin the epochs at {start}, and call"
            f" {found.guard}.resume_unfinished() before them"
        )
    block = script.block(built)
    ours = [s for s in block[block.index(built) :] if found.guard in names(s) and s is not epochs]
    last = [s for s in ours if s.lineno < epochs.lineno][-1]
    script.replace(last, script.cst_of(last), statement(f"{found.guard}.resume_unfinished()"))
    edit.record("the same command goes on with an unfinished run")


def _forward_signals(edit: LevelEdit, found: GuardedLoop) -> None:
    script = edit.script
    if "forwarding_signals" in script.code:
        return
    for call in calls(script.tree, "spawn"):
        line = script.parent(call)
        if isinstance(line, ast.Expr) and receiver(call) in ("mp", "torch.multiprocessing"):
            old = script.cst_of(line)
            body = cst.IndentedBlock([old.with_changes(leading_lines=[])])
            new = statement("with forwarding_signals(): ...", old.leading_lines)
            script.replace(line, new.with_changes(body=body))
            edit.record("the ranks' parent passes SIGTERM on, and waits while they save")


def _construction(found: GuardedLoop) -> tuple[Any, dict[Any, Any]]:
    """The statement that builds the guard, and its keyword arguments."""
    assignments: list[Any] = find(found.setup, ast.Assign)
    built = next(node for node in assignments if callee(node.value) == "Guard")
    return built, {keyword.arg: keyword.value for keyword in built.value.keywords}


def _set_argument(script: Script, built: Any, name: str, code: str) -> None:
    call = built.value
    kept = [*call.args, *(keyword for keyword in call.keywords if keyword.arg != name)]
    arguments = [
        *(ast.get_source_segment(script.code, node) or spelled(node) for node in kept),
        code,
    ]
    head = f"{assigned(built)} = {text(call.func)}"
    above = [line for line in script.cst_of(built).leading_lines if not line.comment]
    new = call_code(head, arguments)
    script.replace(built, statement(new, [*above, *script.comments([built])]))
