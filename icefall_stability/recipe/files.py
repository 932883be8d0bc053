"""The recipe's stored files: written whole or not at all, and read with their version checked."""

from __future__ import annotations

import gzip
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .. import InputError, atomic_write

VERSION = 1


def require_known_version(version: Any, path: Path | str) -> None:
    if version not in range(1, VERSION + 1):
        raise InputError(
            f"{path} has format version {version!r}; this recipe reads up to {VERSION}."
            " Upgrade icefall_stability."
        )


def write_json(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"version": VERSION, **content}, indent=2, ensure_ascii=False)
    with atomic_write(path) as file:
        file.write(f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        version = content.pop("version")
    except (OSError, ValueError, LookupError, AttributeError, TypeError) as error:
        raise InputError(f"Cannot read {path} ({error!r}). Delete it and run again.") from None
    require_known_version(version, path)
    return content


def write_manifest(path: Path, cuts: Iterable[Any]) -> None:
    """Write lhotse's ``.jsonl.gz``. Its own writer takes only a path, which it fills in place."""
    with atomic_write(path) as file, gzip.GzipFile(path.name, "wb", fileobj=file) as lines:
        for cut in cuts:
            lines.write(f"{json.dumps(cut.to_dict(), ensure_ascii=False)}\n".encode())
