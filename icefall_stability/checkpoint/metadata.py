"""Read the plain entries of a checkpoint without its tensors, and without running its code."""

from __future__ import annotations

import pickle
import re
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

from ..files import Unreadable, read_stored

_ALWAYS_FINITE = re.compile(r"(^|\.)(weight|bias|running_)[^.]*$|_weight$")


def may_be_infinite(name: str) -> bool:
    """Whether a tensor of this name can be infinite by design, as a mask is. None may be NaN.

    A state dict does not say which tensors are learnt, so this goes by torch's names for weights
    and running statistics. Whoever has the model holds all of its parameters to be finite too.

    >>> [may_be_infinite(n) for n in ("attn.mask", "attention_bias", "out.bias", "bn.running_var")]
    [True, True, False, False]
    """
    return not _ALWAYS_FINITE.search(name)


class Storage(NamedTuple):
    """Where a tensor's bytes lie in the checkpoint's zip."""

    kind: str
    """Such as ``FloatStorage``."""
    entry: str


class Opaque(dict):
    """Stands in for every class and function that the pickle names. It keeps its arguments."""

    args: tuple[Any, ...] = ()

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.args = args

    def _ignore(self, *args: Any) -> None:
        pass

    __setstate__ = __call__ = append = extend = _ignore

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)


class _PlainUnpickler(pickle.Unpickler):
    folder = ""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type(name, (Opaque,), {})

    def persistent_load(self, pid: Any) -> Storage:
        return Storage(pid[1].__name__, f"{self.folder}data/{pid[2]}")


def read_plain(path: Path) -> dict[str, Any]:
    """The checkpoint's numbers, strings and containers. A damaged file can raise anything."""
    with zipfile.ZipFile(path) as archive:
        name = next(n for n in archive.namelist() if n.endswith("/data.pkl"))
        with archive.open(name) as file:
            unpickler = _PlainUnpickler(file)
            unpickler.folder = name.removesuffix("data.pkl")
            return dict(unpickler.load())


def read_metadata(path: Path) -> dict[str, Any]:
    """The same, but empty if the file is missing or damaged.

    Raises:
      Unreadable: The storage does not hand it over, even after a wait.
    """
    try:
        return read_stored(path, read_plain)
    except Unreadable:
        raise
    except Exception:
        return {}
