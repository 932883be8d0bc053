"""Which kind of collapse a gradient scale had, as far as a stock log tells."""

from __future__ import annotations

import math
from dataclasses import replace
from enum import Enum
from statistics import median

from ...err import rate_key
from ...lr.collapse import FLAT, GROWN, collapsed_at_once, norm_growth
from .crashes import CHECK_DATA
from .findings import DEGRADING, FAILED, Finding
from .series import Reading, Series
from .timeline import Timeline

_SMALL_SCALES = ("scale_collapse", "small_scale")
_LASTING_RISES = ("slow_decay", "loss_jump", "diverged")
_LINES_A_LEVEL, _MOST_LEVELS = 9, 10  # single batches differ by far more than a model drifts
_WORSE = 1.15  # the loss over its best


class Collapse(str, Enum):
    AT_ONCE = "at_once"
    RANGE = "range"
    RUNAWAY = "runaway"
    UNCLEAR = "unclear"


RATE_IS_INNOCENT = (Collapse.AT_ONCE, Collapse.RANGE)

_ADVICE = {
    Collapse.AT_ONCE: "It collapsed at once, at a tiny rate, so the rate is not the cause. Check"
    " that k2 is installed and that the features match the pretrained model, or train in fp32."
    f" {CHECK_DATA}.",
    Collapse.RANGE: "Keep the rate, and go on in fp32 or bf16; the guard makes that change by"
    " itself. If it fails there too, check the data, then lower the rate.",
    Collapse.RUNAWAY: "Go back to before the onset and lower the rate; halve it if icefall's step"
    " of 0.005 is not enough. bf16 or fp32 would only hide this.",
}
_WITHOUT_K2 = (
    "k2 could not be imported, and without it Zipformer's Swoosh activations overflow in fp16."
    " Install k2, or train in fp32."
)


def kind_of_collapse(timeline: Timeline, findings: list[Finding]) -> Collapse | None:
    """None if the scale has not collapsed, and is not collapsing."""
    kinds = {finding.kind for finding in findings if finding.severity in (FAILED, DEGRADING)}
    if kinds.isdisjoint(_SMALL_SCALES):
        return None
    in_fp16 = not timeline.last.params.get("use_bf16")  # which has the range of fp32
    if in_fp16 and "scale_collapse" in kinds and _at_once(timeline):
        return Collapse.AT_ONCE
    series = timeline.since_rollback
    growth, rise = _growth(series), _loss_over_best(series)
    if growth is None or rise is None:
        return Collapse.UNCLEAR
    worse = rise >= _WORSE or not kinds.isdisjoint(_LASTING_RISES)
    if growth >= GROWN:
        return Collapse.RUNAWAY if worse else Collapse.UNCLEAR
    return Collapse.RANGE if in_fp16 and growth <= FLAT and not worse else Collapse.UNCLEAR


def explain_collapse(finding: Finding, kind: Collapse, timeline: Timeline) -> Finding:
    """Give the finding the evidence and the advice that go with its kind."""
    series, advice = timeline.since_rollback, _ADVICE.get(kind, finding.advice)
    if finding.kind in _LASTING_RISES and kind is Collapse.RUNAWAY:
        return replace(finding, advice=advice)
    if finding.kind not in _SMALL_SCALES:
        return finding
    message, evidence = finding.message, finding.evidence
    if kind is Collapse.RUNAWAY:
        message += (
            f" The model ran away: its median gradient norm grew {_growth(series):,.1f}-fold, and"
            " its loss rose."
        )
    elif kind is Collapse.RANGE:
        message += (
            " Neither the loss nor the median gradient norm had risen, which points to a healthy"
            " model that has outgrown the range of fp16."
        )
    elif kind is Collapse.UNCLEAR:
        message += (
            " This log does not tell whether the model ran away or only outgrew its precision."
        )
    if warning := timeline.last.without_k2:
        advice = _WITHOUT_K2 if kind is Collapse.AT_ONCE else f"{_WITHOUT_K2} {advice}"
        evidence = (warning, *evidence)
    return replace(finding, message=message, advice=advice, evidence=evidence)


def _at_once(timeline: Timeline) -> bool:
    params, points = timeline.last.params, timeline.points
    steps = points[-1].step - points[0].step if points else 0
    if timeline.last.without_k2:
        return collapsed_at_once(steps)
    if key := rate_key(params):
        return collapsed_at_once(steps, key, params[key])
    return collapsed_at_once(steps, "lr", max((p.lr or 1.0 for p in points), default=1.0))


def _growth(series: Series) -> float | None:
    return norm_growth([reading.value for reading in _largest_by_line(series.norms)])


def _largest_by_line(norms: list[Reading]) -> list[Reading]:
    """ScaledAdam logs a line for each group of parameters."""
    return list({n.step: n for n in sorted(norms, key=lambda n: (n.step, n.value))}.values())


def _loss_over_best(series: Series) -> float | None:
    """From single batches, since ``tot_loss`` falls once some of them are not finite."""
    losses = [p.loss for p in series.points if p.loss and 0 < p.loss < math.inf]
    size = max(_LINES_A_LEVEL, len(losses) // _MOST_LEVELS)
    levels = [median(losses[end - size : end]) for end in range(len(losses), size - 1, -size)]
    return levels[0] / min(levels) if levels else None
