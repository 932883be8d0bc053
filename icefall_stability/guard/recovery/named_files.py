"""Checkpoints of the exp dir that the command names, which its next start has to find again.

icefall loads the file of ``--start-batch`` before there is a guard, and ``--keep-last-k`` may have
removed it by the time of a requeue. A hard link keeps it, at no cost while the file is there.
"""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any


class NamedFiles:
    """Rank 0's."""

    def __init__(self, exp_dir: Path, settings: Mapping[str, Any]) -> None:
        self._folder = exp_dir / "stability" / "named"
        texts = (v for v in settings.values() if isinstance(v, str) and v.endswith(".pt"))
        home = os.path.realpath(exp_dir)
        paths = (Path(text) for text in texts)
        self.paths = {exp_dir / p.name for p in paths if os.path.realpath(p.parent) == home}
        if start_batch := settings.get("start_batch"):
            self.paths.add(exp_dir / f"checkpoint-{start_batch}.pt")
        elif (start_epoch := settings.get("start_epoch") or 0) > 1:
            self.paths.add(exp_dir / f"epoch-{start_epoch - 1}.pt")
        self._kept: list[Path] = []

    def keep(self) -> None:
        """At the start. Links for an earlier command are dropped."""
        self.release()
        for path in self.paths:
            with contextlib.suppress(OSError):
                if path.is_file():
                    self._folder.mkdir(parents=True, exist_ok=True)
                    _link(path, self._folder / path.name)
                    self._kept.append(path)

    def put_back(self) -> None:
        """After the script may have removed them."""
        for path in self._kept:
            with contextlib.suppress(OSError):
                if not path.exists():
                    _link(self._folder / path.name, path)

    def release(self) -> None:
        """Once nothing is going to remove them any more."""
        self.put_back()
        self._kept = []
        shutil.rmtree(self._folder, ignore_errors=True)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # some file systems have no hard links
        shutil.copy2(source, target)
