"""The exception types, and a drop-in for ``icefall.err``."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from .lr.backoff import next_base_lr

_TUNED_SECONDS = 4 * 1000  # icefall's default rate: four GPUs at max_duration 1000

_MODEL_KEY = re.compile(
    r"^model$|_dims?$|layers|heads?$|kernel|downsampling|subsampling|causal|chunk|rnn|hidden"
    r"|channels|vocab_size|^use_(ctc|cr_ctc|transducer|attention_decoder|fp16|bf16)$"
)


class StabilityError(RuntimeError):
    """Base of the errors that end a run.

    >>> issubclass(StabilityError, RuntimeError)
    True
    """


class GradScaleTooSmallError(StabilityError):
    """The fp16 gradient scale has collapsed.

    >>> GradScaleTooSmallError("grad_scale is too small", grad_scale=1e-6).grad_scale
    1e-06
    """

    def __init__(self, message: str, grad_scale: float | None = None) -> None:
        super().__init__(message)
        self.grad_scale = grad_scale


class TrainingAborted(StabilityError):
    """The guard has given up. The message is its report.

    Attributes:
      last_good_checkpoint: The path to go on from, if there is one.

    >>> TrainingAborted("Training stopped", "exp/epoch-3.pt").last_good_checkpoint
    'exp/epoch-3.pt'
    """

    def __init__(self, message: str, last_good_checkpoint: str | None = None) -> None:
        super().__init__(message)
        self.last_good_checkpoint = last_good_checkpoint


class InputError(ValueError):
    """Unusable input. The command line prints the message alone and exits with 2.

    >>> from icefall_stability import GuardConfig
    >>> GuardConfig(accumulate=0)
    Traceback (most recent call last):
    icefall_stability.err.InputError: GuardConfig.accumulate is 0; give a whole number from 1.
    """


def raise_grad_scale_is_too_small_error(
    cur_grad_scale: float, *, params: Mapping[str, Any] | None = None
) -> NoReturn:
    """Raise :class:`GradScaleTooSmallError` with advice, as ``icefall.err`` does.

    Args:
      cur_grad_scale: The scaler's current scale.
      params: The recipe's ``params``. With them the advice is specific to this run.

    >>> params = {"base_lr": 0.045, "world_size": 1, "max_duration": 300}
    >>> raise_grad_scale_is_too_small_error(2e-6, params=params)
    Traceback (most recent call last):
    icefall_stability.err.GradScaleTooSmallError: grad_scale is too small, exiting: 2e-06
    ...--base-lr 0.04 (now 0.045)...
    """
    known = as_mapping(params)
    lines = [
        f"grad_scale is too small, exiting: {cur_grad_scale}",
        "",
        "Gradients keep overflowing in fp16, which usually means that the model has diverged.",
        "The decay often starts long before this error, so go on from an early checkpoint;",
        "`icefall-stability doctor <exp-dir>` finds the last good one.",
        "",
        "What to try:",
        *_rate_advice(known),
        *_batch_advice(known),
        "  - A lower rate learns more slowly: raise --num-epochs to make up for it.",
        "",
        "If the rate is not the cause:",
        "  - Bad cuts (NaN features, more tokens than frames, wrong transcripts):",
        "    run `icefall-stability check-data --read-data` on the training manifest.",
        "  - Batches of very short cuts, or a manifest that is not shuffled.",
        "  - Activations beyond the range of fp16: train in bf16 or fp32.",
        "",
        "When you ask for help, paste this:",
        *describe_run(known),
    ]
    raise GradScaleTooSmallError("\n".join(lines), cur_grad_scale)


def check_version(found: Any, known: int, what: str) -> None:
    """Refuse stored data that a later release wrote."""
    if not isinstance(found, int) or found > known:
        raise InputError(
            f"{what} has format version {found!r}; this release reads up to {known}. "
            "Upgrade icefall_stability."
        )


def as_mapping(params: Any) -> Mapping[str, Any]:
    """View icefall's ``params``, an ``argparse.Namespace`` or None as a mapping."""
    return params if isinstance(params, Mapping) else getattr(params, "__dict__", {})


def rate_key(params: Mapping[str, Any]) -> str | None:
    """The entry that holds the run's rate: older recipes call it ``initial_lr``."""
    return next((key for key in ("base_lr", "initial_lr") if _positive(params.get(key))), None)


def describe_run(params: Mapping[str, Any]) -> list[str]:
    """The facts that a maintainer asks for, one indented line each."""
    model = [f"{k}={v}" for k, v in params.items() if _MODEL_KEY.search(str(k))]
    rate = rate_key(params) or "base_lr"
    return [
        f"  hardware: {_hardware()}",
        *(f"  {k}: {params.get(k, '(fill in)')}" for k in ("world_size", rate, "max_duration")),
        f"  model configuration: {', '.join(model) or '(fill in)'}",
    ]


def _positive(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < float("inf")


def _rate_advice(params: Mapping[str, Any]) -> list[str]:
    key = rate_key(params)
    if key is None:
        return ["  - Lower base_lr by 0.005 a try (0.045, then 0.04, ...), down to 0.02."]
    rate, flag = params[key], "--" + key.replace("_", "-")
    rung = next_base_lr(rate)
    if rung is not None:
        return [f"  - Restart with {flag} {rung:g} (now {rate:g}); keep lowering down to 0.02."]
    return [
        f"  - {key} is {rate:g}, already at or under 0.02, the lowest that icefall advises for",
        "    ScaledAdam. Look at the other causes first; with another optimizer, halve it.",
    ]


def _batch_advice(params: Mapping[str, Any]) -> list[str]:
    lines = ["  - icefall's default, 0.045 or 0.05, was tuned on 4 GPUs x max_duration 1000."]
    gpus, duration = params.get("world_size", 1), params.get("max_duration", 0)
    if _positive(gpus) and _positive(duration):
        share = gpus * duration / _TUNED_SECONDS
        verdict = (
            "smaller batches need a lower rate, or a larger --max-duration"
            if share < 0.9
            else "the batch size is unlikely to be the cause"
        )
        lines.append(
            f"    This run has {gpus} x {duration:g} = {gpus * duration:g} s a step,"
            f" {share:.0%} of that: {verdict}."
        )
    return lines


def _hardware() -> str:
    torch = sys.modules.get("torch")
    if torch is None:
        return platform.machine()
    device = f"CPU ({platform.machine()})"
    if torch.cuda.is_initialized():
        gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
        device = f"{torch.cuda.device_count()} x {gpu.name} ({gpu.total_memory / 2**30:.0f} GB)"
    return f"{device}, torch {torch.__version__}"
