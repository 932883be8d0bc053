"""Command-line flags for the fields of a dataclass of settings. This imports no torch."""

from __future__ import annotations

import argparse
from dataclasses import Field
from functools import partial
from typing import Any, Callable

from .err import InputError

_SWITCH = {
    **dict.fromkeys(("1", "true", "t", "yes", "y"), True),
    **dict.fromkeys(("0", "false", "f", "no", "n"), False),
}
_KINDS: dict[str, tuple[Callable[[str], Any], str, str]] = {
    "bool": (lambda word: _SWITCH[word.lower()], "0|1", "1 or 0"),
    "int": (int, "N", "a whole number"),
    "float": (float, "X", "a number"),
    "str": (str, "TEXT", "text"),
}
"""For each type: how a flag's word is read, and what it is called in the help and in errors."""


def add_flag(
    parser: Any,
    flag: str,
    kind: str,
    check: Callable[[Any], object] | None = None,
    **options: Any,
) -> None:
    """Add a flag. A switch takes icefall's ``1``, ``0``, ``true`` or ``false``, and alone means 1.

    Args:
      kind: The type as an annotation spells it, such as ``"bool"`` or ``"float | None"``.
      check: Raises InputError for a value that is out of range.
      options: Further arguments of ``add_argument``.

    >>> parser = argparse.ArgumentParser()
    >>> add_flag(parser, "--use-fp16", "bool")
    >>> [parser.parse_args(words).use_fp16 for words in (["--use-fp16"], ["--use-fp16", "no"])]
    [True, False]
    """
    name = kind.partition(" ")[0]
    if name == "bool":
        options.update(nargs="?", const=True)
    if not options.get("choices"):
        options.setdefault("metavar", _KINDS[name][1])
    parser.add_argument(flag, type=partial(_parse, kind, check), **options)


def add_field(parser: Any, flag: str, spec: Field[Any], **options: Any) -> None:
    """Add the flag of a field. Its metadata has the ``help``, and may have ``choices``, a
    ``metavar``, or a ``note`` to show in place of the default."""
    about = spec.metadata
    default = int(spec.default) if isinstance(spec.default, bool) else spec.default
    note = about.get("note", f"(default: {default})")
    options.update({key: about[key] for key in ("choices", "metavar") if key in about})
    add_flag(parser, flag, str(spec.type), help=f"{about['help']} {note}".strip(), **options)


def _parse(kind: str, check: Callable[[Any], object] | None, word: str) -> Any:
    name, _, optional = kind.partition(" ")
    if optional and word.lower() == "none":
        return None
    read, _, expected = _KINDS[name]
    try:
        value = read(word)
        if check:
            check(value)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    except (KeyError, ValueError):
        raise argparse.ArgumentTypeError(f"give {expected}, not {word!r}") from None
    return value
