"""What the doctor can say about a run."""

from __future__ import annotations

from dataclasses import dataclass

from .series import BatchLine, LogLine

FAILED, DEGRADING, WARNING, NOTE = SEVERITIES = ("failed", "degrading", "warning", "note")


@dataclass(frozen=True)
class Finding:
    """One thing worth saying. The first two severities set the run's status."""

    kind: str
    severity: str
    message: str
    advice: str = ""
    evidence: tuple[LogLine, ...] = ()
    onset: BatchLine | None = None
    """The last line that still looked well."""
