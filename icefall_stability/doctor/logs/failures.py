"""The records that the guard keeps of a rollback, a change of precision, a cut or a stop."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ...err import InputError, check_version
from ...events import FAILURE_VERSION, name_cuts
from .findings import NOTE, WARNING, Finding
from .text_files import read_json

FP16_LIMIT = 65504.0
_MOST_RECORDS = 10  # the guard keeps fewer
_MODULES_NAMED = 3
_EVENTS = {
    "rollback": "rolled the run back",
    "precision_change": "changed the precision",
    "rate_cut": "cut base_lr",
    "abort": "stopped the run",
}
_KINDS = {
    "range": "A healthy model had outgrown the range of fp16.",
    "runaway": "The model was running away.",
    "accident": "It was an accident, with no growth before it.",
}

Samples = list[tuple[int, float]]


class Growth(NamedTuple):
    module: str
    since_step: int
    before: float
    after: float


@dataclass(frozen=True)
class Failure:
    folder: Path
    step: int
    event: str
    kind: str
    message: str
    first_non_finite: str | None
    cuts: list[str]
    grew: list[Growth]
    activations: dict[str, Samples]
    """Each module's largest output by step, with infinity for an overflow."""
    gradient_shares: dict[str, Samples]

    @property
    def largest(self) -> tuple[str, float] | None:
        """The largest finite output of the last sample that has one, after its module."""
        finite = [
            (step, value, module)
            for module, samples in self.activations.items()
            for step, value in samples
            if 0 < value < math.inf
        ]
        return (max(finite)[2], max(finite)[1]) if finite else None

    def as_json(self) -> dict[str, Any]:
        module, value = self.largest or (None, None)
        return {
            "folder": str(self.folder),
            "step": self.step,
            "event": self.event,
            "kind": self.kind,
            "message": self.message,
            "first_non_finite": self.first_non_finite,
            "cuts": self.cuts,
            "grew": [
                {"module": name, "since_step": step, "from": _plain(before), "to": _plain(after)}
                for name, step, before, after in self.grew
            ],
            "largest_activation": value
            and {"module": module, "value": value, "headroom": _plain(FP16_LIMIT / value)},
        }


def read_failures(exp_dir: Path) -> tuple[list[Failure], list[Path]]:
    """The records, oldest first, and the files that could not be read."""
    paths = (path for path in exp_dir.glob("stability/failures/*/record.json") if path.is_file())
    failures, damaged = [], []
    # A rollback turns the steps back, so only the time orders them.
    for path in sorted(paths, key=lambda path: (path.stat().st_mtime, path))[-_MOST_RECORDS:]:
        try:
            failures.append(_read(path))
        except InputError:
            raise
        except (ValueError, OverflowError, KeyError, TypeError, AttributeError):
            damaged.append(path)
    return failures, damaged


def _read(path: Path) -> Failure:
    record = read_json(path)
    check_version(record["version"], FAILURE_VERSION, str(path))
    history, first = record["history"], record["first_non_finite"]
    steps = [_step(step) for step in history["steps"]]

    def samples(name: str) -> dict[str, Samples]:
        return {
            module: [(step, _size(v)) for step, v in zip(steps, values) if v is not None]
            for module, values in history[name].items()
        }

    return Failure(
        path.parent,
        _step(record["step"]),
        str(record["event"]),
        str(record["kind"]),
        str(record["message"]),
        str(first) if first else None,
        [str(cut) for cut in record["cuts"]],
        [
            Growth(str(g["module"]), _step(g["since_step"]), _size(g["from"]), _size(g["to"]))
            for g in record["grew"]
        ],
        samples("activations"),
        samples("gradient_shares"),
    )


def _step(value: Any) -> int:
    if not 0 <= value < 1e12:
        raise ValueError(f"{value} is no step")
    return int(value)


def _size(value: Any) -> float:
    return float(value) if math.isfinite(float(value)) else math.inf


def _plain(value: float) -> float | str:
    return value if math.isfinite(value) else "inf"


def find_in_failures(failures: list[Failure], damaged: list[Path]) -> Iterator[Finding]:
    if failures:
        *earlier, last = failures
        message = describe(last)
        if earlier:
            listed = ", ".join(f"step {failure.step:,} ({failure.kind})" for failure in earlier)
            message += f" Earlier records: {listed}."
        yield Finding("failure_record", WARNING, message, replay_advice(last))
    for path in damaged:
        yield Finding("unreadable_record", NOTE, f"{path} is damaged, and was passed over.")


def describe(failure: Failure) -> str:
    done = _EVENTS.get(failure.event, f"recorded a {failure.event}")
    said = [f"At step {failure.step:,} the guard {done}.", _KINDS.get(failure.kind, "")]
    if failure.first_non_finite:
        said.append(f"The first non-finite value arose in {failure.first_non_finite}.")
    if grew := [
        f"{g.module} from {_round(g.before)} to {_round(g.after)} since step {g.since_step:,}"
        for g in failure.grew[:_MODULES_NAMED]
    ]:
        said.append(f"Outputs that grew: {'; '.join(grew)}.")
    if failure.largest:
        module, value = failure.largest
        said.append(
            f"The largest finite output was {_round(value)}, in {module}:"
            f" {_round(100 * value / FP16_LIMIT)}% of fp16's limit."
        )
    shares = [(*samples[-1], name) for name, samples in failure.gradient_shares.items() if samples]
    if shares := [share for share in shares if share[1] <= 1]:
        _, share, module = max(shares)
        said.append(f"The largest share of the gradient, {share:.0%}, was in {module}.")
    if failure.cuts:
        said.append(f"The batch had {name_cuts(failure.cuts, _MODULES_NAMED)}.")
    return " ".join(filter(None, said))


def _round(size: float) -> str:
    """
    >>> _round(0.021286), _round(6550.4), _round(3e13)
    ('0.0213', '6,550', '3e+13')
    """
    return f"{size:,.0f}" if 100 <= size < 1e7 else f"{size:.3g}"


def replay_advice(failure: Failure) -> str:
    if not (failure.folder / "replay.pt").is_file():
        return ""
    flag = shlex.join(["--guard-replay", str(failure.folder)])
    return f"To replay that step in fp16, bf16 and fp32, add `{flag}` to the training command."
