"""Apply the levels to one script's text. A level that does not fit leaves no trace."""

from __future__ import annotations

import builtins
import symtable
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field

import libcst as cst

from . import guard, helpers, sampler
from .imports import update_imports
from .result import Attempt
from .script import Script
from .syntax import Unfit

_LEVELS = {
    "helpers": (helpers.add_helpers, helpers.BY_HAND),
    "sampler": (sampler.add_sampler, sampler.BY_HAND),
    "guard": (guard.add_guard, guard.BY_HAND),
}
LEVELS = tuple(_LEVELS)


@dataclass
class Outcome:
    """What became of one level."""

    done: list[str] = field(default_factory=list)
    present: bool = False
    notes: list[str] = field(default_factory=list)
    left_out: str = ""
    """Why the level does not fit, and how to add it by hand."""


@dataclass
class Patched:
    code: str
    levels: dict[str, Outcome]


def patch_source(
    code: str, levels: Collection[str] = LEVELS, exported: Collection[str] = ()
) -> Patched:
    """Edit a script.

    Args:
      exported: Names that other scripts import from this one.

    Raises:
      Unfit: The text is not Python that can be edited without changing anything else.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the script's own invalid escapes are not our business
        script, outcomes = _parse(code), {}
        undefined = undefined_names(code)
        for level in (level for level in LEVELS if level in levels):
            add, by_hand = _LEVELS[level]
            attempt = Attempt(script, exported)
            try:
                add(attempt)
                attempt.commit()
                if attempt.script is not script:
                    edited = update_imports(script, attempt.script, exported)
                    _verify(edited.code, undefined)
                    script = edited
            except (Unfit, SyntaxError, cst.CSTValidationError, cst.ParserSyntaxError) as error:
                script.discard_edits()
                why = error if isinstance(error, Unfit) else f"the edit would be invalid ({error})"
                outcomes[level] = Outcome(left_out=f"{why}.\n{by_hand}")
            else:
                outcomes[level] = Outcome(attempt.done, attempt.present, attempt.notes)
    return Patched(script.code, outcomes)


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


def _parse(code: str) -> Script:
    try:
        compile(code, "script", "exec", dont_inherit=True)
        module = cst.parse_module(code)
    except SyntaxError as error:
        where = f"line {error.lineno}" if error.lineno else "it"
        raise Unfit(f"{where} is not valid Python ({error.msg}); mend it first") from None
    except (ValueError, cst.ParserSyntaxError) as error:
        raise Unfit(f"it cannot be read as Python ({error})") from None
    script = Script(module)
    if script.code != code:
        raise Unfit("its unusual line ends or spaces would not survive; run black on it first")
    return script


def _verify(code: str, undefined_before: set[str]) -> None:
    compile(code, "script", "exec", dont_inherit=True)
    missing = undefined_names(code) - undefined_before
    if missing:
        raise Unfit(f"the edit would leave `{min(missing)}` undefined")
