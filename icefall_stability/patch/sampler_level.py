"""The second level: ``StableBucketingSampler`` for training, and what it asks of the loop."""

from __future__ import annotations

import ast
import re
from typing import Any

import libcst as cst

from .imports import package_names
from .level_edit import LevelEdit
from .running_totals import protect_divisions
from .script import Script
from .syntax import (
    BLANK,
    Refusal,
    assigned,
    callee,
    changed,
    names,
    parameters,
    quote,
    statement,
    text,
)

OLD, NEW = "DynamicBucketingSampler", "StableBucketingSampler"
SKIPS_BATCHES = re.compile(r"params\.get\(['\"]cur_batch_idx['\"], 0\)")
_PROTECTED_DIVISION = re.compile(r"/ (.*) if \1 else float\('inf'\)|or float\('inf'\)\) / ")
ARGUMENTS = frozenset(
    [
        "max_duration",
        "max_cuts",
        "num_buckets",
        "shuffle",
        "drop_last",
        "buffer_size",
        "shuffle_buffer_size",
        "seed",
        "world_size",
        "rank",
        "quadratic_duration",
        "num_cuts_for_bins_estimate",
        "duration_bins",
    ]
)

BY_HAND = f"""\
Where the training sampler is built:
    train_sampler = {NEW}(cuts_train, max_duration=..., ...)"""


def add_sampler(edit: LevelEdit) -> None:
    """Swap the class in a data module; in a training script, make resuming agree with it."""
    script = edit.script
    edit.present = NEW in package_names(script)
    spellings = {OLD} | {
        node.asname for node in script.nodes if isinstance(node, ast.alias) and node.name == OLD
    }
    built: list[Any] = [node for node in script.nodes if callee(node) in spellings]
    training = [call for call in built if _for_training(script, call)]
    for call in training:
        _check(script, call)
        script.edit(call, lambda old: old.with_changes(func=cst.Name(NEW)))
        _rename_in_log(script, call)
        edit.record(f"{NEW} for training; validation and test keep their samplers")
    if not (training or edit.present) and _builds_train_loader(script):
        raise Refusal(f"it builds no {OLD} for training")
    _stop_skipping(edit)
    edit.commit()
    _allow_empty_epoch(edit)


def _builds_train_loader(script: Script) -> bool:
    return any(
        isinstance(node, ast.FunctionDef) and node.name.startswith("train_dataloader")
        for node in script.nodes
    )


def _for_training(script: Script, call: ast.Call) -> bool:
    """Judged by the nearest name that says: the variable, the cuts, then the function."""
    function = script.enclosing(call, ast.FunctionDef)
    labels = [assigned(script.parent(call)), *map(text, call.args[:1])]
    for label in [*labels, function.name if function else ""]:
        words = set(re.findall("[a-z]+", label.lower()))
        if words & {"valid", "validation", "val", "dev", "test", "eval"}:
            return False
        if words & {"train", "training"}:
            return True
    return False


def _check(script: Script, call: ast.Call) -> None:
    if len(call.args) != 1 or isinstance(call.args[0], ast.Starred):
        raise Refusal(f"{NEW} takes one CutSet, and {quote(call)} may pass several")
    for keyword in call.keywords:
        if keyword.arg not in ARGUMENTS:
            raise Refusal(f"{NEW} may not take `{text(keyword)}`")
    if "max_duration" not in {keyword.arg for keyword in call.keywords}:
        raise Refusal(f"{quote(call)} sets no max_duration")
    for node in script.nodes:
        if callee(node) == "isinstance" and OLD in text(node):
            raise Refusal(f"{quote(node)} would change its answer")


def _rename_in_log(script: Script, call: ast.Call) -> None:
    def rename(old: cst.Call) -> cst.Call:
        string: Any = old.args[0].value
        if not isinstance(string, cst.SimpleString):
            return old
        return old.with_deep_changes(string, value=string.value.replace(OLD, NEW))

    for sibling in script.block(script.enclosing(call, ast.stmt)):
        if re.fullmatch(rf"logging\.info\('Using {OLD}\.?'\)", text(sibling)):
            script.edit(sibling.value, rename)  # type: ignore[attr-defined]


def _restores_sampler(script: Script) -> bool:
    return any(
        isinstance(node, ast.keyword) and node.arg == "sampler_state_dict" for node in script.nodes
    )


def _stop_skipping(edit: LevelEdit) -> None:
    """Some loops skip the batches before a checkpoint, which our sampler has left out already."""
    script = edit.script
    if edit.present or not _restores_sampler(script):
        return
    node: Any
    for node in script.nodes:
        if not (assigned(node) and node.value and SKIPS_BATCHES.fullmatch(text(node.value))):
            continue
        function = script.enclosing(node, ast.FunctionDef)
        siblings = script.block(node)
        if function is None or node is siblings[-1] or "train_dl" not in names(function):
            raise Refusal(f"{quote(node)} would skip batches that {NEW} has left out already")
        code = (
            f"if isinstance(train_dl.sampler, {NEW}):\n"
            f"    {assigned(node)} = 0  # this sampler resumes at the right batch by itself"
        )
        following = siblings[siblings.index(node) + 1]
        script.insert_before(following, statement(code))
        edit.record(f"no second skip of batches when {NEW} resumes")


def _preset_indexes(script: Script, function: ast.FunctionDef) -> bool:
    """Set a batch index that is read after the loop, and would not exist without a batch."""
    unset = []
    for at, loop in enumerate(function.body):
        if isinstance(loop, ast.For) and "train_dl" in names(loop.iter):
            later = names(*function.body[at + 1 :], context=ast.Load) & changed(loop)
            later -= changed(*function.body[:at]) | set(parameters(function))
            unset = [name for name in sorted(later) if name.endswith("batch_idx")]
            for name in unset:
                script.insert_before(loop, statement(f"{name} = -1", [BLANK]))
    return bool(unset)


def _allow_empty_epoch(edit: LevelEdit) -> None:
    """Resuming from a checkpoint at an epoch's last batch leaves that epoch nothing to do."""
    script = edit.script
    if not _restores_sampler(script):
        return
    for function in script.functions:
        if "train_dl" not in names(function):
            continue
        if protect_divisions(script, function) | _preset_indexes(script, function):
            edit.record("an epoch with no batches left after a resume ends cleanly")
    edit.present |= bool(_PROTECTED_DIVISION.search(text(script.tree)))
