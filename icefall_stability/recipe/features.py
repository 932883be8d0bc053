"""Compute 80-bin fbank features: stored with a manifest as icefall does, or for one recording."""

from __future__ import annotations

import math
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable

import lilcom
import numpy as np
import torch
from lhotse import Fbank, LilcomChunkyWriter, MonoCut, Recording
from lhotse.features.compression import lilcom_compress_chunked
from tqdm import tqdm

from .audio import BadAudio
from .files import write_manifest

SAMPLING_RATE = 16000
FEATURES = {
    "type": "kaldi-fbank",
    "sampling_rate": SAMPLING_RATE,
    "num_mel_bins": 80,
    "frame_length_ms": 25,
    "frame_shift_ms": 10,
    "low_freq": 20,
    "high_freq": -400,
    "dither": 0,
    "snip_edges": False,
}
"""What lhotse's ``Fbank`` computes by default, from samples between -1 and 1."""

_FRAMES_PER_SECOND = 100
_BLOCK_SECONDS = 60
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


def feature_blocks(recording: Recording) -> Iterator[np.ndarray]:
    """The features that would be stored for the mean of the channels, a minute at a time."""
    extractor, path = _FiniteFbank(), recording.sources[0].source
    if recording.duration < 0.1:
        return  # too short for a word, and perhaps for a frame
    resampled = recording.resample(SAMPLING_RATE)
    for start in range(0, math.ceil(resampled.duration), _BLOCK_SECONDS):
        # With a second more on each side, the frames are those of the whole recording.
        first, last = max(start - 1, 0), start + _BLOCK_SECONDS + 1
        seconds = last - first if last < resampled.duration else None
        try:
            samples = resampled.load_audio(offset=first, duration=seconds).mean(0)
            features = extractor.extract(samples, SAMPLING_RATE)
        except Exception as error:  # each of lhotse's audio backends raises its own types
            raise BadAudio(path, error) from None
        block = features[(start - first) * _FRAMES_PER_SECOND :]
        block = block[: _BLOCK_SECONDS * _FRAMES_PER_SECOND]
        # The archives' rounding is enough to change a word that the model is unsure of.
        for chunk in lilcom_compress_chunked(block, chunk_size=LilcomChunkyWriter.CHUNK_SIZE):
            yield lilcom.decompress(chunk)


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
        features = super().extract(samples, sampling_rate)
        if not np.isfinite(features).all():
            raise ValueError("it has NaN, infinite or huge samples")
        return features
