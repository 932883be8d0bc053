"""Find and read what a path holds: a log, standard input, decoding results, or an exp dir."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ...err import InputError
from .checkpoints import Checkpoint, open_checkpoints
from .decodings import RESULT_FILE, Decoding, read_decodings, result_files
from .failures import Failure, read_failures
from .guard_files import read_incidents
from .guard_verdict import add_verdict
from .incidents import add_unlogged, complete_logged
from .log_reader import LogReader
from .series import RankLog
from .step_counts import correct_steps
from .timeline import Timeline, build_timeline, file_name

_ICEFALL_LOGS = ("log/log-train*", "log-train*", "log/log-finetune*", "log/log-pretrain*")
_CAPTURES = ("*.log", "*.log.gz", "*.out", "log/*")


class Run(NamedTuple):
    timeline: Timeline
    logs: list[str]
    checkpoints: list[Checkpoint]
    thinned: bool
    failures: list[Failure]
    damaged_records: list[Path]
    decodings: list[Decoding]


def read_run(paths: Sequence[str]) -> Run:
    """Read paths that all belong to one run."""
    logs: list[str] = []
    checkpoints: list[Checkpoint] = []
    results: list[Path] = []
    incidents, status, failures, damaged = [], None, [], []
    for path in dict.fromkeys(paths):
        if path == "-" and sys.stdin.isatty():
            raise InputError("standard input is a terminal: pipe a log in, or name one.")
        if path != "-" and Path(path).is_dir():
            folder = Path(path)
            logs += _logs_in(folder)
            results += result_files(folder)
            checkpoints += open_checkpoints(folder)
            if (record := folder / "stability" / "incidents.jsonl").is_file():
                incidents += read_incidents(record)
            if (file := folder / "stability" / "status.json").is_file():
                status = file
            records, unreadable = read_failures(folder)
            failures += records
            damaged += unreadable
        elif path.endswith(".pt"):
            raise InputError(f"{path} is a checkpoint: name the exp dir that holds it.")
        elif RESULT_FILE.fullmatch(Path(path).name) and Path(path).is_file():
            results.append(Path(path))
        else:
            logs.append(path)

    reader = LogReader()
    for log in logs:
        reader.read(log)
    decodings = read_decodings(results)
    if not (reader.recognised or checkpoints or incidents or status or failures or decodings):
        raise InputError(
            f"found no icefall training log in {', '.join(paths)}. Name an exp dir, one of its"
            " log/log-train-* files, or a capture of the console; logs of decoding do not count."
        )
    complete_logged(reader.starts, incidents)
    timeline = build_timeline(reader.starts or [RankLog()])
    add_unlogged(timeline, incidents)
    correct_steps(timeline, {file_name(c.path): c.step for c in checkpoints})
    add_verdict(timeline.last, incidents, status)
    return Run(timeline, logs, checkpoints, reader.thinned, failures, damaged, decodings)


def _logs_in(folder: Path) -> list[str]:
    for patterns in (_ICEFALL_LOGS, _CAPTURES):
        found = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
        if found:
            return sorted(map(str, found))
    return []
