"""Load every cut's features or audio, in parallel."""

from __future__ import annotations

import json
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import Any

from .problems import ERROR, WARNING, Problem

_CHUNK = 32
_SILENT_AUDIO = 2e-4  # peak to peak, of a full scale of 2: six steps of 16-bit audio
_SILENT_FEATURES = 0.1  # range of every bin over time; above lilcom's rounding

Line = tuple[str, int, str]  # file, number, JSON


def read_all(lines: Iterable[Line], total: int, num_jobs: int) -> list[Problem]:
    """The faults in these cuts' data, with a progress bar on a terminal."""
    import lhotse  # noqa: F401  (once here, not once in each forked worker)
    from tqdm import tqdm

    problems = []
    source = iter(lines)
    chunks = iter(lambda: list(islice(source, _CHUNK)), [])
    with tqdm(total=total, desc="Reading data", unit="cut", disable=None, leave=False) as bar:
        for size, found in _in_workers(chunks, min(num_jobs, total // _CHUNK + 1)):
            problems += found
            bar.update(size)
    return problems


def _in_workers(chunks: Iterator[list[Line]], num_jobs: int) -> Iterator[tuple[int, list[Problem]]]:
    """Keep a few chunks in flight, and outlive a decoder that takes its process down."""
    while True:
        waiting: deque[list[Line]] = deque()
        futures: deque[Future[list[Problem]]] = deque()
        try:
            with ProcessPoolExecutor(num_jobs) as pool:
                while True:
                    for chunk in islice(chunks, 2 * num_jobs - len(waiting)):
                        waiting.append(chunk)
                        futures.append(pool.submit(_read_chunk, chunk))
                    if not waiting:
                        return
                    found = futures.popleft().result()
                    yield len(waiting.popleft()), found
        except BrokenProcessPool:
            for chunk in waiting:
                yield len(chunk), _isolate(chunk)


def _isolate(chunk: list[Line]) -> list[Problem]:
    try:
        with ProcessPoolExecutor(1) as pool:
            return pool.submit(_read_chunk, chunk).result()
    except BrokenProcessPool:
        if len(chunk) > 1:
            return _isolate(chunk[: len(chunk) // 2]) + _isolate(chunk[len(chunk) // 2 :])
    file, number, text = chunk[0]
    message = "the process that read it crashed"
    return [Problem(str(json.loads(text)["id"]), "unreadable", ERROR, message, file, number)]


def _read_chunk(chunk: list[Line]) -> list[Problem]:
    problems = []
    for file, number, text in chunk:
        raw = json.loads(text)
        cut_id, fault = str(raw["id"]), _read_cut(raw)
        if fault:
            problems.append(Problem(cut_id, *fault, file, number))
    return problems


def _read_cut(raw: dict[str, Any]) -> tuple[str, str, str] | None:
    import numpy as np
    from lhotse.cut.set import deserialize_cut

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cut: Any = deserialize_cut(raw)
            data = cut.load_features() if cut.has_features else cut.load_audio()
        if cut.has_features and data.shape[-2:] != (cut.num_frames, cut.num_features):
            expected = (cut.num_frames, cut.num_features)
            return "unreadable", ERROR, f"features of shape {data.shape}, not {expected}"
    except Exception as error:  # each storage backend and decoder has its own
        reason = " ".join(str(error).partition("[extra info]")[0].split())
        return "unreadable", ERROR, f"{type(error).__name__}: {reason[:300]}"

    name, time_axis, floor = (
        ("feature values", -2, _SILENT_FEATURES)
        if cut.has_features
        else ("samples", -1, _SILENT_AUDIO)
    )
    bad = data.size - int(np.isfinite(data).sum())
    if bad:
        return "non_finite", ERROR, f"{bad} of {data.size} {name} are NaN or infinite"
    if data.shape[time_axis] > 1 and np.ptp(data, axis=time_axis).max() < floor:
        spoken = any((s.text or "").strip() for s in cut.supervisions)
        return "silent", ERROR if spoken else WARNING, f"its {name} do not change over time"
    return None
