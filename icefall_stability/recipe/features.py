"""Compute 80-bin fbank features once, and store them with a manifest as icefall does."""

from __future__ import annotations

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable

import numpy as np
import torch
from lhotse import Fbank, LilcomChunkyWriter, MonoCut
from tqdm import tqdm

from .audio import BadAudio
from .files import write_manifest

SAMPLING_RATE = 16000
_CUTS_PER_ARCHIVE = 500
_SECONDS_PER_JOB = 3600  # with less audio than this, a process costs more to start than it saves


def store_features(cuts: list[MonoCut], manifest: Path, archives: Path) -> None:
    """Write the features under ``archives``, then the cuts, in their order, to ``manifest``.

    lhotse's ``CutSet.compute_and_store_features`` would drop a cut whose audio does not load.
    """
    archives.mkdir(parents=True, exist_ok=True)
    starts = range(0, len(cuts), _CUTS_PER_ARCHIVE)
    shards = [cuts[start : start + _CUTS_PER_ARCHIVE] for start in starts]
    paths = [archives / f"feats-{index}.lca" for index in range(len(shards))]
    jobs = min(usable_cores(), 16, int(sum(cut.duration for cut in cuts) / _SECONDS_PER_JOB))
    with ExitStack() as stack:
        run: Callable[..., Any] = map
        if jobs > 1:
            pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
            stack.callback(pool.shutdown, cancel_futures=True)
            run = pool.map
        done = (cut for shard in run(_store_shard, shards, paths) for cut in shard)
        write_manifest(manifest, tqdm(done, archives.name, len(cuts), disable=None))


def usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _store_shard(cuts: list[MonoCut], path: Path) -> list[MonoCut]:
    extractor, threads = _FiniteFbank(), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with LilcomChunkyWriter(path) as storage:
            return [_with_features(cut, extractor, storage) for cut in cuts]
    finally:
        torch.set_num_threads(threads)


def _with_features(cut: Any, extractor: Fbank, storage: LilcomChunkyWriter) -> MonoCut:
    try:
        resampled = cut if cut.sampling_rate == SAMPLING_RATE else cut.resample(SAMPLING_RATE)
        return resampled.compute_and_store_features(extractor, storage)
    except OSError:
        raise  # the archive's disk is full, which is no fault of the audio
    except Exception as error:
        raise BadAudio(cut.recording.sources[0].source, error) from None


class _FiniteFbank(Fbank):
    """lilcom would store NaN as ordinary numbers."""

    def extract(self, samples: Any, sampling_rate: int) -> Any:
        if not np.isfinite(samples).all():
            raise ValueError("it has NaN or infinite samples")
        return super().extract(samples, sampling_rate)
