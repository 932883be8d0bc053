"""A batch of any of lhotse's datasets, seen as rows that can be picked.

One rule serves them all: a field with one entry for each row is indexed, and the rest is copied.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Callable, NamedTuple

import numpy as np
import torch
from lhotse import CutSet
from torch import Tensor

from ...events import CutFault
from ..rules.evidence import BadCut
from .sources import Source, sources_of, speech_in

SelectRows = Callable[[Any, "list[int]"], Any]

_INPUTS = ("inputs", "features", "audio")
_SPANS = (("start_frame", "num_frames"), ("start_sample", "num_samples"))


class CutBatch:
    """One row a cut. A batch whose rows cannot be told is a single opaque row."""

    def __init__(
        self,
        batch: Any,
        select_rows: SelectRows | None = None,
        origins: Mapping[str, str] | None = None,
    ) -> None:
        self.batch = batch
        self._origins = origins or {}
        """The manifest's IDs of the cuts that augmentation has renamed."""
        self._select_rows = select_rows
        self._owners: list[int] | None = None
        """The row of each supervision, where those are a table of their own."""
        fields = batch if isinstance(batch, Mapping) else {}
        self._key = next((key for key in _INPUTS if torch.is_tensor(fields.get(key))), "")
        self.inputs: Tensor | None = fields.get(self._key)
        """The model's input, rows first, if it is known."""
        cuts = fields.get("cut", fields.get("cuts"))
        cuts = list(cuts) if isinstance(cuts, (list, tuple, CutSet)) else None
        supervisions, lengths = fields.get("supervisions"), _lengths_of(self._key, fields)

        if self.inputs is not None and isinstance(supervisions, Mapping):
            count = len(self.inputs)
        elif cuts is not None:
            count = len(cuts)
        elif lengths is not None or select_rows is not None:
            count = len(next(_tensors(batch if lengths is None else lengths), [0]))
        else:
            self.inputs, count = None, 1
        if self.inputs is not None and self.inputs.shape[:1] != (count,):
            self.inputs = None
        self.cuts: list[Any] = cuts or [None] * count
        width = self.inputs.shape[1] if self.inputs is not None and self.inputs.dim() > 1 else 1
        self.lengths = [width] * count if lengths is None else _as_list(lengths)
        """Frames or samples, up to the end of each row's last supervision."""
        if self.inputs is not None and isinstance(supervisions, Mapping):
            self._index(supervisions)

    def _index(self, supervisions: Mapping[str, Any]) -> None:
        owners = self._owners = _as_list(supervisions.get("sequence_idx", range(len(self))))
        for row, cut in zip(owners, supervisions.get("cut", ())):
            self.cuts[row] = cut
        for start_key, length_key in _SPANS:
            if length_key in supervisions:
                ends: dict[int, int] = {}
                starts = _as_list(supervisions.get(start_key, [0] * len(owners)))
                for row, start, n in zip(owners, starts, _as_list(supervisions[length_key])):
                    ends[row] = max(ends.get(row, 0), start + n)
                self.lengths = [ends.get(row, n) for row, n in enumerate(self.lengths)]
                return

    def __len__(self) -> int:
        return len(self.lengths)

    def frames(self, rows: Sequence[int]) -> int:
        """The total length of these rows."""
        return sum(map(self.lengths.__getitem__, rows))

    def names(self, row: int) -> list[str]:
        """The manifest's cuts in a row. There are none without ``return_cuts=True``."""
        return speech_in(self.cuts[row], self._origins)

    def all_names(self) -> list[str]:
        """Those of all rows."""
        return [name for row in range(len(self)) for name in self.names(row)]

    def sources(self, row: int) -> list[Source]:
        """The speech and the noise in a row."""
        cut = self.cuts[row]
        return sources_of(cut, self._origins) if hasattr(cut, "id") else []

    def among(self, cut_ids: Collection[str]) -> dict[int, list[str]]:
        """The rows that hold any of these cuts, and which."""
        rows = range(len(self)) if cut_ids else ()
        held = ({getattr(self.cuts[row], "id", ""), *self.names(row)} for row in rows)
        found = (sorted(name for name in names if name in cut_ids) for names in held)
        return {row: names for row, names in enumerate(found) if names}

    def blame(self, row: int, reason: CutFault, detail: str = "") -> BadCut:
        """Name a row's cut as bad. A row that holds several cuts names none."""
        names, seconds = self.names(row), getattr(self.cuts[row], "duration", 0.0)
        return BadCut(names[0] if len(names) == 1 else None, reason, seconds, detail)

    def parts(self, row: int) -> Iterator[CutBatch]:
        """For a concatenation: a batch of each of its cuts alone, where their spans are known."""
        if self._owners is None or self._select_rows is not None:
            return
        whole = self.take([row])
        table, at = whole["supervisions"], 0
        keys = next((pair for pair in _SPANS if all(key in table for key in pair)), None)
        speech = [source for source in self.sources(row) if not source.is_noise]
        count = sum(len(source.data.supervisions) for source in speech)
        if keys is None or count != len(table[keys[0]]):
            return
        for source in (source for source in speech if source.data.supervisions):
            own = _pick(table, range(at, at + len(source.data.supervisions)), count)
            at += len(source.data.supervisions)
            starts, lengths = (torch.as_tensor(own[key]) for key in keys)
            first, end = int(starts.min()), int((starts + lengths).max())
            own.update({keys[0]: starts - first, "cut": [source.data] * len(starts)})
            part = {**whole, self._key: whole[self._key][:, first:end], "supervisions": own}
            yield CutBatch(part, origins={source.data.id: source.name})

    def shape(self) -> dict[str, int]:
        """For incidents."""
        return {
            "size": len(self),
            "frames": max(self.lengths, default=0),
            "shortest": min(self.lengths, default=0),
        }

    def take(self, rows: Sequence[int]) -> Any:
        """A copy with these rows (ascending) alone, without the padding they do not need."""
        if len(rows) == len(self):
            return _copy(self.batch)
        if self._select_rows is not None:
            return self._select_rows(_copy(self.batch), list(rows))
        fields = dict(self.batch)
        for key, value in self.batch.items():
            lengths = _lengths_of(key, self.batch)
            lengths = self.lengths if key == self._key else lengths
            if lengths is not None and torch.is_tensor(value) and value.dim() > 1:
                spare = int(max(lengths) - max((lengths[row] for row in rows), default=0))
                fields[key] = value[:, :-spare] if 0 < spare < value.shape[1] else value
        if self._owners is None:
            return _pick(fields, rows, len(self))
        place = {row: at for at, row in enumerate(rows)}
        kept = [at for at, row in enumerate(self._owners) if row in place]
        supervisions = _pick(fields.pop("supervisions"), kept, len(self._owners))
        if "sequence_idx" in supervisions:
            old, new = supervisions["sequence_idx"], [place[self._owners[at]] for at in kept]
            supervisions["sequence_idx"] = old.new_tensor(new) if torch.is_tensor(old) else new
        return {**_pick(fields, rows, len(self)), "supervisions": supervisions}

    def with_inputs(self, inputs: Tensor) -> CutBatch:
        """The same cuts with other audio."""
        return CutBatch({**self.batch, self._key: inputs}, self._select_rows, self._origins)


