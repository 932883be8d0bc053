"""The durations of a set of cuts, in an order that does not depend on how they arrived."""

from __future__ import annotations

import math
import re
from array import array
from collections.abc import Iterable
from hashlib import blake2b
from typing import Any

import numpy as np
from lhotse.cut import Cut, MixedCut, PaddingCut

from ..err import InputError
from .plan import digest
from .spool import CannotSpool, Spool

Row = tuple[Any, ...]

_RANDOM_ID = re.compile(r"-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}")


def duration_of(cut: Any) -> float:
    """The cut's duration, or an error that names the cut."""
    if not isinstance(cut, Cut):
        raise InputError(
            f"Expected cuts, got a {type(cut).__name__} (id {getattr(cut, 'id', None)!r})."
            " Pass a manifest of cuts, not one of recordings, supervisions or features."
        )
    duration = cut.duration
    try:
        if 0 <= duration < math.inf:
            return duration
    except TypeError:
        pass
    raise InputError(
        f"Cut {cut.id!r} has the duration {duration!r}; expected a finite number of seconds, not"
        " below zero. The manifest is broken: write it again, or filter that cut out."
    )


class Index:
    """Numbers the rows of one pass or window alike on every rank and in every run.

    Neither the order of arrival nor the IDs will do: each rank may shuffle in its own way, and
    ``mix``, ``pad`` and ``truncate`` draw random IDs. So rows are sorted by a hash of the audio
    that they come from, and by ID only where that ties.

    Args:
      spool: Where to keep the rows; in memory without one.
      spool_audio: Whether cuts that carry their data may go there too.
    """

    def __init__(
        self, rows: Iterable[Row], spool: Spool | None = None, spool_audio: bool = True
    ) -> None:
        self._rows: Any = [] if spool is None else spool
        durations, origins, names = array("d"), bytearray(), bytearray()
        random_ids = False
        for row in rows:
            cut = row[0]
            durations.append(duration_of(cut))
            if not spool_audio and len(durations) % 1000 == 1 and any(map(_carries_data, row)):
                raise CannotSpool("its cuts carry their audio or features")
            name = str(cut.id)
            origins += _hash(_origin(cut))
            names += _hash(name)
            random_ids = random_ids or (len(name) >= 36 and bool(_RANDOM_ID.search(name)))
            self._rows.append(row)
        if spool is not None:
            spool.flush()

        origin, named = np.frombuffer(origins, "<u8"), np.frombuffer(names, "<u8")
        seconds = np.frombuffer(durations, np.float64)
        self._arrival = np.lexsort((named, seconds, origin))
        self.durations = seconds[self._arrival]
        self.fingerprint = digest(
            origin[self._arrival], self.durations, named[self._arrival[: 0 if random_ids else None]]
        )

    def __len__(self) -> int:
        return len(self.durations)

    def rows(self, numbers: np.ndarray) -> list[Row]:
        places = self._arrival[numbers].tolist()
        if isinstance(self._rows, Spool):
            return self._rows.read(places)
        return [self._rows[at] for at in places]

    def describe(self) -> dict[str, Any]:
        """What a state keeps, to recognise these cuts."""
        hours = float(self.durations.sum()) / 3600
        return {"cuts": len(self), "hours": hours, "fingerprint": self.fingerprint}


def _hash(text: str) -> bytes:
    return blake2b(text.encode(errors="replace"), digest_size=8).digest()


def _origin(cut: Any) -> str:
    """Names the audio under a cut, the same with and without noise or padding."""
    while isinstance(cut, MixedCut):
        tracks = [track.cut for track in cut.tracks]
        cut = next((track for track in tracks if not isinstance(track, PaddingCut)), tracks[0])
    if isinstance(cut, PaddingCut):
        return ""
    spoken = cut.supervisions[0].id if cut.supervisions else ""
    recording = getattr(cut, "recording_id", "")  # absent without a recording and features
    return f"{recording} {cut.start:.3f} {spoken}"


def _carries_data(cut: Any) -> bool:
    return bool(getattr(cut, "is_in_memory", False))
