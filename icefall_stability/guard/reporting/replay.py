"""Run a recorded step again in each precision, and say where they part."""

from __future__ import annotations

import math
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...checkpoint.io import load_checkpoint
from ...err import InputError, check_version
from ...events import FAILURE_VERSION, name_cuts, one_line
from ..compute.forward import Forward, LossFn
from ..compute.precision import has_bf16
from ..data.batch import CutBatch, describe
from ..rules.overflow import Precision
from . import activations
from .records import REPLAY

_APART = 0.25
"""Relative difference of a largest activation, far above bf16's rounding."""


class _Outcome(NamedTuple):
    summary: str
    outputs: list[tuple[str, float]]
    bad_gradient: str | None = None
    raised: bool = False


def load(folder: str) -> Mapping[str, Any]:
    """A record's weights, batch and generators. It is unpickled, so it must be your own."""
    path = Path(folder) if Path(folder).name == REPLAY else Path(folder, REPLAY)
    if not path.is_file():
        raise InputError(
            f"There is no {path}. Give --guard-replay one of the folders in"
            " <exp-dir>/stability/failures."
        )
    record = load_checkpoint(path)
    check_version(record.get("version"), FAILURE_VERSION, str(path))
    if not record["batch"]:
        raise InputError(f"{path} has no batch, since that could not be pickled.")
    return record


def replay(record: Mapping[str, Any], forward: Forward, loss_fn: LossFn) -> str:
    """The report. The model is left with the record's weights."""
    try:
        forward.model.load_state_dict(record["model"])
    except RuntimeError as error:
        raise InputError(
            f"The record is of another model; give the flags of its run. {one_line(str(error))}"
        ) from None
    batch = CutBatch(pickle.loads(record["batch"]))
    forward.buffers.mark()
    forward.buffers.generators = record["generators"]
    casts_itself = forward.uses_half and forward.amp_dtype is None
    outcomes = {}
    for name, dtype in (("fp32", None), ("bf16", torch.bfloat16), ("fp16", torch.float16)):
        if name != "bf16" or has_bf16(forward.device):
            forward.amp_dtype = None if casts_itself else dtype
            forward.precision = Precision(bf16=name == "bf16")
            outcomes[name] = _run(forward, batch, loss_fn, fp32=dtype is None)
    lines = [f"Replay of step {record['step']}, on {name_cuts(record['cuts'])}:"]
    lines += [f"  {name}: {outcome.summary}" for name, outcome in outcomes.items()]
    exact = outcomes.pop("fp32")
    broken = next((name for name, value in exact.outputs if not math.isfinite(value)), None)
    if broken is not None:
        lines.append(f"Even fp32 is not finite, from {broken or 'the model'} on.")
    else:
        lines += [_parting(name, outcome, exact) for name, outcome in outcomes.items()]
    return "\n".join(lines)


def _run(forward: Forward, batch: CutBatch, loss_fn: LossFn, fp32: bool) -> _Outcome:
    forward.undo()
    with activations.measuring(forward.model) as found:
        result = forward.run(batch, range(len(batch)), loss_fn, backward=True, fp32=fp32)
    values = activations.read([value for _, value in found], forward.device)
    outputs = [(name, value) for (name, _), value in zip(found, values)]
    if result.error is not None:
        return _Outcome(f"raised {one_line(describe(result.error))}", outputs, raised=True)
    loss, norm = forward.measure(result).tolist()[:2]
    summary = f"loss {loss:.6g}, gradient norm {norm:.4g}"
    if finite := [pair for pair in outputs if math.isfinite(pair[1])]:
        module, largest = max(finite, key=lambda pair: pair[1])
        summary += f", largest finite activation {largest:.4g} in {module or 'the model'}"
    return _Outcome(summary, outputs, forward.first_bad_gradient())


def _parting(name: str, outcome: _Outcome, exact: _Outcome) -> str:
    for (module, value), (same, wanted) in zip(outcome.outputs, exact.outputs):
        if module == same and not math.isclose(value, wanted, rel_tol=_APART):
            return (
                f"{name} parts from fp32 at {module or 'the model'}: its largest output is "
                f"{value:.4g}, against {wanted:.4g}."
            )
    if outcome.raised or exact.raised:
        return f"{name} cannot be compared with fp32 to the end."
    if outcome.bad_gradient and not exact.bad_gradient:
        return f"{name} parts from fp32 after the last module, at {outcome.bad_gradient}."
    return f"{name} agrees with fp32 at each of the {len(outcome.outputs)} modules' outputs."
