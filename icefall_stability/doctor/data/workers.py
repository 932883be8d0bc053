"""Spread lhotse's work on cuts over processes, in order and in bounded memory."""

from __future__ import annotations

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from itertools import islice
from typing import Any, TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")

_work: Callable[[Any], Any]  # in a worker: sent once, since it may hold a tokenizer and its cache


def in_workers(
    work: Callable[[Task], Result], tasks: Iterator[Task], num_jobs: int
) -> Iterator[tuple[Task, Result | None]]:
    """Each task with its result, or with None if a process died while the task was in flight."""
    while True:
        waiting: deque[Task] = deque()
        futures: deque[Future[Result]] = deque()
        try:
            with ProcessPoolExecutor(num_jobs, initializer=_begin, initargs=(work,)) as pool:
                while True:
                    for task in islice(tasks, 2 * num_jobs - len(waiting)):
                        waiting.append(task)
                        futures.append(pool.submit(_run, task))
                    if not waiting:
                        return
                    result = futures.popleft().result()
                    yield waiting.popleft(), result
        except BrokenProcessPool:
            yield from ((task, None) for task in waiting)


def _begin(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    torch.set_num_threads(1)  # as in a DataLoader: a forked copy of torch's thread pool can hang
    warnings.simplefilter("ignore")  # lhotse would give the same warning for each cut
    logging.disable(logging.WARNING)


def _run(task: Any) -> Any:
    return _work(task)
