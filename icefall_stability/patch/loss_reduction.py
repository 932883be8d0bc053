"""Tell from a script whether its loss is a sum over the utterances or a mean.

The guard needs to know when it splits a batch. icefall's ``MetricsTracker`` holds sums, so the way
in which a script logs its loss says which it is.
"""

from __future__ import annotations

import ast
import re
from typing import Any

from .loss_fn import Forward, loss_code
from .script import Script
from .syntax import assigned, callee, changed, find, root, text

_COUNTS = ("'frames'", "'samples'", "'utterances'")
_IS_MEAN = re.compile(
    r"[\w.]+(\(.*\))?\.mean\(\)|[\w.]+\(.*reduction='mean'[^()]*\)"
    r"|\w+ / (batch_size|num_frames|len\(.*\)|\S*\.size\(0\)|\S*\.shape\[0\])"
)
_MAY_BE_MEAN = re.compile(r"reduction='mean'|loss\w*\.mean\(\)|\bloss (/=|= loss /)")


def is_mean(script: Script, forward: Forward) -> bool:
    """Whether the loss ends as an average, or is multiplied by the batch's size to be logged."""
    code = loss_code(script, forward.statements)
    steps = [s for part in code for s in find(part, ast.Assign, ast.AugAssign)]
    steps = [s for s in steps if "loss" in changed(s) and not script.function(callee(s.value))]
    steps.sort(key=lambda node: node.lineno)
    last = [node.value for node in steps[-1:] if assigned(node)]
    if any(_IS_MEAN.fullmatch(text(value)) for value in (forward.loss, *last)):
        return True
    entries = _entries(code)
    counts = [node for node in entries if text(node.targets[0].slice) in _COUNTS]
    sizes = {text(part) for node in counts for part in (node.targets[0], node.value)}
    return any(
        isinstance(node.value, ast.BinOp)
        and isinstance(node.value.op, ast.Mult)
        and sizes & {text(node.value.left), text(node.value.right)}
        for node in _logged_losses(entries)
    )


def is_sum(script: Script, forward: Forward) -> bool:
    """Whether the loss is logged as it is, and nothing suggests a mean."""
    code = loss_code(script, forward.statements)
    values = [text(node.value) for node in _logged_losses(_entries(code))]
    whole = "\n".join(map(text, code))
    summed = "reduction='sum'" in whole or any(value.endswith(".item()") for value in values)
    return summed and not _MAY_BE_MEAN.search(whole)


def _entries(code: list[ast.stmt]) -> list[Any]:
    """The assignments such as ``info["frames"] = ...``."""
    found = [node for part in code for node in find(part, ast.Assign)]
    items = [node for node in found if isinstance(node.targets[0], ast.Subscript)]
    return [node for node in items if "info" in root(node.targets[0])]


def _logged_losses(entries: list[Any]) -> list[Any]:
    """The entry named ``loss``; without one, those that a loop over a dict of losses makes."""
    named = [node for node in entries if text(node.targets[0].slice) == "'loss'"]
    return named or [node for node in entries if isinstance(node.targets[0].slice, ast.Name)]
