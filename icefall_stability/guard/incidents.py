"""Tell the log and ``incidents.jsonl`` what the guard did."""

from __future__ import annotations

import json
import logging
import os
import time
from pathlib import Path
from typing import Any

VERSION = 1


class Incidents:
    """Every rank logs; rank 0 alone has the file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def record(self, kind: str, message: str, step: int, epoch: int | None, **details: Any) -> None:
        """One warning, and one line of JSON. A full disk costs only the line."""
        logging.warning(f"Stability guard: {kind} at step {step}: {message}")
        if self._path is None:
            return
        now = time.strftime("%Y-%m-%d %H:%M:%S")
        head = {"version": VERSION, "time": now, "kind": kind, "step": step, "epoch": epoch}
        line = json.dumps({**head, "message": message, **details}, default=str) + "\n"
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(self._path, "ab+") as file:
                if file.tell():  # a kill or a full disk may have cut the last line short
                    file.seek(-1, os.SEEK_END)
                    line = line if file.read(1) == b"\n" else "\n" + line
                file.write(line.encode())
        except OSError as error:
            logging.error(f"Could not write to {self._path}: {error}")
