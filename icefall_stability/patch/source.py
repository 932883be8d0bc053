"""Apply the levels to one script's text. A level that does not fit leaves no trace."""

from __future__ import annotations

import builtins
import symtable
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import libcst as cst

from . import guard_level, helpers_level, sampler_level
from .imports import update_imports
from .layout import wrap_long_lines
from .level_edit import LevelEdit
from .limits import check_limits
from .script import Script
from .syntax import OutOfReach, Refusal

_LEVELS = {
    "helpers": (helpers_level.add_helpers, helpers_level.BY_HAND),
    "sampler": (sampler_level.add_sampler, sampler_level.BY_HAND),
    "guard": (guard_level.add_guard, guard_level.BY_HAND),
}
LEVELS = tuple(_LEVELS)
_WITHOUT_A_GUARD = """\
The helpers still check the grad scale and give advice when it collapses. The sampler,
`icefall-stability check-data` and `icefall-stability doctor` need no guard either."""
_SAVE = "save it as UTF-8"


@dataclass
class LevelResult:
    """What became of one level."""

    done: list[str] = field(default_factory=list)
    present: bool = False
    notes: list[str] = field(default_factory=list)
    left_out: str = ""
    """Why the level does not fit, and how to add it by hand."""


@dataclass
class Patched:
    code: str
    data: bytes
    """The code in the script's own encoding."""
    levels: dict[str, LevelResult]


def patch_source(
    source: str | bytes,
    levels: Collection[str] = LEVELS,
    exported: Collection[str] = (),
    guard_parameters: Mapping[str, str] | None = None,
) -> Patched:
    """Edit a script.

    Args:
      exported: Names that other scripts import from this one.
      guard_parameters: As :func:`.neighbours.guard_parameters` gives them.

    Raises:
      Refusal: The text is not Python that can be edited without changing anything else.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the script's own invalid escapes are not our business
        script, outcomes = _parse(source), {}
        undefined = undefined_names(script.code)
        for level in (level for level in LEVELS if level in levels):
            add, by_hand = _LEVELS[level]
            edit = LevelEdit(script, exported, guard_parameters or {})
            try:
                add(edit)
                edit.commit()
                if edit.script is not script:
                    edited = wrap_long_lines(script, update_imports(script, edit.script, exported))
                    _verify(edited.code, undefined)
                    script = edited
            except Refusal as reason:
                advice = _WITHOUT_A_GUARD if isinstance(reason, OutOfReach) else by_hand
                outcomes[level] = LevelResult(left_out=f"{reason}.\n{advice}")
            except (SyntaxError, cst.CSTValidationError, cst.ParserSyntaxError) as error:
                why = f"the edit would be invalid ({error})"
                outcomes[level] = LevelResult(left_out=f"{why}.\n{by_hand}")
            else:
                outcomes[level] = LevelResult(edit.done, edit.present, edit.notes)
            script.discard_edits()
    return Patched(script.code, script.module.bytes, outcomes)


def undefined_names(code: str) -> set[str]:
    """The global names that the code reads and never binds."""
    top = symtable.symtable(code, "script", "exec")
    bound = {s.get_name() for s in top.get_symbols() if s.is_assigned() or s.is_imported()}
    read, tables = set(), [top]
    while tables:
        table = tables.pop()
        tables += table.get_children()
        read |= {s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global()}
    return read - bound - set(dir(builtins))


def _parse(source: str | bytes) -> Script:
    check_limits(source)
    try:
        compile(source, "script", "exec", dont_inherit=True)
        module = cst.parse_module(source)
    except SyntaxError as error:
        where, fix = (f"line {error.lineno}", "mend it") if error.lineno else ("it", _SAVE)
        raise Refusal(f"{where} is not valid Python ({error.msg}); {fix}") from None
    except (ValueError, cst.ParserSyntaxError) as error:
        raise Refusal(f"it cannot be read as Python ({error}); {_SAVE}") from None
    if source != (module.code if isinstance(source, str) else module.bytes):
        raise Refusal("its unusual line ends or spaces would not survive; run black on it first")
    return Script(module)


def _verify(code: str, undefined_before: set[str]) -> None:
    compile(code, "script", "exec", dont_inherit=True)
    missing = undefined_names(code) - undefined_before
    if missing:
        raise Refusal(f"the edit would leave `{min(missing)}` undefined")
