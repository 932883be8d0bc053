"""A batch from lhotse's ``K2SpeechRecognitionDataset``, seen as rows that can be picked."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ...events import CutFault
from ..policy.quarantine import BadCut

_SPANS = (("start_frame", "num_frames"), ("start_sample", "num_samples"))


class CutBatch:
    """One row a cut, with its supervisions. Any other kind of batch is a single opaque row."""

    def __init__(self, batch: Any) -> None:
        self.batch = batch
        self.divisible = (
            isinstance(batch, Mapping)
            and torch.is_tensor(batch.get("inputs"))
            and isinstance(batch.get("supervisions"), Mapping)
        )
        self.cuts: list[Any] = [None]
        self.lengths = [1]
        """Frames (or samples) up to the end of each row's last supervision."""
        if self.divisible:
            self._index(batch["inputs"], batch["supervisions"])

    def _index(self, inputs: torch.Tensor, supervisions: Mapping[str, Any]) -> None:
        count = len(inputs)
        self._owners = _as_list(supervisions.get("sequence_idx", range(count)))
        self.cuts = [None] * count
        for row, cut in zip(self._owners, supervisions.get("cut", ())):
            self.cuts[row] = cut
        width = inputs.shape[1] if inputs.dim() > 1 else 1
        ends: dict[int, int] = {}
        for start_key, length_key in _SPANS:
            if length_key in supervisions:
                starts = _as_list(supervisions.get(start_key, [0] * len(self._owners)))
                for row, start, n in zip(self._owners, starts, _as_list(supervisions[length_key])):
                    ends[row] = max(ends.get(row, 0), start + n)
                break
        self.lengths = [ends.get(row, width) for row in range(count)]

    def __len__(self) -> int:
        return len(self.lengths)

    def cut_id(self, row: int) -> str | None:
        """None without ``return_cuts=True``."""
        return getattr(self.cuts[row], "id", None)

    def without(self, cut_ids: Container[str | None]) -> list[int]:
        """The rows whose cuts are not among these."""
        return [row for row in range(len(self)) if self.cut_id(row) not in cut_ids]

    def non_finite(self, rows: Sequence[int]) -> list[int]:
        """Those of ``rows`` whose input has a NaN or an infinity."""
        if not self.divisible:
            return []
        return [row for row in rows if not self.batch["inputs"][row].isfinite().all()]

    def visibly_non_finite(self, rows: Sequence[int]) -> list[int]:
        """Like :meth:`non_finite`, but quick on a clean batch, and blind to one on a GPU."""
        if not self.divisible or self.batch["inputs"].device.type != "cpu":
            return []
        total = self.batch["inputs"].detach().sum(dtype=torch.float32)
        return [] if total.isfinite() else self.non_finite(rows)

    def is_extreme(self, row: int) -> bool:
        """Whether a row's input is far outside what features or samples can be."""
        return self.divisible and bool((self.batch["inputs"][row].abs() > 1e6).any())

    def blame(self, row: int, reason: CutFault, detail: str = "") -> BadCut:
        """Name a row's cut as bad."""
        return BadCut(self.cut_id(row), reason, getattr(self.cuts[row], "duration", 0.0), detail)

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
        place = {row: at for at, row in enumerate(rows)}
        kept = [at for at, row in enumerate(self._owners) if row in place]
        supervisions = _pick(self.batch["supervisions"], kept, len(self._owners))
        if "sequence_idx" in supervisions:
            old, new = supervisions["sequence_idx"], [place[self._owners[at]] for at in kept]
            supervisions["sequence_idx"] = old.new_tensor(new) if torch.is_tensor(old) else new
        inputs = self.batch["inputs"]
        spare = max(self.lengths) - max((self.lengths[row] for row in rows), default=0)
        if 0 < spare < inputs.shape[min(1, inputs.dim() - 1)]:
            inputs = inputs[:, :-spare]
        rest = {**self.batch, "inputs": inputs, "supervisions": None}
        return {**_pick(rest, rows, len(self)), "supervisions": supervisions}


def empty_batch() -> dict[str, Any]:
    """Stands in for a batch of which no cut could be loaded, so that the ranks stay in step."""
    spans = {key: torch.zeros(0, dtype=torch.int32) for key in ("sequence_idx", *_SPANS[0])}
    return {"inputs": torch.zeros(0, 0, 0), "supervisions": {"text": [], "cut": [], **spans}}


def _as_list(values: Any) -> list[int]:
    return values.tolist() if hasattr(values, "tolist") else list(values)


def _pick(value: Any, at: Sequence[int], count: int) -> Any:
    """Index whatever has one entry for each of ``count`` things; copy the rest."""
    if isinstance(value, Mapping):
        return {key: _pick(item, at, count) for key, item in value.items()}
    if isinstance(value, (torch.Tensor, np.ndarray)) and value.shape[:1] == (count,):
        return value[list(at)]
    if isinstance(value, (list, tuple)) and len(value) == count:
        return [_copy(value[i]) for i in at]
    return _copy(value)


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return {key: _copy(item) for key, item in value.items()}
    if kind is list or kind is tuple:
        return kind([_copy(item) for item in value])
    return value.clone() if isinstance(value, torch.Tensor) else value
