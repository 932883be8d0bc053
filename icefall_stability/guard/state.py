"""What the guard remembers, and its stored form in ``params["stability"]``.

Each field is stored under its own name, so renaming one needs a migration. The containers are
tuples, and are replaced rather than changed, so that the stored form can share them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..err import InputError, check_version
from .compute.schedule import Rates
from .data.quarantine import Entry, Quarantine
from .migration import migrate
from .rules.blame import FailureCounts
from .rules.damage import Suspicion
from .rules.health import Health
from .rules.ledger import Ledger, Rollback
from .rules.make_up import MakeUp
from .rules.overflow import Overflows, Precision
from .rules.retention import Snapshot

VERSION = 3


@dataclass
class Progress:
    """What belongs to the weights. A rollback rewinds it."""

    step: int = 0
    """``batch_idx_train``, or the guard's own count of batches."""
    updates: int = 0
    norms: tuple[tuple[float, ...], ...] = ()
    """Of recent batches: the gradient norm, the frames, and the frames per cut."""
    update_norms: tuple[float, ...] = ()
    """The gradient norms of recent updates, for ``clip_running``."""
    surge: tuple[int, ...] = ()
    """From and until which update the level of the norms is taken on trust."""
    health: Health = Health()


@dataclass(frozen=True)
class Launch:
    """The command that this run belongs to, if it may go on by itself."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    began: float = 0.0
    """When that command first started, in seconds since 1970."""


@dataclass
class State:
    ledger: Ledger
    progress: Progress = field(default_factory=Progress)
    counts: FailureCounts = field(default_factory=FailureCounts)
    rates: Rates = field(default_factory=Rates)
    quarantine: Quarantine = field(default_factory=Quarantine)
    snapshots: tuple[Snapshot, ...] = ()
    best: int = 0
    """The count of updates of the snapshot that has done best in the audits."""
    last_audit: int = 0
    suspicion: Suspicion | None = None
    was_suspect: bool = False
    """Since the start, or the last rollback to a lower rate."""
    make_up: MakeUp = field(default_factory=MakeUp)
    precision: Precision = field(default_factory=Precision)
    overflows: Overflows = field(default_factory=Overflows)
    since_rollback: int = 0
    """Updates since the start or the last rollback."""
    warm_up: int = 0
    """Updates over which a lowered rate rises after that rollback."""
    too_big: tuple[tuple[int, int, int], ...] = ()
    """(cuts, longest cut, step) of pieces that ran out of memory."""
    retries: tuple[int, ...] = ()
    """The number of passing faults of each rank."""
    dev_mark: float = math.inf
    """This rank's lowest validation loss since that last rose."""
    counts_from_zero: bool = False
    """The script has had an epoch 0, so its last is ``num_epochs - 1``."""
    epoch_began_at: int = 0
    """The step at which this epoch began. The cuts that were blamed by then are on probation."""
    launch: Launch = field(default_factory=Launch)

    @property
    def lr(self) -> float:
        """The first group's rate now."""
        return self.rates.last_lr_ratio * self.ledger.base_lr

    def as_dict(self) -> dict[str, Any]:
        """Plain data. This runs in every step, for which ``dataclasses.asdict`` is too slow."""
        return {
            **vars(self),
            "version": VERSION,
            "ledger": ledger_as_dict(self.ledger),
            "progress": {**vars(self.progress), "health": self.progress.health._asdict()},
            "counts": dict(vars(self.counts)),
            "rates": dict(vars(self.rates)),
            "quarantine": self.quarantine.stored,
            "snapshots": [dict(vars(snapshot)) for snapshot in self.snapshots],
            "suspicion": self.suspicion and dict(vars(self.suspicion)),
            "make_up": dict(vars(self.make_up)),
            "precision": dict(vars(self.precision)),
            "overflows": dict(vars(self.overflows)),
            "launch": dict(vars(self.launch)),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> State:
        """The state in the stored form of any version so far."""
        if not isinstance(data, Mapping) or "version" not in data:
            raise InputError(
                "This is not a guard's state. Pass checkpoint['stability'] to load_state_dict, "
                "or the whole checkpoint to resume."
            )
        check_version(data["version"], VERSION, "The guard's state")
        try:
            return _state_from(_with_tuples(migrate(data)))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"The guard's state is damaged ({error!r}). Use an earlier checkpoint, or remove "
                "the 'stability' entry from this one."
            ) from error


def ledger_as_dict(ledger: Ledger) -> dict[str, Any]:
    return {**vars(ledger), "rollbacks": [dict(vars(rollback)) for rollback in ledger.rollbacks]}


def ledger_from(data: Mapping[str, Any]) -> Ledger:
    return Ledger(**{**data, "rollbacks": tuple(Rollback(**r) for r in data["rollbacks"])})


def _state_from(data: dict[str, Any]) -> State:
    del data["version"]
    quarantine, progress = Quarantine(), data["progress"]
    quarantine.replace({name: Entry(**entry) for name, entry in data["quarantine"].items()})
    data.update(
        ledger=ledger_from(data["ledger"]),
        progress=Progress(**{**progress, "health": Health(**progress["health"])}),
        counts=FailureCounts(**data["counts"]),
        rates=Rates(**data["rates"]),
        quarantine=quarantine,
        snapshots=tuple(Snapshot(**snapshot) for snapshot in data["snapshots"]),
        suspicion=data["suspicion"] and Suspicion(**data["suspicion"]),
        make_up=MakeUp(**data["make_up"]),
        precision=Precision(**data["precision"]),
        overflows=Overflows(**data["overflows"]),
        launch=Launch(**data["launch"]),
    )
    return State(**data)


def _with_tuples(value: Any) -> Any:
    """A copy with tuples for lists, which is what a trip through JSON makes of them."""
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, (list, tuple)) else value
