"""Read the plain entries of a checkpoint without its tensors, and without running its code."""

from __future__ import annotations

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any


class _Opaque(dict):
    """Stands in for every class and function that the pickle names."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def _ignore(self, *args: Any) -> None:
        pass

    __setstate__ = __call__ = append = extend = _ignore

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return OrderedDict if (module, name) == ("collections", "OrderedDict") else _Opaque

    def persistent_load(self, pid: Any) -> None:
        return None


def peek(path: Path) -> dict[str, Any]:
    """The checkpoint's numbers, strings and containers; empty if the file cannot be read."""
    try:
        with zipfile.ZipFile(path) as archive:
            name = next(n for n in archive.namelist() if n.endswith("/data.pkl"))
            with archive.open(name) as file:
                return dict(_PlainUnpickler(file).load())
    except Exception:  # a damaged pickle can raise anything
        return {}
