"""The guard's state, and its form as plain data in ``params["stability"]``."""

from __future__ import annotations

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..err import InputError, check_version
from .history import Trend
from .plan import Setback
from .policy import Tally

VERSION = 1


@dataclass
class Progress:
    """What belongs to the weights: a rollback rewinds it."""

    step: int = 0
    """``batch_idx_train``, or the guard's own count of batches."""
    updates: int = 0
    norms: tuple[tuple[float, ...], ...] = ()
    """Recent :class:`history.Norm`, as plain tuples."""
    usual_norms: Mapping[str, Sequence[float]] = field(default_factory=dict)
    update_norms: tuple[float, ...] = ()
    trend: Trend = field(default_factory=Trend)

    def dump(self) -> dict[str, Any]:
        return {**vars(self), "trend": self.trend._asdict()}

    @classmethod
    def load(cls, data: Mapping[str, Any]) -> Progress:
        fields = _frozen(data)
        return cls(**{**fields, "trend": Trend(**fields["trend"])})


@dataclass
class Ledger:
    """The budget and the back-off: neither a rollback nor a restart rewinds them."""

    asked_lr: float
    """The rate that the user gave."""
    base_lr: float
    """The rate in force."""
    first_lr: float
    """The rate from which the floor is worked out."""
    setbacks: tuple[Setback, ...] = ()
    forgiven: int = 0
    """Rollbacks from before the user lowered the rate, which no longer count to the budget."""
    run: str = field(default_factory=lambda: uuid.uuid4().hex)

    def dump(self) -> dict[str, Any]:
        return {**vars(self), "setbacks": [s._asdict() for s in self.setbacks]}

    @classmethod
    def load(cls, data: Mapping[str, Any]) -> Ledger:
        return cls(**{**data, "setbacks": tuple(Setback(**s) for s in data["setbacks"])})


@dataclass
class State:
    """Everything. Containers are replaced, never changed in place, so a dump can share them."""

    ledger: Ledger
    progress: Progress = field(default_factory=Progress)
    tally: Tally = field(default_factory=Tally)
    snapshots: tuple[int, ...] = ()
    """The count of updates at each."""
    since_rollback: int = 0
    """Updates since the start or the last rollback."""
    warm_up: int = 0
    too_big: tuple[tuple[int, int, int], ...] = ()
    """(rows, longest, step) of pieces that ran out of memory."""
    anchor: float = 1.0
    """The first group's undecayed rate, over ``base_lr``."""
    last_lr: float = 0.0
    """The first group's rate after the last step, over ``base_lr``."""
    had_moments: bool = False
    """The optimizer had state."""

    def dump(self, quarantine: Mapping[str, str]) -> dict[str, Any]:
        return {
            "version": VERSION,
            **vars(self),
            "ledger": self.ledger.dump(),
            "progress": self.progress.dump(),
            "tally": dict(vars(self.tally)),
            "quarantine": quarantine,
        }

    @classmethod
    def load(cls, data: Mapping[str, Any]) -> State:
        if not isinstance(data, Mapping) or "version" not in data:
            raise InputError(
                "This is not a guard's state. Pass checkpoint['stability'] to load_state_dict, "
                "or the whole checkpoint to resume."
            )
        check_version(data["version"], VERSION, "The guard's state")
        try:
            fields = {k: v for k, v in _frozen(data).items() if k not in ("version", "quarantine")}
            fields["ledger"] = Ledger.load(fields["ledger"])
            fields["progress"] = Progress.load(fields["progress"])
            fields["tally"] = Tally(**fields["tally"])
            return cls(**fields)
        except (KeyError, TypeError) as error:
            raise InputError(
                f"The guard's state is damaged ({error!r}). Use an earlier checkpoint, or remove "
                "the 'stability' entry from this one."
            ) from error


def _frozen(value: Any) -> Any:
    """With tuples for lists, which is what a trip through JSON makes of them."""
    if isinstance(value, Mapping):
        return {key: _frozen(item) for key, item in value.items()}
    return tuple(map(_frozen, value)) if isinstance(value, (list, tuple)) else value
