"""The numbers in icefall's messages, in the forms that its recipes have used."""

from __future__ import annotations

import math
import re
from functools import lru_cache
from sys import intern
from typing import Any, NamedTuple

_NUMBER = r"(-?(?:\d+\.?\d*(?:e[-+]?\d+)?|nan|inf))"
_TERM = re.compile(rf"\b(\w+)={_NUMBER}(?=[,\s\]]|$)")
_NOT_A_LOSS = re.compile(
    r"(?i)^(?!.*loss).*(?:acc|correct|count|utt_|frames|tokens|num_|top\d|scale)"
)
_MAIN_TERMS = ("loss", "generator_loss", "tot_loss")  # a GAN has several: take its generator's
_GLOBAL_BATCH = re.compile(r"global_batch_idx:\s*(\d{1,12}),")
_BATCH = re.compile(r"Epoch\s*(\d{1,9}),\s*batch\s*(\d{1,12}),")
_BRACKETS = re.compile(r"\b(\w*)loss\[([^\[\]]*)\]")
_OLD_BATCH = re.compile(rf"batch\s*avg\s*loss:?\s*{_NUMBER},.*?total\s*avg\s*loss:?\s*{_NUMBER},")
_VALIDATION = re.compile(
    r"(?:Validation\s*on\s*(.{1,100}?):\s*)?Epoch\s*\d+,\s*(?:\w+:\s*\d+,\s*)*valid"
)
_OLD_VALIDATION = re.compile(rf"valid\s*loss:?\s*{_NUMBER},")
_LR = re.compile(r"lr(?:_g)?:\s*(\d\.\d+e[-+]\d\d|\d\.\d+(?=,))")
_SCALE = re.compile(r"grad_scale:\s*(\d+\.?\d*(?:e[-+]\d\d)?)")
_NORM = re.compile(rf"grad_norm:\s*{_NUMBER}")
_QUARTILES = re.compile(r"grad-norm\s*quartiles\s*(?:\d\.\d+e[-+]\d\d\s*){2}(\d\.\d+e[-+]\d\d)")
_SMALL_SCALE = re.compile(rf"Grad\s*scale\s*is\s*small:\s*{_NUMBER}")
_INCIDENT = re.compile(r"Stability\s*guard:\s*(\w+?)\s*at\s*step\s*(\d{1,12}):\s*")
_BACK_TO = re.compile(r"Back\s*to\s*step\s*(\d{1,12}),")
_RATES = re.compile(rf"base_lr\s*{_NUMBER}\s*->\s*{_NUMBER}(?:,|\.(?!\d))")
_PARAM = re.compile(r"""["'](\w+)["']:\s*(?:(\d{1,12}\.?\d*(?:e-\d+)?)|([^\s,}]+))""")
_TOKEN_FILE = re.compile(r"""["'](bpe_model|tokens|lang_dir)["']:\s*(?:\w+\()?["']([^"']+)""")
_INF_CHECK = re.compile(r"The\s*sum\s*of\s*(\S+)\.(output|grad|param_grad)\S*\s*is\s*not\s*finite")
_UNSET = ("None", "null", "False", "false", "''", '""')


class Losses(NamedTuple):
    total: float | None
    terms: dict[str, float]
    """The parts of which the total is a weighted sum, if they are logged."""


class Batch(NamedTuple):
    epoch: int
    batch: int
    loss: float | None
    running: Losses
    """icefall's ``tot_loss``."""
    lr: float | None
    scale: float | None
    norm: float | None
    global_batch: float | None


def parse_batch(message: str) -> Batch | None:
    """None if it is not a batch line, or is cut off before its loss.

    >>> parse_batch("Epoch 0, batch 10, batch avg loss 1.2000, total avg loss: 1.4000, ")[:4]
    (0, 10, 1.2, Losses(total=1.4, terms={}))
    """
    head = _BATCH.match(message)
    if not head:
        return None
    brackets = _BRACKETS.findall(message)
    if brackets:
        # A script that keeps no running mean is judged by its batches.
        running = next((text for name, text in brackets if name == "tot_"), brackets[-1][1])
        loss, totals = _losses(brackets[0][1]).total, _losses(running)
        if len(brackets) == 1 and "lr:" not in message:
            totals = Losses(None, {})  # the line is cut off
    elif old := _OLD_BATCH.search(message):
        loss, totals = float(old[1]), Losses(float(old[2]), {})
    else:
        return None
    tail = message[message.rfind("frames") + 1 :]
    lr, scale, norm = _number(_LR, tail), _number(_SCALE, tail), _number(_NORM, tail)
    return Batch(
        int(head[1]), int(head[2]), loss, totals, lr, scale, norm, _number(_GLOBAL_BATCH, message)
    )


