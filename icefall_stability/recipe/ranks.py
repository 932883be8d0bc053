"""Run a function on one process, on several that it starts, or on those of ``torchrun``."""

from __future__ import annotations

import importlib
import multiprocessing
import os
import pickle
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import Any, Callable

import torch
import torch.distributed as dist
import torch.multiprocessing

from .. import InputError, StabilityError, TrainingAborted, atomic_write, forwarding_signals
from .features import usable_cores


def device() -> torch.device:
    on_gpu = torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def launch(work: Callable[[], None], processes: int | None) -> None:
    """Call ``work`` on every rank. It must be picklable if ``processes`` is over 1."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        _join_torchrun(work, processes)
    elif processes is None or processes == 1:
        take_resources()
        work()
    else:
        with tempfile.TemporaryDirectory() as folder:
            _spawn(work, processes, Path(folder))


def _join_torchrun(work: Callable[[], None], processes: int | None) -> None:
    if processes not in (None, int(os.environ["WORLD_SIZE"])):
        raise InputError(
            f"--world-size is {processes}, but the launcher has started"
            f" {os.environ['WORLD_SIZE']} processes. Leave the flag out under torchrun."
        )
    take_resources(int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    store, this_rank, size = next(dist.rendezvous("env://"))
    attempt = _name_this_attempt(store, this_rank, size)
    _run_in_group(work, dist.PrefixStore(attempt, store), this_rank, size)


def _name_this_attempt(store: Any, this_rank: int, size: int) -> str:
    """A new name that all living ranks share, without which a restart can hang.

    torchrun's store outlives a restart, with the addresses of the dead workers in it, and its
    own count of restarts can differ between machines. So each rank asks under a name of its
    own, and rank 0 answers whatever it finds until all have confirmed.
    """
    name = uuid.uuid4().hex
    if this_rank:
        store.set(f"asks/{this_rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.add(f"confirmed/{name}", 1)
        return name
    while store.add(f"confirmed/{name}", 0) < size - 1:
        for other in range(1, size):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", name)
        time.sleep(0.05)
    return name


def _spawn(work: Callable[[], None], processes: int, folder: Path) -> None:
    _check_gpus(processes)
    try:
        with forwarding_signals():
            torch.multiprocessing.spawn(_child, (work, processes, folder), nprocs=processes)
    except torch.multiprocessing.ProcessExitedException as error:
        if not any(folder.glob("*.error")):
            raise StabilityError(f"A rank died: {error}. Run the same command to go on.") from None
    for path in sorted(folder.glob("*.error")):
        raise pickle.loads(path.read_bytes())


def _child(this_rank: int, work: Callable[[], None], processes: int, folder: Path) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    try:
        take_resources(this_rank, processes)
        _run_in_group(work, dist.FileStore(str(folder / "store"), processes), this_rank, processes)
    except (InputError, StabilityError) as error:
        with atomic_write(folder / f"{this_rank}.error", sync=False) as file:
            pickle.dump(error, file)
        # All ranks abort together, and exit 0 lets rank 0 finish its report. Any other error
        # may be this rank's alone, and exit 1 has the parent end those that wait for it.
        sys.exit(0 if isinstance(error, TrainingAborted) else 1)


def _die_with_parent() -> None:
    """Orphans would train on. torch only sends them SIGINT, which a background job ignores."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)


def _run_in_group(work: Callable[[], None], store: Any, this_rank: int, size: int) -> None:
    # torch's optimizers import this, and it would then hold the group for good. gloo's threads
    # would outlive the work, and can abort the process as it exits.
    importlib.import_module("torch.distributed.nn")
    backend = "nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, store=store, rank=this_rank, world_size=size)
    work()
    dist.barrier()
    dist.destroy_process_group()


def take_resources(local_rank: int = 0, local_size: int = 1) -> None:
    """Choose this process's GPU, and its share of the machine's cores."""
    if torch.cuda.is_available():
        _check_gpus(local_size)
        torch.cuda.set_device(local_rank)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(max(usable_cores() // local_size, 1), 4))


def _check_gpus(needed: int) -> None:
    if 0 < torch.cuda.device_count() < needed:
        raise InputError(
            f"{needed} ranks need a GPU each, and this machine shows {torch.cuda.device_count()}."
            " Lower --world-size, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
