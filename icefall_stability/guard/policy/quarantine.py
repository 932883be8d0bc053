"""Which cuts are kept out of training, and why."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ...events import CutFault, one_line

MODEL_MAY_BE_AT_FAULT = (
    CutFault.NON_FINITE_LOSS,
    CutFault.NON_FINITE_GRADIENT,
    CutFault.NON_FINITE_BUFFER,
    CutFault.ERROR,
)

_SEEN_IN_LOADING = (CutFault.UNREADABLE, CutFault.BAD_NOISE, CutFault.NON_FINITE_INPUT)

# A note is the stored form of an entry. Any other comment is the user's.
_NOTE = re.compile(r"(\w+), step (\d+), ([\d.]+) s")


class BadCut(NamedTuple):
    cut_id: str | None
    reason: CutFault
    seconds: float
    detail: str = ""

    def note(self, step: int) -> str:
        detail = one_line(self.detail)
        return f"{self.reason.value}, step {step}, {self.seconds:.2f} s. {detail}".strip()


class KeptOut(NamedTuple):
    """What a loader is told. Other cuts are dropped after loading, so that augmentation does not
    depend on how far the workers are ahead."""

    hidden: frozenset[str] = frozenset()
    """Not even tried."""
    on_probation: frozenset[str] = frozenset()
    """Tried apart from their batch, which they join if they load."""


class Quarantine(NamedTuple):
    notes: Mapping[str, str] = {}
    """By cut ID."""
    seconds: float = 0.0
    """The audio that is lost, as far as it is known."""

    @classmethod
    def of(cls, notes: Mapping[str, str]) -> Quarantine:
        return cls(dict(notes), _seconds(notes.values()))

    def plus(self, notes: Mapping[str, str]) -> Quarantine:
        return Quarantine({**self.notes, **notes}, self.seconds + _seconds(notes.values()))

    def minus(self, cut_ids: Iterable[str]) -> Quarantine:
        notes = dict(self.notes)
        freed = _seconds([notes.pop(cut_id, "") for cut_id in cut_ids])
        return Quarantine(notes, max(round(self.seconds - freed, 2), 0.0))

    def blamed_after(self, step: int, reasons: Collection[CutFault]) -> list[str]:
        found = ((cut_id, _NOTE.match(note)) for cut_id, note in self.notes.items())
        return [cut_id for cut_id, m in found if m and int(m[2]) > step and m[1] in reasons]

    def listed(self) -> set[str]:
        """The user's own entries, which are never released."""
        return {cut_id for cut_id, note in self.notes.items() if not _NOTE.match(note)}

    def on_probation(self, cut_id: str, epoch_began_at: int) -> bool:
        """Whether the guard blamed it, and did so in an earlier epoch."""
        note = _NOTE.match(self.notes[cut_id])
        return bool(note and epoch_began_at and int(note[2]) <= epoch_began_at)

    def kept_out(self, epoch_began_at: int) -> KeptOut:
        blamed = {c for c, note in self.notes.items() if note.startswith(_SEEN_IN_LOADING)}
        due = frozenset(cut_id for cut_id in blamed if self.on_probation(cut_id, epoch_began_at))
        return KeptOut(frozenset(self.listed() | blamed) - due, due)

    def __str__(self) -> str:
        return f"{len(self.notes)} in all, {self.seconds:.1f} s ({self.seconds / 3600:.2f} hours)"


def _seconds(notes: Iterable[str]) -> float:
    return sum(float(m[3]) for m in map(_NOTE.match, notes) if m)
