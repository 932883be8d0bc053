"""How to go on: the flags to give, among those that the run's script is seen to have."""

from __future__ import annotations

from collections.abc import Container, Mapping

from ...err import rate_key
from ...lr.backoff import advised_base_lr
from .checkpoints import Checkpoint
from .collapse import RATE_IS_INNOCENT, Collapse
from .guard_verdict import Abort
from .timeline import Timeline, checkpoint_epoch, checkpoint_step

_RATE_TOO_HIGH = {"scale_collapse", "small_scale", "slow_decay", "loss_jump", "diverged", "no_gain"}
_SMALLER_BATCHES = 0.75
_DENSER_SAVES = 1000  # steps


def resume_settings(checkpoint: Checkpoint) -> dict[str, float]:
    """How icefall's scripts go on from this checkpoint. They cannot from one of another name."""
    step, epoch = checkpoint_step(checkpoint.path), checkpoint_epoch(checkpoint.path)
    if step is not None:
        return {"start_batch": step}
    return {} if epoch is None else {"start_epoch": epoch + 1}


def changed_settings(
    timeline: Timeline,
    kinds: set[str],
    abort: Abort | None,
    collapse: Collapse | None,
    unsaved_onset: int,
) -> dict[str, float]:
    """What to change against these kinds of trouble.

    Args:
      unsaved_onset: The step at which trouble began, if no checkpoint is older; otherwise 0.
    """
    params, settings = timeline.last.params, {}
    key = rate_key(params)
    if abort:
        settings = {key or "base_lr": abort.rate} if abort.rate else {}
    elif collapse in RATE_IS_INNOCENT:
        settings["use_fp16"] = 0
    elif key and kinds & _RATE_TOO_HIGH:
        in_force = [e.value["base_lr"] for e in timeline.incidents if e.value.get("base_lr")]
        settings[key] = advised_base_lr(min([params[key], *in_force]))
    if "out_of_memory" in kinds and params.get("max_duration"):
        settings["max_duration"] = max(1, int(params["max_duration"] * _SMALLER_BATCHES))
    if 2 * _DENSER_SAVES <= unsaved_onset < params.get("save_every_n", 0):
        settings["save_every_n"] = _DENSER_SAVES  # so that next time there is one
    return settings


def as_flags(settings: Mapping[str, float], known: Container[str]) -> list[str]:
    """
    >>> as_flags({"start_batch": 4000, "base_lr": 0.04}, known={"base_lr", "start_epoch"})
    ['--base-lr', '0.04']
    """
    return [
        word
        for key, value in settings.items()
        if key in known
        for word in ("--" + key.replace("_", "-"), f"{value:.12g}")
    ]
