"""Look inside a torch checkpoint without running any of it.

A checkpoint is a zip of one pickle and raw tensors. Here every class and function that the pickle
names is replaced by an inert one, so nothing is imported or called, and torch is not needed.
"""

from __future__ import annotations

import pickle
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

_CHUNK_BYTES = 1 << 24
_LARGEST_PICKLE = 1 << 28
# A float is NaN or infinite when all the bits of its exponent are set.
_EXPONENTS = {
    "HalfStorage": ("<u2", 0x7C00),
    "BFloat16Storage": ("<u2", 0x7F80),
    "FloatStorage": ("<u4", 0x7F80_0000),
    "DoubleStorage": ("<u8", 0x7FF0_0000_0000_0000),
}


class Unreadable(Exception):
    """The file is cut short, damaged, or not in torch's zip format."""


class _Storage(NamedTuple):
    kind: str
    key: str


class _Inert(dict):
    """Stands in for any object: it keeps its arguments and items, and does nothing."""

    args: tuple[Any, ...] = ()

    def __init__(self, *args: Any, **_: Any) -> None:
        self.args = args

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *args: Any) -> _Inert:
        return _Inert(*args)

    def _ignore(self, *_: Any) -> None:
        pass

    __setstate__ = append = extend = add = _ignore


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(name, (_Inert,), {})

    def persistent_load(self, pid: Any) -> _Storage:
        return _Storage(pid[1].__name__, str(pid[2]))


class Weights:
    """The ``model`` and ``model_avg`` of one checkpoint. Raises ``Unreadable``."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with zipfile.ZipFile(path) as archive:
                entry = next(e for e in archive.infolist() if e.filename.endswith("/data.pkl"))
                if entry.file_size > _LARGEST_PICKLE:
                    raise ValueError("its pickle is too large")
                with archive.open(entry) as file:
                    content = _InertUnpickler(file).load()
            self._folder = entry.filename.removesuffix("data.pkl")
            step = content.get("batch_idx_train")
            self.step: int | None = step if isinstance(step, int) else None
            parts = {k: content[k] for k in ("model", "model_avg") if content.get(k) is not None}
            self._tensors = {
                f"{part}.{name}": storage
                for part, state in (parts or {"model": content}).items()
                for name, value in state.items()
                if (storage := _storage(value)) and storage.kind in _EXPONENTS
            }
        except Exception as error:  # a damaged pickle can raise anything
            raise Unreadable(str(error) or type(error).__name__) from None

    def first_non_finite(self) -> str | None:
        """The name of the first tensor that holds a NaN or an infinity."""
        import numpy as np

        try:
            with zipfile.ZipFile(self.path) as archive:
                for storage, name in {s: n for n, s in self._tensors.items()}.items():
                    dtype, mask = _EXPONENTS[storage.kind]
                    exponent = np.array(mask, dtype)
                    with archive.open(f"{self._folder}data/{storage.key}") as file:
                        while chunk := file.read(_CHUNK_BYTES):
                            if ((np.frombuffer(chunk, dtype) & exponent) == exponent).any():
                                return name
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile) as error:
            raise Unreadable(str(error)) from None
        return None


def _storage(value: Any) -> _Storage | None:
    """A tensor is rebuilt from its storage, and a parameter from its tensor."""
    for _ in range(3):
        value = value.args[0] if isinstance(value, _Inert) and value.args else value
    return value if isinstance(value, _Storage) else None
