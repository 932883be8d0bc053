"""Iterate a DataLoader so that an unreadable cut costs that cut alone."""

from __future__ import annotations

import copy
import inspect
import itertools
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any

from lhotse import CutSet
from lhotse.dataset import IterableDatasetWrapper
from torch.utils.data import DataLoader, IterableDataset

from ...events import CutFault
from ..policy.quarantine import BadCut
from .batch import CutBatch, SelectRows, empty_batch

_FAILURES = "icefall_stability.unreadable"
_EPOCHS_A_PASS = 100_000
"""A further pass takes the order of an epoch so much later, which no run gets to."""
_NOT_COPIED = ("dataset", "sampler", "batch_sampler", "shuffle")


class _Forgiving:
    """A dataset that leaves out the cuts that do not load, and reports them in the batch."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.hidden: frozenset[str] = frozenset()

    def __getattr__(self, name: str) -> Any:  # for a worker_init_fn that looks at the dataset
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, cuts: Any) -> Any:
        if not isinstance(cuts, CutSet):
            return self.dataset[cuts]
        if any(cut.id in self.hidden for cut in cuts):
            cuts = CutSet.from_cuts(cut for cut in cuts if cut.id not in self.hidden)
        try:
            return self._load(cuts)
        except Exception:
            failures = {cut.id: blame for cut in cuts if (blame := self._probe(cut))}
        batch = self._load(CutSet.from_cuts(cut for cut in cuts if cut.id not in failures))
        return {**batch, _FAILURES: list(failures.values())} if failures else batch

    def _load(self, cuts: CutSet) -> Any:
        return self.dataset[cuts] if len(cuts) else empty_batch()

    def _probe(self, cut: Any) -> BadCut | None:
        try:
            self.dataset[CutSet.from_cuts([cut])]
        except Exception as error:
            return BadCut(
                cut.id, CutFault.UNREADABLE, cut.duration, f"{type(error).__name__}: {error}"
            )
        return None


class _Counted:
    """One of lhotse's samplers, whose state is its count of batches. While the user has a
    batch, that count is set back by what the workers have fetched ahead."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self._counts: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        self._counts.clear()
        for cuts in self._sampler:
            self._counts.append(copy.copy(self._sampler.diagnostics.current_epoch_stats))
            yield cuts

    def track(self, batches: Iterable[Any]) -> Iterator[Any]:
        for batch in batches:
            consumed = self._counts.popleft()
            stats = self._sampler.diagnostics.stats_per_epoch
            ahead, stats[consumed.epoch] = stats[consumed.epoch], consumed
            yield batch
            stats[consumed.epoch] = ahead


class _Skipping:
    """A sampler without its first batches, which so need not be loaded."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._sampler, self._count, None)


class Loaders:
    """Keeps a forgiving twin of each DataLoader, so that persistent workers persist."""

    def __init__(self, select_rows: SelectRows | None) -> None:
        self._select_rows = select_rows
        self._twins: Any = weakref.WeakKeyDictionary()

    def iterate(
        self, loader: Iterable[Any], hidden: frozenset[str]
    ) -> Iterator[tuple[CutBatch, list[BadCut]]]:
        """Each batch, with its cuts that failed to load. ``hidden`` cuts are not even tried."""
        if _has_twin(loader):
            if loader not in self._twins:
                self._twins[loader] = _twin(loader)
            loader, dataset = self._twins[loader]
            dataset.hidden = hidden
        sampler = getattr(loader, "sampler", None)
        return self._unpack(sampler.track(loader) if hasattr(sampler, "track") else loader)  # type: ignore[union-attr]

    def iterate_again(
        self, loader: Any, hidden: frozenset[str], number: int, skip: int
    ) -> Generator[tuple[CutBatch, list[BadCut]], None, None]:
        """A further pass in an order of its own, from its batch ``skip`` on."""
        parts = [getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset")]
        parts.insert(2, getattr(parts[2], "sampler", None))
        sampler: Any = next((p for p in (*parts[:3], loader) if hasattr(p, "set_epoch")), None)
        epoch = getattr(sampler, "epoch", None)
        if epoch is not None:
            sampler.set_epoch(epoch + number * _EPOCHS_A_PASS)
        try:
            if _has_twin(loader):
                draws = not isinstance(loader.dataset, IterableDataset)
                loader, dataset = _twin(loader, _Skipping(loader.sampler, skip) if draws else None)
                dataset.hidden, skip = hidden, 0 if draws else skip
            yield from self._unpack(itertools.islice(loader, skip, None))
        finally:
            if epoch is not None:
                sampler.set_epoch(epoch)

    def _unpack(self, batches: Iterable[Any]) -> Iterator[tuple[CutBatch, list[BadCut]]]:
        for batch in batches:
            failures = batch.pop(_FAILURES, []) if isinstance(batch, dict) else []
            yield CutBatch(batch, self._select_rows), failures


def _has_twin(loader: Any) -> bool:
    return type(loader) is DataLoader and loader.batch_sampler is None


def _twin(loader: Any, sampler: Any = None) -> tuple[DataLoader, _Forgiving]:
    names = inspect.signature(DataLoader).parameters
    options = {n: getattr(loader, n) for n in names if n not in _NOT_COPIED and hasattr(loader, n)}
    source: Any = loader.dataset
    if isinstance(source, IterableDatasetWrapper):
        source = copy.copy(source)
        source.dataset = _Forgiving(source.dataset)
        return DataLoader(source, **options), source.dataset
    dataset: Any = _Forgiving(source)
    if isinstance(source, IterableDataset):  # it does its own loading
        return DataLoader(source, **options), dataset
    sampler = loader.sampler if sampler is None else sampler
    if not hasattr(sampler, "track") and hasattr(sampler, "diagnostics"):
        sampler = _Counted(sampler)
    return DataLoader(dataset, sampler=sampler, **options), dataset