def parse_validation(message: str) -> tuple[str, Losses] | None:
    """The dev set's name, which only fine-tuning scripts give, and its losses.

    icefall leaves the loss out if every batch was non-finite: that is NaN.

    >>> parse_validation("Validation on giga: Epoch 2, validation: loss=0.5, acc=0.9, over 7")
    ('giga', Losses(total=0.5, terms={}))
    """
    head = _VALIDATION.match(message)
    if not head:
        return None
    name = head[1] or ""
    terms, over, _ = message[head.end() :].partition("over")
    if not over:
        old = _number(_OLD_VALIDATION, message)
        return None if old is None else (name, Losses(old, {}))
    losses = _losses(terms)
    return name, Losses(math.nan, {}) if losses.total is None else losses


def parse_median_norm(message: str) -> float | None:
    """The median from ScaledAdam's line of quartiles."""
    return _number(_QUARTILES, message)


def parse_small_scale(message: str) -> float | None:
    scale = _number(_SMALL_SCALE, message)
    return scale if scale is not None and 0 <= scale < 0.01 else None  # any other was cut off


def parse_params(message: str) -> dict[str, float]:
    """Every setting, from a dict or from JSON: its number, or else 1 if it is set and 0 if not.

    >>> parse_params("{'base_lr': 0.04, 'exp_dir': PosixPath('exp'), 'finetune_ckpt': None}")
    {'base_lr': 0.04, 'exp_dir': 1.0, 'finetune_ckpt': 0.0}
    """
    return {
        key: float(number or word not in _UNSET) for key, number, word in _PARAM.findall(message)
    }


def parse_token_files(message: str) -> dict[str, str]:
    """The settings that say which tokens a script uses.

    >>> parse_token_files("{'lang_dir': PosixPath('data/lang_char'), 'tokens': None}")
    {'lang_dir': 'data/lang_char'}
    """
    return dict(_TOKEN_FILE.findall(message))


def parse_inf_check(message: str) -> tuple[str, str] | None:
    """The module or parameter that ``--inf-check`` names, and which of its values is not finite.

    >>> parse_inf_check("The sum of module.encoder.layers.1.output[0] is not finite")
    ('encoder.layers.1', 'output')
    """
    found = _INF_CHECK.search(message)
    if not found:
        return None
    return found[1].removeprefix("module."), "output" if found[2] == "output" else "gradient"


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
    if incident["kind"] == "would":  # its words are those of a remedy that was not applied
        return incident
    if back := _BACK_TO.search(message):
        incident["to_step"] = int(back[1])
    if rates := _RATES.search(message):
        incident.update(base_lr_before=float(rates[1]), base_lr=float(rates[2]))
    return incident


def _losses(text: str) -> Losses:
    """
    >>> _losses("loss=3, ctc=1, att=5, acc=0.4, ")
    Losses(total=3.0, terms={'ctc': 1.0, 'att': 5.0})
    """
    terms = {intern(name): float(value) for name, value in _TERM.findall(text) if _is_loss(name)}
    named = [name for name in terms if "loss" in name]
    main = next((name for name in (*_MAIN_TERMS, *named) if name in terms), None)
    total = terms.pop(main) if main else None
    # One number beside the total, not even called a loss, is no breakdown of it.
    return Losses(total, terms if len(terms) > 1 or len(named) > 1 else {})


@lru_cache(maxsize=256)
def _is_loss(name: str) -> bool:
    return not _NOT_A_LOSS.match(name)


def _number(pattern: re.Pattern[str], text: str) -> float | None:
    match = pattern.search(text)
    return float(match[1]) if match else None
