"""What one level found in a script, and did to it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from .script import Script


@dataclass
class LevelEdit:
    """One level at work on one script."""

    script: Script
    """Collects the edits."""

    exported: Collection[str] = ()
    """Names that other scripts import from this one: their signatures must not change."""

    guard_parameters: Mapping[str, str] = field(default_factory=dict)
    """For each ``module.function`` of the neighbouring scripts that takes a guard, as what."""

    present: bool = False
    """The script had this level already."""

    done: list[str] = field(default_factory=list)
    """The edits made, in words."""

    notes: list[str] = field(default_factory=list)
    """What the user should know or is left to do."""

    def record(self, what: str) -> None:
        if what not in self.done:
            self.done.append(what)

    def note(self, what: str) -> None:
        if what not in self.notes:
            self.notes.append(what)

    def commit(self) -> None:
        """Apply the edits so far, so that the next ones can build on them."""
        self.script = self.script.edited()
