"""How to go on: the flags to give, among those that the run's script is seen to have."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace

from ...err import rate_key
from ...lr.backoff import next_base_lr
from .checkpoints import Checkpoint
from .crashes import CHECK_DATA
from .findings import Finding
from .guard_verdict import Abort
from .timeline import Timeline, checkpoint_epoch, checkpoint_step

_RATE_TOO_HIGH = {"scale_collapse", "small_scale", "slow_decay", "loss_jump", "diverged", "no_gain"}
_TOP_OF_THE_LADDER = 0.05  # icefall lowers ScaledAdam's rate from here in steps of 0.005
_SMALLER_BATCHES = 0.75
_DENSER_SAVES = 1000  # steps
# So few steps at so low a rate cannot move the weights far enough to overflow.
_AT_ONCE_STEPS, _TINY_RATE = 300, 5e-4


def explain_collapse(finding: Finding, timeline: Timeline) -> Finding:
    """A collapse of the scale for which the rate is not to blame gets other advice."""
    if finding.kind != "scale_collapse":
        return finding
    innocent = _rate_is_innocent(timeline)
    if warning := timeline.last.without_k2:
        advice = (
            "k2 could not be imported, and without it Zipformer's Swoosh activations overflow in"
            " fp16. Install k2, or train in fp32."
        )
        advice += "" if innocent else f" {finding.advice}"
        return replace(finding, advice=advice, evidence=(warning, *finding.evidence))
    if not innocent:
        return finding
    advice = (
        "It collapsed at once, at a tiny rate, so the rate is not the cause. Check that k2 is"
        " installed and that the features match the pretrained model, or train in fp32."
        f" {CHECK_DATA}."
    )
    return replace(finding, advice=advice)


def _rate_is_innocent(timeline: Timeline) -> bool:
    params, points = timeline.last.params, timeline.points
    if points and points[-1].step - points[0].step > _AT_ONCE_STEPS:
        return False
    key = rate_key(params)
    rate = params[key] if key else max((point.lr or 1.0 for point in points), default=1.0)
    return bool(timeline.last.without_k2) or rate <= _TINY_RATE


def resume_settings(checkpoint: Checkpoint) -> dict[str, float]:
    """How icefall's scripts go on from this checkpoint. They cannot from one of another name."""
    step, epoch = checkpoint_step(checkpoint.path), checkpoint_epoch(checkpoint.path)
    if step is not None:
        return {"start_batch": step}
    return {} if epoch is None else {"start_epoch": epoch + 1}


def changed_settings(
    timeline: Timeline, kinds: set[str], abort: Abort | None, unsaved_onset: int
) -> dict[str, float]:
    """What to change against these kinds of trouble.

    Args:
      unsaved_onset: The step at which trouble began, if no checkpoint is older; otherwise 0.
    """
    params, settings = timeline.last.params, {}
    key = rate_key(params)
    if abort:
        settings = {key or "base_lr": abort.rate} if abort.rate else {}
    elif "scale_collapse" in kinds and _rate_is_innocent(timeline):
        settings["use_fp16"] = 0
    elif key and kinds & _RATE_TOO_HIGH:
        in_force = [e.value["base_lr"] for e in timeline.incidents if e.value.get("base_lr")]
        rate = min([params[key], *in_force])
        settings[key] = (next_base_lr(rate) if rate <= _TOP_OF_THE_LADDER else None) or rate / 2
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
