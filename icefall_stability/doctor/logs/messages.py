"""The numbers in icefall's messages, in the forms that its recipes have used."""

from __future__ import annotations

import math
import re
from typing import Any, NamedTuple

_NUMBER = r"(-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"
_TERM = re.compile(rf"\b(\w*loss)={_NUMBER}(?=[,\s\]]|$)")
_BATCH = re.compile(r"Epoch\s*(\d{1,9}),\s*batch\s*(\d{1,12}),")
_BRACKETS = re.compile(r"\b(\w*)loss\[([^\]]*)\]")
_OLD_BATCH = re.compile(rf"batch\s*avg\s*loss:?\s*{_NUMBER},.*?total\s*avg\s*loss:?\s*{_NUMBER},")
_VALIDATION = re.compile(r"Epoch\s*\d+,\s*valid")
_OLD_VALIDATION = re.compile(rf"valid\s*loss:?\s*{_NUMBER},")
_LR = re.compile(r"lr(?:_g)?:\s*(\d\.\d+e[-+]\d\d|\d\.\d+(?=,))")
_SCALE = re.compile(r"grad_scale:\s*(\d+\.?\d*(?:e[-+]\d\d)?)")
_NORM = re.compile(rf"grad_norm:\s*{_NUMBER}")
_QUARTILES = re.compile(r"grad-norm\s*quartiles\s*(?:\d\.\d+e[-+]\d\d\s*){2}(\d\.\d+e[-+]\d\d)")
_SMALL_SCALE = re.compile(rf"Grad\s*scale\s*is\s*small:\s*{_NUMBER}")
_INCIDENT = re.compile(r"Stability\s*guard:\s*(\w+?)\s*at\s*step\s*(\d+):\s*")
_ROLLBACK = re.compile(rf"Back\s*to\s*step\s*(\d+),\s*base_lr\s*{_NUMBER}\s*->\s*{_NUMBER},")
_PARAMS = re.compile(
    r"""["'](base_lr|initial_lr|max_duration|start_batch|log_interval|model_warm_step"""
    r"""|save_every_n)["']:\s*(\d{1,12}\.?\d*(?:e-\d+)?)"""
)


class Batch(NamedTuple):
    epoch: int
    batch: int
    loss: float | None
    totals: dict[str, float]
    lr: float | None
    scale: float | None
    norm: float | None


def parse_batch(message: str) -> Batch | None:
    """None if it is not a batch line, or is cut off before its loss.

    >>> parse_batch("Epoch 0, batch 10, batch avg loss 1.2000, total avg loss: 1.4000, ")[:4]
    (0, 10, 1.2, {'loss': 1.4})
    """
    head = _BATCH.match(message)
    if not head:
        return None
    brackets = _BRACKETS.findall(message)
    if brackets:
        loss = main_term(_terms(brackets[0][1]))
        totals = _terms(next((text for name, text in brackets if name == "tot_"), ""))
    elif old := _OLD_BATCH.search(message):
        loss, totals = float(old[1]), {"loss": float(old[2])}
    else:
        return None
    tail = message[message.rfind("frames") + 1 :]
    scale = _number(_SCALE, tail) or None  # 0.0 is what is left of a line cut off in 0.0625
    lr, norm = _number(_LR, tail), _number(_NORM, tail)
    return Batch(int(head[1]), int(head[2]), loss, totals, lr, scale, norm)


def parse_validation(message: str) -> float | None:
    """The validation loss. icefall leaves it out if every batch was non-finite: that is NaN."""
    if not _VALIDATION.match(message):
        return None
    terms, over, _ = message.partition("over")
    if not over:
        return _number(_OLD_VALIDATION, message)
    loss = main_term(_terms(terms))
    return math.nan if loss is None else loss


def parse_median_norm(message: str) -> float | None:
    """The median from ScaledAdam's line of quartiles."""
    return _number(_QUARTILES, message)


def parse_small_scale(message: str) -> float | None:
    scale = _number(_SMALL_SCALE, message)
    return scale if scale and scale < 0.01 else None  # any other was cut off


def parse_params(message: str) -> dict[str, float]:
    """The settings that the advice needs, from a dict or from JSON.

    >>> parse_params("{'base_lr': 0.04, 'exp_dir': PosixPath('zipformer/exp')}")
    {'base_lr': 0.04}
    """
    return {key: float(number) for key, number in _PARAMS.findall(message)}


def parse_incident(message: str) -> dict[str, Any] | None:
    """One of the guard's warnings, with as much of its record as the words tell.

    >>> said = "Stability guard: rollback at step 9: NaN. Back to step 5, base_lr 0.4 -> 0.2, with"
    >>> parse_incident(said)
    {'kind': 'rollback', 'step': 9, 'message': ..., 'to_step': 5, 'base_lr_before': 0.4, ...}
    """
    head = _INCIDENT.match(message)
    if not head:
        return None
    incident = {"kind": head[1], "step": int(head[2]), "message": message[head.end() :][:500]}
    if back := _ROLLBACK.search(message):
        incident.update(to_step=int(back[1]), base_lr_before=float(back[2]), base_lr=float(back[3]))
    return incident


def main_term(terms: dict[str, float]) -> float | None:
    """The loss that is optimised. A GAN has several; take its generator's."""
    for name in ("loss", "generator_loss", "tot_loss"):
        if name in terms:
            return terms[name]
    return next(iter(terms.values()), None)


def _terms(text: str) -> dict[str, float]:
    return {name: float(value) for name, value in _TERM.findall(text)}


def _number(pattern: re.Pattern[str], text: str) -> float | None:
    match = pattern.search(text)
    return float(match[1]) if match else None
