"""One call in place of an icefall recipe's grad-scale block."""

from __future__ import annotations

import gc
import logging
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any, Callable

from .err import raise_grad_scale_is_too_small_error
from .lr.collapse import COLLAPSED_BELOW, NORM_READINGS, norm_growth

WARN_BELOW = 0.01
_RECOVERED_AT = 1.0
"""The scale at which icefall starts."""

# Per rule: how often the scale is read, and the (period, limit) pairs that double it.
_GROWTH = {
    "standard": (100, ((100, 8.0), (400, 32.0))),
    "cautious": (100, ((100, 1.0), (400, 8.0))),
    "eager": (1, ((25, 2.0), (100, 8.0), (400, 32.0))),
}

_warned: weakref.WeakSet[Any] = weakref.WeakSet()
_hooks: weakref.WeakKeyDictionary[Any, range] = weakref.WeakKeyDictionary()
"""The IDs of the hooks that a scaler's first warning has registered."""
_norms: weakref.WeakKeyDictionary[Any, deque[float]] = weakref.WeakKeyDictionary()


def check_grad_scale(
    scaler: Any,
    batch_idx: int,
    *,
    params: Mapping[str, Any] | None = None,
    save_bad_model: Callable[..., None] | None = None,
    growth: str = "eager",
    on_first_warning: Callable[[], None] | None = None,
    optimizer: Any = None,
) -> float:
    """Warn about a small gradient scale, raise on a collapsed one, and regrow it.

    Call it after ``scaler.update()`` or ``guard.step()``, on every rank. It reads the device
    once a call. With the two rules that act every 100 batches, you may call it only then.

    Args:
      scaler: A ``GradScaler``. None or a disabled one is left alone.
      batch_idx: The batch's number in its epoch.
      params: The recipe's ``params``, for a more specific error.
      save_bad_model: Called with ``suffix="-first-warning"`` when this scaler first falls
        under 0.01, and with no argument before the error under 1e-5.
      growth: Which of icefall's rules doubles the scale.
        ``"eager"`` (librispeech/zipformer): under 2 every 25 batches, under 8 every 100,
        under 32 every 400. ``"standard"`` (most newer recipes): the last two of those.
        ``"cautious"`` (pruned_transducer_stateless7): under 1 every 100, under 8 every 400.
      on_first_warning: Called after that first save, say to register inf-check hooks. Since
        those slow each step, they are removed once the scale is back at 1.
      optimizer: With ScaledAdam, the error tells from its gradient norms whether the model has run
        away or has only outgrown fp16. That costs no further read of the device.

    Returns:
      The scale as it was found, before any growth; 1.0 without a scaler.

    >>> import torch, unittest.mock
    >>> with unittest.mock.patch("torch.cuda.is_available"):  # or torch turns the scaler off
    ...     scaler = torch.cuda.amp.GradScaler(init_scale=0.5)
    ...     collapsed = torch.cuda.amp.GradScaler(init_scale=2e-6)
    >>> check_grad_scale(scaler, batch_idx=100), scaler.get_scale()  # a low scale is doubled
    (0.5, 1.0)
    >>> def save_bad_model(suffix=""):
    ...     saved.append(f"bad-model{suffix}.pt")
    >>> saved, params = [], {"base_lr": 0.045}
    >>> check_grad_scale(collapsed, 101, params=params, save_bad_model=save_bad_model)
    Traceback (most recent call last):
    icefall_stability.err.GradScaleTooSmallError: grad_scale is too small, exiting: 2e-06
    ...--base-lr 0.04 (now 0.045)...
    >>> saved
    ['bad-model-first-warning.pt', 'bad-model.pt']
    """
    if growth not in _GROWTH:
        raise ValueError(f"growth is {growth!r}; choose one of {', '.join(_GROWTH)}.")
    if scaler is None or not scaler.is_enabled():
        return 1.0
    scale = float(scaler.get_scale())
    interval, doublings = _GROWTH[growth]
    if batch_idx % interval:
        return scale

    norms = _recent_norms(optimizer)
    if not scale >= WARN_BELOW:
        if scaler not in _warned:
            _warned.add(scaler)
            _save(save_bad_model, suffix="-first-warning")
            if on_first_warning is not None:
                _hooks[scaler] = _hooks_registered_by(on_first_warning)
        logging.warning(f"Grad scale is small: {scale}")
    elif _hooks and scale >= _RECOVERED_AT and scaler in _hooks:
        _remove_hooks(_hooks.pop(scaler))
    if not scale >= COLLAPSED_BELOW:
        _save(save_bad_model)
        raise_grad_scale_is_too_small_error(scale, params=params, norm_growth=norm_growth(norms))
    if any(batch_idx % period == 0 and scale < limit for period, limit in doublings):
        set_scale(scaler, scale * 2.0)
    return scale


def set_scale(scaler: Any, scale: float) -> None:
    """Set the scale, also on a scaler that has not scaled a loss yet."""
    if getattr(scaler, "_scale", None) is None:
        scaler.load_state_dict({**scaler.state_dict(), "scale": scale})
    else:
        scaler.update(scale)


def _hooks_registered_by(register: Callable[[], None]) -> range:
    """icefall keeps no handles, but torch numbers all hooks in order."""
    from torch.utils.hooks import RemovableHandle

    first = RemovableHandle.next_id
    register()
    return range(first, RemovableHandle.next_id)


def _remove_hooks(ids: range) -> None:
    """From whichever modules and parameters have them."""
    from torch import nn

    for owner in gc.get_objects():
        if issubclass(type(owner), (nn.Module, nn.Parameter)):
            for name in ("_forward_hooks", "_backward_hooks"):
                hooks = getattr(owner, name, None) or {}
                for key in [key for key in hooks if key in ids]:
                    del hooks[key]


def _recent_norms(optimizer: Any) -> list[float]:
    """ScaledAdam's clipping thresholds: a fixed multiple of its median norm, kept on the host."""
    states = getattr(optimizer, "state", {}).values()
    now = max((state.get("model_norm_threshold", 0.0) for state in states), default=0.0)
    if not now:
        return []
    norms = _norms.setdefault(optimizer, deque(maxlen=NORM_READINGS))
    if not norms or norms[-1] != now:
        norms.append(now)
    return list(norms)


def _save(save_bad_model: Callable[..., None] | None, **suffix: str) -> None:
    if save_bad_model is None:
        return
    try:
        save_bad_model(**suffix)
    except (OSError, RuntimeError) as error:  # a full disk must not hide the diagnosis
        logging.error(f"Could not save the bad model: {error}")
