"""Which rows run, and on which devices."""

from __future__ import annotations

import re
from collections.abc import Generator
from functools import partial

import torch
import torch.distributed as dist

from .. import InputError
from . import cost, faults, healthy, memory
from .processes import NOT_RUN, Result, Row, run_rows

ON_ONE_RANK = [
    Row("healthy_fp32", healthy.healthy),
    Row("healthy_fp16", partial(healthy.healthy, dtype=torch.float16)),
    Row("healthy_bf16", partial(healthy.healthy, dtype=torch.bfloat16)),
    Row("out_of_memory_forward", partial(memory.out_of_memory, in_backward=False)),
    Row("out_of_memory_backward", partial(memory.out_of_memory, in_backward=True)),
    Row("gradient_overflow", healthy.gradient_overflow),
    Row("activation_overflow", faults.activation_overflow),
    Row("gradient_check", faults.gradient_check),
    Row("bad_cuts", faults.bad_cuts),
    Row("rollback", faults.rollback),
    Row("step_cost", cost.step_cost),
    Row("device_side_assert", faults.device_side_assert),  # last: it kills the CUDA context
]
ON_SEVERAL_RANKS = [
    Row("ranks_healthy", healthy.healthy),
    Row("ranks_faults", faults.faults_on_one_rank),
    Row("ranks_step_cost", cost.step_cost),
]


def choose_devices(name: str | None, world_size: int | None, gpus: int) -> list[torch.device]:
    """One device a rank, on a machine with so many GPUs. The first serves the other rows too.

    >>> [str(device) for device in choose_devices("cuda:2", None, gpus=3)]
    ['cuda:2', 'cuda:0']
    """
    name = name or ("cuda" if gpus else "cpu")
    match = re.fullmatch(r"cpu|cuda(?::([0-9]+))?", name)
    if not match:
        raise InputError(f"--device is {name!r}; give cpu, cuda or cuda:N.")
    if world_size is not None and world_size < 1:
        raise InputError(f"--world-size is {world_size}; give 1 or more.")
    if name == "cpu":
        return [torch.device("cpu")] * (world_size or 2)
    first, size = int(match[1] or 0), world_size or min(gpus, 2)
    if first >= gpus:
        raise InputError(
            f"--device is {name}, but torch {torch.__version__} sees {gpus} GPU(s). Check"
            " nvidia-smi and CUDA_VISIBLE_DEVICES, or give --device cpu."
        )
    if size > gpus:
        raise InputError(
            f"{size} ranks need a GPU each, and torch sees {gpus}. Lower --world-size, or give"
            " --device cpu."
        )
    return [torch.device("cuda", (first + rank) % gpus) for rank in range(size)]


def rehearse(devices: list[torch.device]) -> Generator[Result, None, None]:
    """Every row's result, as it comes."""
    yield from run_rows(ON_ONE_RANK, devices[:1])
    if reason := _why_not_several(devices):
        yield from (Result(row.name, NOT_RUN, reason) for row in ON_SEVERAL_RANKS)
    else:
        yield from run_rows(ON_SEVERAL_RANKS, devices)


def _why_not_several(devices: list[torch.device]) -> str | None:
    on_gpu = devices[0].type == "cuda"
    if len(devices) < 2:
        return f"It needs a --world-size of 2 or more{', with a GPU each' if on_gpu else ''}."
    if not dist.is_available() or (on_gpu and not dist.is_nccl_available()):
        return f"This torch was built without {'NCCL' if on_gpu else 'torch.distributed'}."
    return None
