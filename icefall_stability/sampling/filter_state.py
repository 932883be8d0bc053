"""What a filter's answers can depend on, as bytes to compare over time and between ranks."""

from __future__ import annotations

import mmap
import pickle
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_MOST_BYTES = 2 << 20  # a BPE model has a fraction of this; a larger state is slow to compare


def state_of(filters: Any) -> bytes | None:
    """The filters' code and variables; None if these are too large or cannot be pickled.

    >>> seen = set()
    >>> def is_new(name):
    ...     return name not in seen and not seen.add(name)
    >>> before = state_of([is_new])
    >>> state_of([is_new]) == before, is_new("a"), state_of([is_new]) == before
    (True, True, False)
    """
    with mmap.mmap(-1, _MOST_BYTES) as buffer:  # a file that refuses to grow
        try:
            _Pickler(buffer).dump([(keep, _class_members(keep)) for keep in filters])
        except Exception:  # the user's objects may raise anything
            return None
        return buffer[: buffer.tell()]


class _Pickler(pickle.Pickler):
    """Writes functions by their content, where pickle would write their name. Is never loaded."""

    def __init__(self, file: Any) -> None:
        super().__init__(file)
        self._functions: set[FunctionType] = set()

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            if value in self._functions:
                return value.__qualname__
            self._functions.add(value)
            code, defaults = value.__code__, [value.__defaults__, value.__kwdefaults__]
            outer = [cell.cell_contents for cell in value.__closure__ or ()]
            return [code, defaults, vars(value), outer, [*map(value.__globals__.get, _names(code))]]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names]
        if isinstance(value, MethodType):
            return [value.__self__, value.__func__]
        if isinstance(value, (ModuleType, type)):
            return value.__name__
        if isinstance(value, (set, frozenset)):
            return repr(sorted(map(repr, value)))  # each process has an order of its own
        return None


def _class_members(keep: Any) -> list[Any]:
    members = vars(type(keep)).items()
    return [value for name, value in members if name == "__call__" or not name.startswith("__")]


def _names(code: CodeType) -> list[str]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names(nested))]
