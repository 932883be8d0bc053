"""Atomic checkpoints with icefall's keys, which never hold non-finite weights."""

from __future__ import annotations

import inspect
import logging
import zipfile
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..distributed import RankGroup, own_gpu
from ..err import InputError, StabilityError, check_version
from ..files import Unreadable, atomic_write, list_folder, read_stored, retry_io
from .folder import newest_first, next_save_order, prune
from .metadata import may_be_infinite, read_metadata

VERSION = 1
PARTS = ("model", "optimizer", "scheduler", "grad_scaler", "sampler", "model_avg")


def save_checkpoint(
    filename: str | Path,
    model: nn.Module,
    model_avg: nn.Module | None = None,
    params: Mapping[str, Any] | None = None,
    optimizer: Any = None,
    scheduler: Any = None,
    scaler: Any = None,
    sampler: Any = None,
    rank: int = 0,
    *,
    keep_last_k: int | None = None,
) -> bool:
    """Write what ``icefall.checkpoint.save_checkpoint`` writes, whole or not at all.

    Args:
      params: Its entries go to the checkpoint's top level, as in icefall.
      rank: Only rank 0 writes.
      keep_last_k: Afterwards remove all but this many files of the same family,
        ``checkpoint-N.pt`` or ``epoch-N.pt``. A higher N than this file's is left alone.

    Returns:
      Whether it was written. A full disk is logged and gives False, so the run goes on.

    Raises:
      StabilityError: The weights are not finite.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as exp_dir:
    ...     save_checkpoint(f"{exp_dir}/epoch-1.pt", nn.Linear(2, 2), params={"cur_epoch": 1})
    ...     load_latest_checkpoint(exp_dir)["cur_epoch"]
    True
    1
    """
    if rank != 0:
        return False
    if keep_last_k is not None and keep_last_k < 1:
        raise InputError(f"keep_last_k is {keep_last_k}; keep at least 1 checkpoint.")
    path = Path(filename)
    checkpoint = collect(model, model_avg, params, optimizer, scheduler, scaler, sampler)
    learnt = dict(unwrap(model).named_parameters())
    for key in ("model", "model_avg"):
        _refuse_non_finite(checkpoint.get(key, {}), f"Not saving {path}: its {key}", learnt)
    checkpoint["stability_checkpoint_version"] = VERSION
    checkpoint["save_order"] = next_save_order(path.parent)
    logging.info(f"Saving checkpoint to {path}")
    try:
        retry_io(lambda: write(checkpoint, path))
    except OSError as error:
        logging.error(f"Could not save {path}: {error}. Free some disk space.")
        return False
    if keep_last_k is not None:
        prune(path, keep_last_k)
    return True


def load_latest_checkpoint(exp_dir: str | Path) -> dict[str, Any] | None:
    """Read the newest intact ``epoch-N.pt`` or ``checkpoint-N.pt``, or None if there is none.

    A damaged or non-finite one is passed over with a warning. The result also has
    ``"filename"``. Under ``torch.distributed`` all ranks must call: rank 0 reads and sends.
    Like icefall, this unpickles the file: use it on your own checkpoints only.

    Raises:
      InputError: There are checkpoints, and none of them can be used.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as exp_dir:
    ...     _ = save_checkpoint(f"{exp_dir}/epoch-1.pt", nn.Linear(2, 2), params={"cur_epoch": 1})
    ...     _ = Path(exp_dir, "epoch-2.pt").write_bytes(b"cut short by a kill")
    ...     checkpoint = load_latest_checkpoint(exp_dir)
    >>> Path(checkpoint["filename"]).name, checkpoint["cur_epoch"]
    ('epoch-1.pt', 1)
    >>> load_latest_checkpoint("a-new-exp-dir") is None
    True
    """
    return RankGroup(own_gpu()).on_rank_zero(lambda: _latest(Path(exp_dir)))


def average_checkpoints(filenames: Sequence[str | Path]) -> dict[str, torch.Tensor]:
    """The mean of the checkpoints' ``model`` entries, as a state dict.

    Raises:
      StabilityError: One of them is not finite.

    >>> import tempfile
    >>> model = nn.Linear(1, 1, bias=False)
    >>> with tempfile.TemporaryDirectory() as exp_dir:
    ...     for n in (1, 2):
    ...         _ = nn.init.constant_(model.weight, n)
    ...         _ = save_checkpoint(f"{exp_dir}/epoch-{n}.pt", model)
    ...     average_checkpoints([f"{exp_dir}/epoch-{n}.pt" for n in (1, 2)])
    {'weight': tensor([[1.5000]])}
    """
    if not filenames:
        raise InputError("There is no checkpoint to average; name at least one.")
    total: dict[str, torch.Tensor] = {}
    for filename in filenames:
        weights = load_checkpoint(filename)["model"]
        _refuse_non_finite(weights, f"Not averaging {filename}: its model")
        if total and {k: v.shape for k, v in weights.items()} != {
            k: v.shape for k, v in total.items()
        }:
            raise InputError(f"{filename} and {filenames[0]} hold different models.")
        for key, value in weights.items():
            total[key] = total.get(key, 0) + value.double()
    return {key: (value / len(filenames)).to(weights[key].dtype) for key, value in total.items()}


