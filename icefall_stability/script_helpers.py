"""What patched scripts call, besides the guard."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Callable

from .guard.config import GuardConfig
from .guard.process.signals import PREEMPTING, exit_code

_Scan = Callable[..., None]


def guarded_scan(*, updates: bool = False) -> Callable[[_Scan], _Scan]:
    """Keep a bad cut in a recipe's start-up scan from ending or spoiling the run.

    The scan runs before there is a guard. Running out of memory still ends it. Any other
    error becomes a warning, since the guard meets the same cut in training and names it there,
    and a fault of the code comes back at the first step. Non-finite results are undone.

    Args:
      updates: Whether the scan steps the optimizer. Such a scan keeps its DDP model, so with
        several ranks its errors still end the run: the other ranks would be left waiting.

    Returns:
      A decorator for a function with the parameters ``model`` and ``optimizer``.

    >>> import torch
    >>> @guarded_scan()
    ... def scan(model, optimizer):
    ...     model(torch.full((2, 1), float("nan")))
    >>> model = torch.nn.BatchNorm1d(1)
    >>> scan(model, torch.optim.SGD(model.parameters(), lr=0.1))
    >>> model.running_mean
    tensor([0.])
    """

    def decorate(scan: _Scan) -> _Scan:
        @functools.wraps(scan)
        def guarded(*args: Any, **kwargs: Any) -> None:
            from torch.nn.parallel import DistributedDataParallel

            from .guard.compute.forward import is_out_of_memory

            call = inspect.signature(scan).bind(*args, **kwargs)
            if GuardConfig.from_params(call.arguments.get("params")).watch_only:
                return scan(*args, **kwargs)
            model, optimizer = call.arguments["model"], call.arguments["optimizer"]
            shared = isinstance(model, DistributedDataParallel)
            if shared and not updates:  # alone, a rank can fail without the others waiting
                call.arguments["model"], shared = model.module, False
            undo = _Undo(model, optimizer, updates)
            try:
                scan(*call.args, **call.kwargs)
            except Exception as error:
                if shared or is_out_of_memory(error):
                    raise
                logging.warning(
                    f"The start-up scan stopped early, at {type(error).__name__}: {error}."
                    " Training starts anyway; if a cut is at fault, the guard will name it."
                )
                optimizer.zero_grad()
            undo.if_not_finite()

        return guarded

    return decorate


def reduce_metrics(metrics: Any, model: Any) -> None:
    """``metrics.reduce(device)``, also when a rank had no usable cut and so has no keys.

    Every rank must call it.

    Args:
      metrics: icefall's ``MetricsTracker``; summed over the ranks in place.
      model: Says which device to use.

    >>> import collections, torch
    >>> class MetricsTracker(collections.Counter):  # icefall's, in short
    ...     def reduce(self, device):
    ...         keys = sorted(self)
    ...         sums = torch.tensor([float(self[key]) for key in keys], device=device)
    ...         torch.distributed.all_reduce(sums)
    ...         dict.update(self, zip(keys, sums.tolist()))
    >>> metrics = MetricsTracker(loss=30.0, frames=100)
    >>> reduce_metrics(metrics, torch.nn.Linear(1, 1))  # this process is the only rank
    >>> metrics["loss"] / metrics["frames"]
    0.3
    """
    from .distributed import RankGroup

    if RankGroup().world_size == 1:
        return
    device = next(model.parameters()).device
    keys = RankGroup(device).gather(list(metrics))
    for key in (key for theirs in keys for key in theirs):
        metrics.setdefault(key, 0)
    if metrics:
        metrics.reduce(device)


@contextlib.contextmanager
def forwarding_signals() -> Iterator[None]:
    """Around ``mp.spawn``: pass SIGTERM and SIGUSR1 on to the ranks, and wait while they save.

    Otherwise the parent dies at once, and a scheduler takes that for the end of the job. The
    parent then exits with the ranks' own status. A handler of yours is left in place.

    >>> import subprocess, sys
    >>> script = '''
    ... import multiprocessing, os, signal, time
    ... from icefall_stability import forwarding_signals
    ... rank = multiprocessing.Process(target=time.sleep, args=(60,))
    ... rank.start()
    ... with forwarding_signals():
    ...     os.kill(os.getpid(), signal.SIGTERM)  # as the scheduler does
    ...     rank.join()  # as mp.spawn does
    ... print("the parent outlived its rank, which got", signal.Signals(-rank.exitcode).name)
    ... '''
    >>> subprocess.check_output([sys.executable, "-c", script], text=True).strip()
    'the parent outlived its rank, which got SIGTERM'
    """
    parent = os.getpid()

    def forward(number: int, frame: Any) -> None:
        ranks = multiprocessing.active_children() if os.getpid() == parent else []
        if not ranks:
            signal.signal(number, signal.SIG_DFL)
        for pid in [rank.pid for rank in ranks if rank.pid] or [os.getpid()]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    with contextlib.ExitStack() as stack:
        for number in PREEMPTING if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, forward))
        try:
            yield
        except Exception as error:
            for number in PREEMPTING:
                if getattr(error, "exit_code", None) in (exit_code(number), -number):
                    raise SystemExit(exit_code(number)) from None
            raise


class _Undo:
    """A copy of what a scan can change."""

    def __init__(self, model: Any, optimizer: Any, updates: bool) -> None:
        self._model, self._optimizer, self._updates = model, optimizer, updates
        self._saved = {name: t.detach().to("cpu", copy=True) for name, t in self._live().items()}
        self._state = copy.deepcopy(optimizer.state_dict()) if updates else None

    def _live(self) -> dict[str, Any]:
        weights = self._model.named_parameters() if self._updates else ()
        return {**dict(self._model.named_buffers()), **dict(weights)}

    def if_not_finite(self) -> None:
        pairs = [(t, self._saved[name]) for name, t in self._live().items() if name in self._saved]
        if not any(old.isfinite().all() and not new.isfinite().all() for new, old in pairs):
            return
        logging.warning("The start-up scan left non-finite values in the model; undoing it.")
        for new, old in pairs:
            if new.shape == old.shape:
                new.detach().copy_(old)
        if self._state is not None:
            self._optimizer.load_state_dict(self._state)
