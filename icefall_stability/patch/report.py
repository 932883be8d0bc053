"""Patch one file, and say what happened to it."""

from __future__ import annotations

import shlex
import textwrap
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from .links import file_to_edit, is_in_a_linked_recipe, links_to, links_to_redirect, location
from .neighbours import (
    guard_parameters,
    imported_names,
    local_imports,
    neighbours,
    training_scripts,
)
from .sampler_level import NEW, OLD, SKIPS_BATCHES
from .script_file import display_path, read_script, replace_script, unified_diff
from .source import LEVELS, LevelResult, patch_source
from .syntax import Refusal

_LISTED = 3


@dataclass
class Report:
    path: Path
    status: str = "not edited"
    failed: bool = True
    levels: dict[str, LevelResult] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    diff: bytes = b""
    code: str = ""
    """The script after the edit, written or not."""

    def __str__(self) -> str:
        entries = []
        for level, outcome in self.levels.items():
            entries += [f"{level}: {what}" for what in outcome.done]
            if outcome.left_out:
                entries.append(f"{level}: LEFT OUT, as {outcome.left_out}")
            entries += [f"{level}: {note}" for note in outcome.notes]
        return "\n".join([f"{self.path}: {self.status}", *map(_bullet, entries + self.notes)])


def patch_file(
    path: Path, levels: Collection[str], write: bool, together_with: Mapping[Path, str]
) -> Report:
    """Edit a script in place, or only work out the diff.

    Args:
      together_with: The locations of all files in this command, which need no reminder; each with
        its edited code, if it has had its turn.
    """
    report, file = Report(path), location(path)
    try:
        data = read_script(file)
        links = [] if file.is_symlink() else links_to(file)
        others = {
            other: together_with.get(file_to_edit(other, together_with)) or code
            for other, code in neighbours([file, *links]).items()
        }
        exported = imported_names([file, *links], others)
        patched = patch_source(data, levels, exported, guard_parameters(others))
        changed = patched.data != data
        link_notes = _link_notes(path, links, patched.code) if changed else []
        if changed and write:
            replace_script(file, data, patched.data)
        elif changed:
            report.diff = unified_diff(file, data, patched.data)
    except (Refusal, OSError) as error:
        report.status = f"not edited: {error}"
        return report
    except (RecursionError, MemoryError):  # Python's parser raises either
        report.status = "not edited: it chains too many operators or branches; split the longest"
        return report

    report.levels, report.code = patched.levels, patched.code
    outcomes = patched.levels.values()
    if changed:
        report.status, report.failed = "edited" if write else "would be edited", False
        others = {
            other: code
            for other, code in others.items()
            if file_to_edit(other, together_with) not in together_with
        }
        report.notes = link_notes + _sampler_notes(report, patched.code, others)
    elif any(outcome.present for outcome in outcomes):
        report.status, report.failed = "already patched", False
    elif not any(outcome.left_out or outcome.notes for outcome in outcomes):
        rest = patch_source(data, set(LEVELS) - set(levels)).levels.values()
        if any(outcome.done or outcome.present for outcome in rest):
            report.status, report.failed = "nothing to do at the levels asked for", False
        else:
            report.status += ": found no training loop, grad-scale block or training sampler"
    return report


def untouched_note(folder: Path, patched: Collection[Path]) -> str:
    """Name the training scripts of a folder that are not among these locations; or empty."""
    rest = [path for path in training_scripts(folder) if file_to_edit(path, patched) not in patched]
    if not rest:
        return ""
    return (
        f"{folder} has training scripts that were not touched. To patch them, run\n"
        f"    icefall-stability patch {shlex.join(map(str, rest))}"
    )


def _link_notes(path: Path, links: list[Path], code: str) -> list[str]:
    """What the edit means for other recipes. Raises Refusal if it cannot be kept to this one."""
    real = path.resolve()
    name_it = f"name {display_path(real)}"
    if is_in_a_linked_recipe(path):
        raise Refusal(f"its folder is a symlink to another recipe; {name_it}, or copy the folder")
    if not path.is_symlink():
        return (
            [f"Through symlinks, the edit also reaches {_first_folders(links)}."] if links else []
        )
    notes = [f"A patched copy replaces this symlink. To edit the shared file instead, {name_it}."]
    if redirected := list(links_to_redirect(location(path))):
        notes.append(f"The links to it in {_first_folders(redirected)} go to its former target.")
    # Python runs a symlinked script in the folder of its target, and a copy in its own.
    for name in local_imports(real, code) if "__main__" in code else ():
        if not path.with_name(name).exists():
            raise Refusal(f"a copy of it would not find {name}; link that file here, or {name_it}")
        if path.with_name(name).resolve() != real.with_name(name).resolve():
            notes.append(f"The copy imports the {name} beside it, and no longer its target's.")
    return notes


def _sampler_notes(report: Report, code: str, others: dict[Path, str]) -> list[str]:
    """The sampler level has a half in the data module and a half in the training scripts."""
    if "sampler" not in report.levels:
        return []
    unpatched = {path: other for path, other in others.items() if NEW not in other}
    if f"{NEW}(" in code:
        skipping = [
            path
            for path, other in unpatched.items()
            if SKIPS_BATCHES.search(other) and "sampler_state_dict=" in other
        ]
        advice = (
            f"Left to do: with --start-batch, {len(skipping)} of the scripts that use this file"
            " would skip batches that the new sampler has left out already. Run\n"
            f"    icefall-stability patch --levels sampler {_shell_words(skipping)}"
        )
        return [advice] if skipping else []
    modules = [
        path
        for path, other in unpatched.items()
        if path.parent == report.path.parent.resolve()
        and f"{OLD}(" in other
        and f"from {path.stem} import" in code
        and "def train_dataloaders" in other
    ]
    advice = (
        "The sampler is built in another file. For batches without tails and an exact"
        f" --start-batch, run\n    icefall-stability patch {_shell_words(modules)}"
    )
    return [advice] if modules else []


def _shell_words(paths: list[Path]) -> str:
    return shlex.join(map(display_path, paths))


def _first_folders(paths: list[Path]) -> str:
    folders = ["/".join(path.parent.parts[-3:]) for path in paths[:_LISTED]]
    return ", ".join(folders) + (f" and {len(paths) - _LISTED} more" if paths[_LISTED:] else "")


def _bullet(entry: str) -> str:
    first, _, rest = entry.partition("\n")
    head = textwrap.fill(
        first,
        96,
        initial_indent="  - ",
        subsequent_indent="    ",
        break_long_words=False,
        break_on_hyphens=False,
    )
    return f"{head}\n{textwrap.indent(rest, '    ')}" if rest else head
