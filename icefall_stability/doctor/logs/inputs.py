"""Find and read what a path holds: a log, standard input, or an exp dir."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...err import InputError
from .checkpoints import checkpoint_files
from .failures import Failure, read_failures
from .guard_verdict import add_verdict
from .incidents import add_incidents, read_incidents
from .log_reader import LogReader
from .series import RankLog
from .timeline import Timeline, build_timeline

_ICEFALL_LOGS = ("log/log-train*", "log-train*", "log/log-finetune*", "log/log-pretrain*")
_CAPTURES = ("*.log", "*.log.gz", "*.out", "log/*")


class Run(NamedTuple):
    timeline: Timeline
    logs: list[str]
    checkpoints: list[Path]
    thinned: bool
    failures: list[Failure]
    damaged_records: list[Path]


def read_run(paths: Sequence[str]) -> Run:
    """Read paths that all belong to one run."""
    logs: list[str] = []
    checkpoints: list[Path] = []
    incidents, status, failures, damaged = [], None, [], []
    for path in dict.fromkeys(paths):
        if path == "-" and sys.stdin.isatty():
            raise InputError("standard input is a terminal: pipe a log in, or name one.")
        if path != "-" and Path(path).is_dir():
            folder = Path(path)
            logs += _logs_in(folder)
            checkpoints += checkpoint_files(folder)
            if (record := folder / "stability" / "incidents.jsonl").is_file():
                incidents += read_incidents(record)
            if (file := folder / "stability" / "status.json").is_file():
                status = file
            records, unreadable = read_failures(folder)
            failures += records
            damaged += unreadable
        elif path.endswith(".pt"):
            raise InputError(f"{path} is a checkpoint: name the exp dir that holds it.")
        else:
            logs.append(path)

    reader = LogReader()
    for log in logs:
        reader.read(log)
    if not (reader.recognised or checkpoints or incidents or status or failures):
        raise InputError(
            f"found no icefall training log in {', '.join(paths)}. Name an exp dir, one of its"
            " log/log-train-* files, or a capture of the console; logs of decoding do not count."
        )
    timeline = build_timeline(reader.starts or [RankLog()])
    add_incidents(timeline, incidents)
    add_verdict(timeline.last, incidents, status)
    return Run(timeline, logs, checkpoints, reader.thinned, failures, damaged)


def _logs_in(folder: Path) -> list[str]:
    for patterns in (_ICEFALL_LOGS, _CAPTURES):
        found = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
        if found:
            return sorted(map(str, found))
    return []
