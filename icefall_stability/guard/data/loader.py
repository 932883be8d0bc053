"""Iterate a DataLoader so that an unreadable cut costs that cut alone."""

from __future__ import annotations

import copy
import inspect
import itertools
import traceback
import weakref
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, Callable

from lhotse.dataset import IterableDatasetWrapper
from torch.utils.data import DataLoader, IterableDataset

from .batch import CutBatch, SelectRows
from .dataset import FINDINGS, Findings, ForgivingDataset
from .indexed import IndexedSampler, is_indexed
from .quarantine import KeptOut

_EPOCHS_A_PASS = 100_000
"""A further pass takes the order of an epoch so much later, which no run gets to."""
_NOT_COPIED = ("dataset", "sampler", "batch_sampler", "shuffle")


class _Counted:
    """One of lhotse's samplers, whose state is its count of batches. While the user has a
    batch, that count is set back by what the workers have fetched ahead."""

    def __init__(self, sampler: Any, skip: int = 0) -> None:
        self._sampler = sampler
        self._skip = skip
        self._counts: deque[Any] = deque()

    def __iter__(self) -> Iterator[Any]:
        self._counts.clear()
        for cuts in itertools.islice(self._sampler, self._skip, None):
            self._counts.append(copy.copy(self._sampler.diagnostics.current_epoch_stats))
            yield cuts

    def track(self, batches: Iterable[Any]) -> Iterator[Any]:
        consumed = None
        try:
            for batch in batches:
                consumed = self._counts.popleft()
                stats = self._sampler.diagnostics.stats_per_epoch
                ahead, stats[consumed.epoch] = stats[consumed.epoch], consumed
                yield batch
                stats[consumed.epoch] = ahead
        except BaseException:  # the next batch never came, and a checkpoint may follow
            if consumed is not None:
                stats[consumed.epoch] = consumed
            raise


class _Skipping:
    """A sampler without its first batches, which so need not be loaded."""

    def __init__(self, sampler: Any, count: int) -> None:
        self._sampler, self._count = sampler, count

    def __iter__(self) -> Iterator[Any]:
        return itertools.islice(self._sampler, self._count, None)


class Loaders:
    """Keeps a forgiving twin of each DataLoader, so that persistent workers persist.

    Args:
      forgives: If not, each loader is iterated as the stock loop does it.
      fetch: Is put directly around each loader, inside whatever counts its batches.
    """

    def __init__(
        self,
        select_rows: SelectRows | None,
        fetch: Callable[[Iterable[Any]], Iterator[Any]],
        forgives: bool,
    ) -> None:
        self._forgives = forgives
        self._fetch = fetch
        self._select_rows = select_rows
        self._twins: Any = weakref.WeakKeyDictionary()

    def iterate(
        self, loader: Any, kept_out: KeptOut, skip: int = 0
    ) -> Iterator[tuple[CutBatch, Findings]]:
        """Each batch from number ``skip`` on, with what loading it has shown."""
        if not self._forgives:
            return self._unpack(self._fetch(loader))
        if skip and _can_skip_unloaded(loader):
            loader, dataset = _twin(loader, _Counted(loader.sampler, skip))
            dataset.keep_out(kept_out)
            skip = 0
        elif _has_twin(loader):
            if loader not in self._twins or _is_outdated(kept_out, *self._twins[loader]):
                self._twins[loader] = _twin(loader)
            loader, dataset = self._twins[loader]
            dataset.keep_out(kept_out)
        sampler: Any = getattr(loader, "sampler", None)
        batches = self._fetch(loader)
        return self._unpack(sampler.track(batches) if hasattr(sampler, "track") else batches, skip)

    def iterate_again(
        self, loader: Any, kept_out: KeptOut, number: int, skip: int
    ) -> Generator[tuple[CutBatch, Findings], None, None]:
        """A further pass in an order of its own, from its batch ``skip`` on."""
        parts = [getattr(loader, name, None) for name in ("sampler", "batch_sampler", "dataset")]
        parts.insert(2, getattr(parts[2], "sampler", None))
        sampler: Any = next((p for p in (*parts[:3], loader) if hasattr(p, "set_epoch")), None)
        epoch = getattr(sampler, "epoch", None)
        if epoch is not None:
            if hasattr(sampler, "allow_iter_to_reset_state"):
                sampler.allow_iter_to_reset_state()  # once restored, lhotse 2 ignores set_epoch
            epoch %= _EPOCHS_A_PASS
            sampler.set_epoch(epoch + number * _EPOCHS_A_PASS)
        try:
            if _has_twin(loader):
                draws = not isinstance(loader.dataset, IterableDataset)
                loader, dataset = _twin(loader, _Skipping(loader.sampler, skip) if draws else None)
                dataset.keep_out(kept_out)
                skip = 0 if draws else skip
            yield from self._unpack(self._fetch(loader), skip)
        finally:
            if epoch is not None:
                sampler.set_epoch(epoch)

    def forget(self, loader: Any) -> None:
        """Its persistent workers are not to be used again."""
        if _has_twin(loader):
            self._twins.pop(loader, None)

    def _unpack(self, batches: Iterable[Any], skip: int = 0) -> Iterator[tuple[CutBatch, Findings]]:
        for number, batch in enumerate(batches):
            if number < skip:
                continue
            found = batch.pop(FINDINGS, Findings()) if isinstance(batch, dict) else Findings()
            yield CutBatch(batch, self._select_rows, found.origins), found


def is_dead_worker(error: Exception) -> bool:
    """A worker hands over its tensors through a socket. That can close before torch knows of the
    death, and then torch passes on the socket's own error."""
    if isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker (pid"):
        return True
    frames = traceback.walk_tb(error.__traceback__)
    modules = {frame.f_globals.get("__name__") for frame, _ in frames}
    return "multiprocessing.resource_sharer" in modules


def _is_outdated(kept_out: KeptOut, twin: DataLoader, dataset: ForgivingDataset) -> bool:
    """Workers that persist know the quarantine as it was. Those with the sampler must go on."""
    return twin.persistent_workers and twin.dataset is dataset and dataset.kept_out != kept_out


def _can_skip_unloaded(loader: Any) -> bool:
    """Whether its sampler is one of lhotse's that can pass over batches by drawing them."""
    sampler = getattr(loader, "sampler", None)
    is_lhotses = hasattr(sampler, "diagnostics") and not hasattr(sampler, "track")
    return _has_twin(loader) and is_lhotses and not is_indexed(sampler)


def _has_twin(loader: Any) -> bool:
    return type(loader) is DataLoader and loader.batch_sampler is None


def _twin(loader: Any, sampler: Any = None) -> tuple[DataLoader, ForgivingDataset]:
    names = inspect.signature(DataLoader).parameters
    options = {n: getattr(loader, n) for n in names if n not in _NOT_COPIED and hasattr(loader, n)}
    source: Any = loader.dataset
    if isinstance(source, IterableDatasetWrapper):
        source = copy.copy(source)
        source.dataset = ForgivingDataset(source.dataset)
        return DataLoader(source, **options), source.dataset
    dataset: Any = ForgivingDataset(source)
    if isinstance(source, IterableDataset):  # it does its own loading
        return DataLoader(source, **options), dataset
    sampler = loader.sampler if sampler is None else sampler
    if not hasattr(sampler, "track") and hasattr(sampler, "diagnostics"):
        sampler = IndexedSampler(sampler) if is_indexed(sampler) else _Counted(sampler)
    return DataLoader(dataset, sampler=sampler, **options), dataset
