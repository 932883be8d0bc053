"""The two public samplers."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from lhotse.dataset.sampling.base import CutSampler, SamplingDiagnostics, TimeConstraint

from ..err import InputError
from .base import PlannedSampler, require_positive
from .plan import Limits
from .plan_batch_shuffle import METHODS, plan_batch_shuffle
from .plan_buckets import plan_buckets
from .state import POSITION_KEY

_SPOOL_BYTES = 8 * 2**30


class StableBucketingSampler(PlannedSampler):
    """A drop-in for lhotse's ``DynamicBucketingSampler``, with no tail batches and exact resume.

    Every rank must get the same cuts and settings, and then yields the same number of batches.

    Args:
      cuts: A CutSet, eager or lazy. With several, batches are tuples, sized by the first.
      max_duration: Hard cap on a batch's count x longest, in seconds. A cut that is longer still
        makes a batch alone.
      max_cuts: Cap on a batch's count.
      quadratic_duration: The duration at which a cut counts double against ``max_duration``.
      constraint: The three above as a lhotse ``TimeConstraint``.
      shuffle: Whether order and batch-mates change with the epoch.
      drop_last: Whether to skip what still cannot fill a batch or a step. Usually nothing.
      sortagrad: Whether epoch 0 ascends in duration.
      skip_share: The share of each epoch's steps to skip at random.
      world_size, rank: By default those of the process group.
      seed: Seeds the plans, and the random parts of a lazy source.
      streaming: True plans in windows, False indexes the whole source, None decides by the source.
      buffer_size: The most cuts held at once when streaming; ``shuffle_buffer_size`` adds to it.
      spool_dir: Where the cuts of a lazy source are kept; by default the temporary folder.
      spool_bytes: The most disk space that this rank may use there. A larger source is streamed.
      consistent_ids: Whether several CutSets must have the same IDs in the same order.
      num_buckets, duration_bins, num_cuts_for_bins_estimate, sync_buckets, concurrent, strict:
        Accepted so that calls written for lhotse work. There are no buckets to tune.

    >>> from lhotse.testing.dummies import dummy_cut
    >>> cuts = [dummy_cut(i, duration=10.0) for i in range(21)]
    >>> sampler = StableBucketingSampler(cuts, max_duration=100, shuffle=True, drop_last=True)
    >>> [len(batch) for batch in sampler]
    [7, 7, 7]
    """

    def __init__(
        self,
        *cuts: Iterable[Any],
        max_duration: float | None = None,
        max_cuts: int | None = None,
        quadratic_duration: float | None = None,
        constraint: TimeConstraint | None = None,
        shuffle: bool = False,
        drop_last: bool = False,
        sortagrad: bool = False,
        skip_share: float = 0.0,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int | str = 0,
        streaming: bool | None = None,
        buffer_size: int = 20000,
        shuffle_buffer_size: int | None = None,
        spool_dir: str | os.PathLike[str] | None = None,
        spool_bytes: float = _SPOOL_BYTES,
        consistent_ids: bool = True,
        num_buckets: int | None = None,
        duration_bins: Sequence[float] | None = None,
        num_cuts_for_bins_estimate: int | None = None,
        sync_buckets: bool = True,
        concurrent: bool = False,
        strict: bool | None = None,
    ) -> None:
        limits = Limits(max_duration, max_cuts, quadratic_duration)
        if constraint is not None:
            plain = type(constraint) is TimeConstraint
            if not plain or getattr(constraint, "concatenate_cuts", False) or limits != Limits():
                raise InputError(
                    "constraint must be a TimeConstraint without concatenate_cuts, given in place"
                    " of max_duration, max_cuts and quadratic_duration. For other constraints,"
                    " keep lhotse's sampler."
                )
            limits = Limits(
                constraint.max_duration, constraint.max_cuts, constraint.quadratic_duration
            )
        if limits.max_duration is None and limits.max_cuts is None:
            raise InputError("Pass max_duration (seconds a batch), max_cuts, or both.")
        require_positive("max_cuts", limits.max_cuts, whole=True)
        require_positive("buffer_size", buffer_size, whole=True)
        self.max_cuts = limits.max_cuts
        super().__init__(
            cuts,
            plan_buckets,
            limits,
            shuffle=shuffle,
            drop_last=drop_last,
            sortagrad=sortagrad,
            skip_share=skip_share,
            world_size=world_size,
            rank=rank,
            seed=seed,
            buffer_size=buffer_size + (shuffle_buffer_size or 0),
            streaming=streaming,
            spool_dir=spool_dir,
            spool_bytes=spool_bytes,
            consistent_ids=consistent_ids,
        )
        self._lhotse_settings = {
            "max_duration": limits.max_duration,
            "max_cuts": limits.max_cuts,
            "quadratic_duration": limits.quadratic_duration,
            "buffer_size": buffer_size + (shuffle_buffer_size or 0),
            "consistent_ids": consistent_ids,
            "num_cuts_for_bins_estimate": num_cuts_for_bins_estimate or 10000,  # lhotse's default
        }

    def state_dict(self) -> dict[str, Any]:
        """The position after the last consumed batch, as plain data, alike on every rank.

        It is laid out so that ``DynamicBucketingSampler`` loads it too. That sampler makes other
        batches, so it starts the epoch again.
        """
        position = super().state_dict()
        # lhotse refuses unknown keys everywhere but among the diagnostics.
        epoch_start = SamplingDiagnostics(position["epoch"]).state_dict()
        return {
            **CutSampler.state_dict(self),
            **self._lhotse_settings,
            "rank": 0,
            "diagnostics": {**epoch_start, POSITION_KEY: position},
        }


class BatchShuffleSampler(PlannedSampler):
    """DeepSpeech2's orders, with a fixed batch size.

    Args:
      cuts: A CutSet, eager or lazy.
      batch_size: Cuts in one rank's batch.
      method: ``"batch_shuffle"`` sorts by duration, makes batches from a random offset, shuffles
        them, and ends with the leftover longest and shortest cuts, in batches of their own.
        ``"batch_shuffle_clipped"`` skips those leftovers. ``"instance_shuffle"`` shuffles the cuts.
      sortagrad: Whether epoch 0 ascends in duration instead.
      max_duration: Cap on count x longest, in seconds: batches of long cuts shrink to keep it.
      drop_last: Whether to skip leftovers under every method, and in the SortaGrad epoch.

    The other arguments are those of :class:`StableBucketingSampler`.

    >>> from lhotse.testing.dummies import dummy_cut
    >>> cuts = [dummy_cut(i, duration=float(i)) for i in range(9, 3, -1)]
    >>> sampler = BatchShuffleSampler(cuts, batch_size=2)
    >>> [max(cut.duration for cut in batch) for batch in sampler]
    [5.0, 7.0, 9.0]
    """

    def __init__(
        self,
        cuts: Iterable[Any],
        batch_size: int,
        method: str = "batch_shuffle_clipped",
        sortagrad: bool = True,
        max_duration: float | None = None,
        *,
        drop_last: bool = False,
        skip_share: float = 0.0,
        world_size: int | None = None,
        rank: int | None = None,
        seed: int | str = 0,
        streaming: bool | None = None,
        buffer_size: int = 20000,
        spool_dir: str | os.PathLike[str] | None = None,
        spool_bytes: float = _SPOOL_BYTES,
    ) -> None:
        if method not in METHODS:
            raise InputError(f"method must be one of {', '.join(METHODS)}; got {method!r}.")
        require_positive("batch_size", batch_size or 0, whole=True)
        self.batch_size, self.method = batch_size, method
        super().__init__(
            [cuts],
            partial(plan_batch_shuffle, method=method),
            Limits(max_duration, batch_size),
            shuffle=True,
            drop_last=drop_last,
            sortagrad=sortagrad,
            skip_share=skip_share,
            world_size=world_size,
            rank=rank,
            seed=seed,
            buffer_size=buffer_size,
            streaming=streaming,
            spool_dir=spool_dir,
            spool_bytes=spool_bytes,
        )
