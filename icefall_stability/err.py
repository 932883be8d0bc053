"""The exception types, and a drop-in for ``icefall.err``."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Mapping
from typing import Any, NoReturn

from .lr.backoff import advised_base_lr, next_base_lr
from .lr.collapse import FLAT, GROWN, collapsed_at_once

_TUNED_SECONDS = 4 * 1000  # icefall's default rate: four GPUs at max_duration 1000

_MODEL_KEY = re.compile(
    r"^model$|_dims?$|layers|heads?$|kernel|downsampling|subsampling|causal|chunk|rnn|hidden"
    r"|channels|vocab_size|^use_(ctc|cr_ctc|transducer|attention_decoder|fp16|bf16)$"
)


class StabilityError(RuntimeError):
    """Base of the errors that end a run.

    >>> try:
    ...     raise_grad_scale_is_too_small_error(2e-6)
    ... except StabilityError as error:  # or RuntimeError, which icefall raises
    ...     print(str(error).splitlines()[0])
    grad_scale is too small, exiting: 2e-06
    """


class GradScaleTooSmallError(StabilityError):
    """The fp16 gradient scale has collapsed.

    >>> try:
    ...     raise_grad_scale_is_too_small_error(2e-6)
    ... except GradScaleTooSmallError as error:
    ...     print(error.grad_scale)
    2e-06
    """

    def __init__(self, message: str, grad_scale: float | None = None) -> None:
        super().__init__(message)
        self.grad_scale = grad_scale


class TrainingAborted(StabilityError):
    """The guard has given up. The message is its report.

    Attributes:
      last_good_checkpoint: The path to go on from, if there is one.

    >>> import tempfile, torch
    >>> from icefall_stability import Guard
    >>> model = torch.nn.Linear(2, 1)
    >>> with tempfile.TemporaryDirectory() as exp_dir:
    ...     guard = Guard(model, torch.optim.Adam(model.parameters()), exp_dir=exp_dir)
    ...     try:
    ...         for _ in range(100):
    ...             _ = guard.step(torch.ones(2), lambda model, x: model(x) * float("nan"))
    ...     except TrainingAborted as stop:
    ...         print(stop.last_good_checkpoint, stop)
    /...-0.pt Training stopped at step ...The learning rate is not the cause...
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
    cur_grad_scale: float,
    *,
    params: Mapping[str, Any] | None = None,
    norm_growth: float | None = None,
) -> NoReturn:
    """Raise :class:`GradScaleTooSmallError` with advice, as ``icefall.err`` does.

    A model that is running away needs a lower ``base_lr``. A healthy one that has outgrown fp16
    needs more range, and the same rate. The message says which it is, or how to find out.

    Args:
      cur_grad_scale: The scaler's current scale.
      params: The recipe's ``params``. With them the advice is specific to this run.
      norm_growth: The median gradient norm over its recent lowest, which tells the two kinds
        apart. ``check_grad_scale`` measures it when it is given the optimizer.

    >>> params = {"base_lr": 0.045, "world_size": 1, "max_duration": 300}
    >>> raise_grad_scale_is_too_small_error(2e-6, params=params)
    Traceback (most recent call last):
    icefall_stability.err.GradScaleTooSmallError: grad_scale is too small, exiting: 2e-06
    ...--base-lr 0.04 (now 0.045)...

    A fine-tuning that collapses in its first steps is told otherwise:

    >>> params = {"base_lr": 0.0045, "batch_idx_train": 100}
    >>> raise_grad_scale_is_too_small_error(2e-6, params=params)
    Traceback (most recent call last):
    icefall_stability.err.GradScaleTooSmallError: ...the rate is not the cause...--use-fp16 0...
    """
    known = as_mapping(params)
    lines = [
        f"grad_scale is too small, exiting: {cur_grad_scale}",
        "",
        *_collapse_advice(known, norm_growth),
        "",
        "Other causes:",
        "  - Bad cuts (NaN features, more tokens than frames, wrong transcripts):",
        "    run `icefall-stability check-data --read-data` on the training manifest.",
        "  - Batches of very short cuts, or a manifest that is not shuffled.",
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


def _collapse_advice(params: Mapping[str, Any], growth: float | None) -> list[str]:
    lower = [
        *_rate_advice(params),
        *_batch_advice(params),
        "  - A lower rate learns more slowly: raise --num-epochs to make up for it.",
        "  - The decay starts long before this error, so go on from an early checkpoint.",
    ]
    if params.get("use_bf16"):
        return ["bf16 has the range of fp32, so the model has most likely run away.", *lower]
    key, steps = rate_key(params), params.get("batch_idx_train", 0)
    if key and _positive(steps) and collapsed_at_once(steps, key, params[key]):
        k2 = "is" if sys.modules.get("k2") else "is NOT"
        return [
            f"It collapsed within {steps} steps at a {key} of only {params[key]:g}, so the rate is"
            " not the cause.",
            "Look at the precision:",
            f"  - k2 {k2} imported here. Without it, Zipformer's Swoosh activations overflow in"
            " fp16.",
            "  - Check that the features match those that the pretrained model was trained on.",
            *_range_advice(params),
        ]
    if growth is None or FLAT < growth < GROWN:
        return [
            "fp16 keeps overflowing. That has two causes, which need opposite remedies.",
            "`icefall-stability doctor <exp-dir>` tells them apart, and finds the last good"
            " checkpoint.",
            "",
            'If the loss and the "grad-norm quartiles" in the log had been rising, the model ran'
            " away:",
            *lower,
            "",
            "If both were flat or falling, a healthy model has outgrown fp16. Keep the rate:",
            *_range_advice(params),
        ]
    check = "`icefall-stability doctor <exp-dir>` checks that, and finds the last good checkpoint."
    if growth >= GROWN:
        return [
            f"The median gradient norm has grown {growth:,.1f}-fold. If the loss has risen too, the"
            " model",
            "is running away, and bf16 or fp32 would only hide that.",
            check,
            *lower,
        ]
    return [
        "The median gradient norm has not grown. If the loss has not risen either, the model is",
        "healthy and has outgrown the range of fp16, which a lower rate does not cure.",
        check,
        *_range_advice(params),
    ]


def _range_advice(params: Mapping[str, Any]) -> list[str]:
    in_bf16 = ", or in bf16 with --use-fp16 0 --use-bf16 1" if "use_bf16" in params else ""
    return [
        f"  - Go on in fp32 with --use-fp16 0{in_bf16}.",
        "  - Or add the guard (`icefall-stability patch`), which changes the precision by itself.",
    ]


def _rate_advice(params: Mapping[str, Any]) -> list[str]:
    key = rate_key(params)
    if key is None:
        return [
            "  - Lower base_lr by 0.005 a try (0.045, then 0.04, ...) down to 0.02, then halve it."
        ]
    rate, flag = params[key], "--" + key.replace("_", "-")
    restart = f"  - Restart with {flag} {advised_base_lr(rate):g} (now {rate:g})"
    if next_base_lr(rate):
        return [f"{restart}; keep lowering down to 0.02, then halve it."]
    return [
        f"{restart}. It is already at or under 0.02,",
        "    where icefall's steps of 0.005 end, so it is halved.",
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
