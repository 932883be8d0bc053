"""Under SLURM: the file by which a run asks its batch script for a requeue.

A launcher's exit status cannot say so, since ``mp.spawn`` and ``torchrun`` turn it into 1.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
from pathlib import Path

from ...files import atomic_write

VERSION = 1

_REQUEST = "requeue"
_STARTS = "starts.json"
_MOST_STARTS = 3
"""From one step. The third passes over a batch that has ended the first two."""


def withdraw(folder: Path) -> None:
    """Remove the request of an earlier start."""
    with contextlib.suppress(OSError):
        (folder / _REQUEST).unlink()


def count_start(folder: Path, step: int) -> None:
    """Note that this job begins to train, from a step at which it may have begun before."""
    if job := os.environ.get("SLURM_JOB_ID"):
        before = _read_starts(folder)
        count = before.get("count", 0) if before.get("step") == step else 0
        starts = {"version": VERSION, "job": job, "step": step, "count": count + 1}
        with contextlib.suppress(OSError), atomic_write(folder / _STARTS) as file:
            file.write(json.dumps(starts).encode())


def ask(folder: Path, has_saved: bool = False) -> None:
    """Any rank may ask. A job that keeps ending with nothing new saved gives up."""
    if "SLURM_JOB_ID" not in os.environ:
        return
    starts = _read_starts(folder)
    if has_saved or starts.get("count", 0) < _MOST_STARTS:
        with contextlib.suppress(OSError):
            (folder / _REQUEST).touch()
    else:
        logging.error(
            f"Stability guard: this job has started {starts['count']} times from step"
            f" {starts['step']} and saved nothing later, so it asks for no further requeue."
        )


def _read_starts(folder: Path) -> dict[str, int]:
    """Empty for another job's, or for a damaged file."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        starts = json.loads((folder / _STARTS).read_bytes())
        if starts["version"] == VERSION and starts["job"] == os.environ["SLURM_JOB_ID"]:
            return {"step": int(starts["step"]), "count": int(starts["count"])}
    return {}