class Sample(NamedTuple):
    """A batch, and the rows of it that were trained on."""

    batch: CutBatch
    rows: Sequence[int]

    def at_most(self, count: int) -> Sample:
        """With no more than so many rows, spread evenly from the longest to the shortest."""
        return Sample(self.batch, self.rows[:: max(-(-len(self.rows) // count), 1)])

    def with_other_audio(self) -> Sample | None:
        """The same transcripts with the wrong audio. None where the audio may be its own target."""
        batch, audio = self.batch, self.batch.inputs
        if audio is None or audio.dim() < 2 or "supervisions" not in batch.batch:
            return None
        # Another cut's, and backwards in case the batch has only one. It is a little softer too,
        # or a loss with no targets would not change. Much softer audio would upset even a model
        # that has learnt nothing of the words.
        other = (0.9 * audio.roll(1, 0).flip(1)).to(audio.dtype)
        return Sample(batch.with_inputs(other), self.rows)


def empty_batch() -> dict[str, Any]:
    """Stands in for a batch of which no cut could be loaded, so that the ranks stay in step."""
    spans = {key: torch.zeros(0, dtype=torch.int32) for key in ("sequence_idx", *_SPANS[0])}
    return {"inputs": torch.zeros(0, 0, 0), "supervisions": {"text": [], "cut": [], **spans}}


def describe(error: BaseException | None) -> str:
    """An error as it is told in a cut's note."""
    return "" if error is None else f"{type(error).__name__}: {error}"


def _lengths_of(key: Any, fields: Mapping[str, Any]) -> Any:
    """lhotse gives ``features`` its ``features_lens``, and ``inputs`` its ``input_lens``."""
    lengths = fields.get(f"{key}_lens", fields.get(f"{str(key).rstrip('s')}_lens"))
    return lengths if torch.is_tensor(lengths) and lengths.dim() == 1 else None


def _tensors(value: Any) -> Iterator[Tensor]:
    if torch.is_tensor(value) and value.dim():
        yield value
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def _as_list(values: Any) -> list[int]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _pick(value: Any, at: Sequence[int], count: int) -> Any:
    """Index whatever has one entry for each of ``count`` things; copy the rest."""
    if isinstance(value, Mapping):
        return {key: _pick(item, at, count) for key, item in value.items()}
    if isinstance(value, (Tensor, np.ndarray)) and value.shape[:1] == (count,):
        return value[list(at)]
    if isinstance(value, CutSet) and len(value) == count:
        return CutSet.from_cuts(_pick(list(value), at, count))
    if isinstance(value, (list, tuple)) and len(value) == count:
        return [_copy(value[i]) for i in at]
    return _copy(value)


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """New dicts, lists and tuples, with ``change(tensor)`` for each tensor."""
    kind = type(value)
    if kind is dict:
        return {key: map_tensors(item, change) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind([map_tensors(item, change) for item in value])
    return change(value) if isinstance(value, Tensor) else value


def _copy(value: Any) -> Any:
    return map_tensors(value, torch.clone)
