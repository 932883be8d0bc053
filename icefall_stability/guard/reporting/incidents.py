"""``incidents.jsonl``, which rank 0 keeps."""

from __future__ import annotations

import json
import logging
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...events import INCIDENTS_VERSION, Event
from ...files import append_lines


class IncidentFile:
    """One line of JSON for each warning. A full disk costs only the line."""

    def __init__(self, path: Path, params: Mapping[str, Any]) -> None:
        self._path = path
        self._params = params

    def __call__(self, event: Event) -> None:
        if event.level < logging.WARNING:
            return
        now, epoch = time.strftime("%Y-%m-%d %H:%M:%S"), self._params.get("cur_epoch")
        record = {"version": INCIDENTS_VERSION, "time": now, "epoch": epoch, **event.as_json()}
        line = json.dumps(record, default=str) + "\n"
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            append_lines(self._path, line.encode())
        except OSError as error:
            logging.error(f"Could not write to {self._path}: {error}")
