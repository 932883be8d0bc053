"""Look inside a torch checkpoint without torch, and without running any of it."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

from ...checkpoint.metadata import Opaque, Storage, may_be_infinite, read_plain
from ...err import InputError
from ..nesting import DEEPEST, too_deep

_CHUNK_BYTES = 1 << 24
_LARGEST_PICKLE = 32_000_000  # bytes of all but the tensors; a large Zipformer's are under 1 MB
_MOST_EXPANSION = 100  # torch compresses nothing, but it loads a zip that was packed again
# Each type's bits, and those of its infinity. With the sign taken off, a NaN is any larger number.
_INFINITIES = {
    "HalfStorage": ("<i2", 0x7C00),
    "BFloat16Storage": ("<i2", 0x7F80),
    "FloatStorage": ("<i4", 0x7F80_0000),
    "DoubleStorage": ("<i8", 0x7FF0_0000_0000_0000),
}


class Unreadable(Exception):
    """The file is cut short, damaged, or not in torch's zip format."""


class Weights:
    """The ``model`` and ``model_avg`` of one checkpoint.

    Raises ``Unreadable``, or InputError for a file that is past the limits.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            _check_size(path)
            content = read_plain(path)
            if too_deep(content):
                raise _past_limit(path, f"is nested more than {DEEPEST} levels deep")
            step = content.get("batch_idx_train")
            self.step: int | None = step if isinstance(step, int) and 0 <= step < 1e12 else None
            self.params = [key for key in content if isinstance(key, str)]
            parts = {k: content[k] for k in ("model", "model_avg") if content.get(k) is not None}
            self._tensors = {
                f"{part}.{name}": storage
                for part, state in (parts or {"model": content}).items()
                for name, value in state.items()
                if (storage := _storage(value)) and storage.kind in _INFINITIES
            }
        except InputError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise Unreadable(str(error) or type(error).__name__) from None

    def first_non_finite(self) -> str | None:
        """The name of the first tensor that holds a NaN, or an infinity that is no mask's."""
        import numpy as np

        try:
            with zipfile.ZipFile(self.path) as archive:
                for storage, name in {s: n for n, s in self._tensors.items()}.items():
                    dtype, infinity = _INFINITIES[storage.kind]
                    largest = infinity if may_be_infinite(name) else infinity - 1
                    with archive.open(storage.entry) as file:
                        while chunk := file.read(_CHUNK_BYTES):
                            if (np.frombuffer(chunk, dtype) & np.iinfo(dtype).max).max() > largest:
                                return name
        except Exception as error:  # each of zip's compressions has errors of its own
            raise Unreadable(str(error)) from None
        return None


def _check_size(path: Path) -> None:
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
    if any(e.filename.endswith(".pkl") and e.file_size > _LARGEST_PICKLE for e in entries):
        raise _past_limit(path, f"has more than {_LARGEST_PICKLE // 10**6} MB beside its tensors")
    if sum(entry.file_size for entry in entries) > _MOST_EXPANSION * path.stat().st_size:
        raise _past_limit(path, f"unpacks to more than {_MOST_EXPANSION} times its size")


def _past_limit(path: Path, fault: str) -> InputError:
    return InputError(f"{path} {fault}, the limit for a checkpoint. Move it out of the exp dir.")


def _storage(value: Any) -> Storage | None:
    """A tensor is rebuilt from its storage, and a parameter from its tensor."""
    for _ in range(3):
        value = value.args[0] if isinstance(value, Opaque) and value.args else value
    return value if isinstance(value, Storage) else None