def collect(
    model: nn.Module,
    model_avg: nn.Module | None,
    params: Mapping[str, Any] | None,
    optimizer: Any,
    scheduler: Any,
    scaler: Any,
    sampler: Any,
) -> dict[str, Any]:
    """A checkpoint's content, in icefall's layout. Its tensors alias the live ones."""
    parts = dict(zip(PARTS, (unwrap(model), optimizer, scheduler, scaler, sampler, model_avg)))
    if model_avg is None:
        del parts["model_avg"]
    clash = sorted(set(parts).intersection(params or ()))
    if clash:
        raise InputError(f"params has {clash}, which a checkpoint needs for itself; rename them.")
    states = {key: None if part is None else part.state_dict() for key, part in parts.items()}
    return {**states, **(params or {})}


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside DistributedDataParallel."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def load_checkpoint(filename: str | Path) -> dict[str, Any]:
    """Read one checkpoint to the CPU, and check its checksums. The result also has ``"filename"``.

    Storage that is away is waited for. Like icefall, this unpickles the file: use it on your own
    checkpoints only.

    Raises:
      InputError: It is missing or damaged, or the storage does not hand it over.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as exp_dir:
    ...     _ = save_checkpoint(f"{exp_dir}/epoch-1.pt", nn.Linear(2, 2), params={"cur_epoch": 1})
    ...     print(load_checkpoint(f"{exp_dir}/epoch-1.pt")["cur_epoch"])
    ...     load_checkpoint(f"{exp_dir}/epoch-2.pt")
    Traceback (most recent call last):
    icefall_stability.err.InputError: There is no .../epoch-2.pt. That folder has: epoch-1.pt.
    """
    path = Path(filename)
    try:
        checkpoint = read_stored(path, _read_checked)
    except Unreadable:
        raise
    except FileNotFoundError:
        there = [other.name for other in list_folder(path.parent) if other.suffix == ".pt"]
        raise InputError(
            f"There is no {path}. That folder has: {', '.join(there) or 'none'}."
        ) from None
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}).") from None
    return {**checkpoint, "filename": str(path)}


def _read_checked(path: Path) -> dict[str, Any]:
    with open(path, "rb") as file:
        if file.read(2) == b"PK":  # torch.load does not compare a zip's checksums
            with zipfile.ZipFile(file) as archive:
                if damaged := archive.testzip():
                    raise ValueError(f"wrong checksum in {damaged}")
        file.seek(0)
        checkpoint = torch.load(file, map_location="cpu", weights_only=False)
    if not isinstance(checkpoint["model"], Mapping):
        raise ValueError("it holds no model")
    return checkpoint


def read_weights(path: Path) -> dict[str, Any]:
    """A checkpoint's ``model``. From torch 2.1 on, the rest of the file is not even read."""
    lazily: Any = {"mmap": True} if "mmap" in inspect.signature(torch.load).parameters else {}

    def read(path: Path) -> dict[str, Any]:
        return torch.load(str(path), map_location="cpu", weights_only=False, **lazily)["model"]

    return read_stored(path, read)


def write(checkpoint: Mapping[str, Any], path: Path, *, sync: bool = True) -> None:
    """``torch.save``, atomically, with a plain OSError for a full disk."""
    with atomic_write(path, sync=sync) as file:
        patient: Any = _PatientFile(file)
        torch.save(checkpoint, patient)
        if patient.error is not None:
            raise patient.error


class _PatientFile:
    """Holds back a failed write, on which torch 1.13 would abort the whole process."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        if self.error is None:
            try:
                self._file.write(data)
            except OSError as error:
                self.error = error
        return len(data)

    def flush(self) -> None:
        pass


def _refuse_non_finite(
    weights: Mapping[str, Any], subject: str, learnt: Container[str] = ()
) -> None:
    for name, value in weights.items():
        if not (torch.is_tensor(value) and value.is_floating_point()):
            continue
        by_design = may_be_infinite(name) and name not in learnt
        if (value.isnan() if by_design else ~value.isfinite()).any():
            raise StabilityError(
                f"{subject} is not finite at {name}. The model has diverged: go on from an "
                "earlier checkpoint, which `icefall-stability doctor <exp-dir>` finds."
            )


def first_usable(files: Sequence[Path]) -> dict[str, Any]:
    """Read the first of these that is intact and finite. The result also has ``"filename"``."""
    # A truncated file has lost its place in the order, but must not go unmentioned.
    for path in sorted(files, key=lambda path: bool(read_metadata(path))):
        try:
            checkpoint = load_checkpoint(path)
            _refuse_non_finite(checkpoint["model"], f"{path}: its model")
        except Unreadable:
            raise
        except (InputError, StabilityError) as error:
            logging.warning(f"Passing over a damaged checkpoint. {error}")
            continue
        check_version(checkpoint.get("stability_checkpoint_version", 1), VERSION, str(path))
        logging.info(f"Loading checkpoint from {path}")
        return checkpoint
    raise InputError(
        f"None of the {len(files)} checkpoints in {files[0].parent} can be used (see the warnings "
        "above). Move them away to start afresh."
    )


def _latest(exp_dir: Path) -> dict[str, Any] | None:
    files = [path for _, path in newest_first(exp_dir)]
    return first_usable(files) if files else None
