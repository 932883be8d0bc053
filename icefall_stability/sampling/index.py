"""The durations of a set of cuts, in an order that does not depend on how they arrived."""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Iterable, Iterator
from hashlib import blake2b
from typing import Any, Union

import numpy as np
from lhotse.cut import Cut, MixedCut, PaddingCut

from ..err import InputError
from .manifest import parse
from .plan import digest
from .spool import CannotSpool, Spool

Row = tuple[Any, ...]
Entry = tuple[bytes, Union[Row, bytes]]
"""The summary of a row's first cut, and the row or the manifest's line that gives it."""

SUMMARY = np.dtype([("seconds", "<f8"), ("origin", "<u8"), ("name", "<u8"), ("random_id", "?")])
_pack_summary = struct.Struct("<d8s8s?").pack
_RANDOM_ID = re.compile(r"-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{4}-[0-9a-f]{12}")


def duration_of(cut: Any) -> float:
    """The cut's duration, or an error that names the cut."""
    if not isinstance(cut, Cut):
        raise InputError(
            f"Expected cuts, got a {type(cut).__name__} (id {getattr(cut, 'id', None)!r})."
            " Pass a manifest of cuts, not one of recordings, supervisions or features."
        )
    if isinstance(cut, MixedCut):  # its duration is computed from these
        for track in cut.tracks:
            _seconds(cut, "track offset", track.offset, least=-math.inf)
            duration_of(track.cut)
    return _seconds(cut, "duration", cut.duration)


def _seconds(cut: Any, field: str, value: Any, least: float = 0.0) -> float:
    try:
        if math.isfinite(value) and value >= least:
            return value
    except TypeError:
        pass
    raise InputError(
        f"Cut {cut.id!r} has the {field} {value!r}; expected a finite number of seconds, not"
        " below zero. The manifest is broken: write it again, or filter that cut out."
    )


def summarize(cut: Any) -> bytes:
    """All that an index needs to know of a cut, as a ``SUMMARY``."""
    seconds, name = duration_of(cut), str(cut.id)
    random_id = len(name) >= 36 and bool(_RANDOM_ID.search(name))
    return _pack_summary(seconds, _hash(_origin(cut)), _hash(name), random_id)


def as_entries(rows: Iterable[Row]) -> Iterator[Entry]:
    return ((summarize(row[0]), row) for row in rows)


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
        self, entries: Iterable[Entry], spool: Spool | None = None, spool_audio: bool = True
    ) -> None:
        self._rows: Any = [] if spool is None else spool
        summaries = bytearray()
        for count, (summary, row) in enumerate(entries):
            if count % 1000 == 0 and not spool_audio and any(map(_carries_data, _as_row(row))):
                raise CannotSpool("its cuts carry their audio or features")
            summaries += summary
            self._rows.append(row)
        if spool is not None:
            spool.flush()

        cuts = np.frombuffer(summaries, SUMMARY)
        self._arrival = order = np.lexsort((cuts["name"], cuts["seconds"], cuts["origin"]))
        self.durations = cuts["seconds"][order]
        names = cuts["name"][order[:0] if cuts["random_id"].any() else order]
        self.fingerprint = digest(cuts["origin"][order], self.durations, names)

    def __len__(self) -> int:
        return len(self.durations)

    def rows(self, numbers: np.ndarray) -> list[Row]:
        places = self._arrival[numbers].tolist()
        if isinstance(self._rows, Spool):
            return [_as_row(kept) for kept in self._rows.read(places)]
        return [self._rows[at] for at in places]

    def describe(self) -> dict[str, Any]:
        """What a state keeps, to recognise these cuts."""
        hours = float(self.durations.sum()) / 3600
        return {"cuts": len(self), "hours": hours, "fingerprint": self.fingerprint}


def _as_row(kept: Row | bytes) -> Row:
    return (parse(kept),) if isinstance(kept, bytes) else kept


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
    start = _seconds(cut, "start", cut.start, least=-math.inf)  # rounding may leave it below 0
    return f"{recording} {start:.3f} {spoken}"


def _carries_data(cut: Any) -> bool:
    return bool(getattr(cut, "is_in_memory", False))
