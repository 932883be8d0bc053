"""Keep icefall, k2 and lhotse training runs alive, and say what went wrong.

Names load on first use, so importing the package does not import torch.

>>> from icefall_stability import next_base_lr
>>> next_base_lr(0.045)
0.04
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from .checkpoint.io import average_checkpoints as average_checkpoints
    from .checkpoint.io import load_checkpoint as load_checkpoint
    from .checkpoint.io import load_latest_checkpoint as load_latest_checkpoint
    from .checkpoint.io import save_checkpoint as save_checkpoint
    from .distributed import RankGroup as RankGroup
    from .doctor.alignment import Alignable as Alignable
    from .err import GradScaleTooSmallError as GradScaleTooSmallError
    from .err import InputError as InputError
    from .err import StabilityError as StabilityError
    from .err import TrainingAborted as TrainingAborted
    from .err import raise_grad_scale_is_too_small_error as raise_grad_scale_is_too_small_error
    from .files import atomic_write as atomic_write
    from .files import read_text as read_text
    from .grad_scale import check_grad_scale as check_grad_scale
    from .guard.config import GuardConfig as GuardConfig
    from .guard.data.quarantine import read_quarantine as read_quarantine
    from .guard.guard import Guard as Guard
    from .guard.outcome import Step as Step
    from .lock import sole_writer as sole_writer
    from .lr.backoff import back_off_base_lr as back_off_base_lr
    from .lr.backoff import next_base_lr as next_base_lr
    from .lr.schedule import WarmupAnneal as WarmupAnneal
    from .sampling import BatchShuffleSampler as BatchShuffleSampler
    from .sampling import StableBucketingSampler as StableBucketingSampler
    from .script_helpers import forwarding_signals as forwarding_signals
    from .script_helpers import guarded_scan as guarded_scan
    from .script_helpers import reduce_metrics as reduce_metrics

_HOMES = {
    "Alignable": ".doctor.alignment",
    "BatchShuffleSampler": ".sampling",
    "GradScaleTooSmallError": ".err",
    "Guard": ".guard.guard",
    "GuardConfig": ".guard.config",
    "InputError": ".err",
    "RankGroup": ".distributed",
    "StabilityError": ".err",
    "StableBucketingSampler": ".sampling",
    "Step": ".guard.outcome",
    "TrainingAborted": ".err",
    "WarmupAnneal": ".lr.schedule",
    "atomic_write": ".files",
    "average_checkpoints": ".checkpoint.io",
    "back_off_base_lr": ".lr.backoff",
    "check_grad_scale": ".grad_scale",
    "forwarding_signals": ".script_helpers",
    "guarded_scan": ".script_helpers",
    "load_checkpoint": ".checkpoint.io",
    "load_latest_checkpoint": ".checkpoint.io",
    "next_base_lr": ".lr.backoff",
    "raise_grad_scale_is_too_small_error": ".err",
    "read_quarantine": ".guard.data.quarantine",
    "read_text": ".files",
    "reduce_metrics": ".script_helpers",
    "save_checkpoint": ".checkpoint.io",
    "sole_writer": ".lock",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
