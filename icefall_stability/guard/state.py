"""What the guard remembers, and its stored form in ``params["stability"]``.

Each field is stored under its own name, so renaming one needs a migration. The containers are
tuples, and are replaced rather than changed, so that the stored form can share them.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..err import InputError, check_version
from .compute.schedule import Rates
from .data.quarantine import Entry, Quarantine
from .migration import migrate
from .rules.alarms import Alarms, Signal
from .rules.blame import FailureCounts
from .rules.comparison import Losses
from .rules.damage import Suspicion
from .rules.dev_loss import DevLoss
from .rules.ledger import Ledger, Rollback
from .rules.make_up import MakeUp
from .rules.overflow import Overflows, Precision
from .rules.retention import Snapshot
from .rules.screening import Screening

VERSION = 3


@dataclass
class Progress:
    """What belongs to the weights. A rollback rewinds it."""

    step: int = 0
    """``batch_idx_train``, or the guard's own count of batches."""
    updates: int = 0
    norms: tuple[float, ...] = ()
    """The gradient norms of recent batches, for the spike rule."""
    update_norms: tuple[float, ...] = ()
    """Those of recent updates, for ``clip_running``."""
    alarms: Alarms = field(default_factory=Alarms)


@dataclass
class ReferenceKeys:
    """Which batches the reference holds. Only rank 0's are kept up."""

    members: tuple[int, ...] = ()
    candidates: tuple[int, ...] = ()
    offered: int = 0
    """The number of batches so far, which is also the last one's key."""


@dataclass(frozen=True)
class Launch:
    """The command that this run belongs to, if it may go on by itself."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    began: float = 0.0
    """When that command first started, in seconds since 1970."""
    earlier: tuple[Mapping[str, Any], ...] = ()
    """The settings of the commands before it in this exp dir."""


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
    best_losses: Losses = field(default_factory=Losses)
    """Its losses when it was taken, which serve if its file is lost."""
    snapshot_is_due: bool = False
    calm_since: int = 0
    """The count of updates at the last failure."""
    reference: ReferenceKeys = field(default_factory=ReferenceKeys)
    last_audit: int = 0
    suspicion: Suspicion | None = None
    was_suspect: bool = False
    """Whether an audit has found these weights damaged, since the last cut of the rate."""
    screening: Screening = field(default_factory=Screening)
    forgotten: float = 1.0
    """The factor by which new corpora have raised the loss on the reference."""
    dev_losses: tuple[DevLoss, ...] = ()
    """This rank's, for each dev set."""
    verdict_at: int | None = None
    """The step at which the weights have passed the last audit of a run."""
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
    first_epoch: int | None = None
    """0 or 1, once it is known from which the script counts its epochs."""
    epoch_began_at: int = 0
    """The step at which this epoch began. The cuts that were blamed by then are on probation."""
    epoch_batches: int = 0
    """Batches that the script has been given in the loader's own pass of this epoch."""
    epoch_is_over: bool = False
    """That pass has ended."""
    signature: str = ""
    """A checksum of the trained parameters' shapes, by which another model or stage is known."""
    launch: Launch = field(default_factory=Launch)

    @property
    def lr(self) -> float:
        """The first group's rate now."""
        return self.rates.last_lr_ratio * self.ledger.base_lr

    @property
    def best_snapshot(self) -> Snapshot | None:
        return next((s for s in self.snapshots if s.updates == self.best), None)

    @property
    def is_damaged(self) -> bool:
        """Whether the last audit has found the weights worse than the best."""
        return self.suspicion is not None and self.suspicion.spent > 0

    def knows_place(self, epoch: int | None) -> bool:
        """Whether a restart can go on within the script's epoch, since ``Guard.batches`` has
        counted its batches. A script with no epochs has no place to lose."""
        return epoch is None or self.make_up.epoch is not None

    def rewind_to(self, then: State) -> None:
        """Forget what belongs to the steps since a snapshot, whose own state that is."""
        updates = then.progress.updates
        self.progress = then.progress
        self.progress.alarms.raised = False
        self.snapshots = tuple(s for s in self.snapshots if s.updates <= updates)
        if self.best > updates:  # an earlier best that is lost still judges, by its losses
            self.best, self.best_losses = updates, Losses()
        self.dev_losses, self.was_suspect = then.dev_losses, then.was_suspect
        self.reference.candidates = ()
        self.last_audit, self.since_rollback, self.verdict_at = updates, 0, None
        self.counts, self.suspicion, self.snapshot_is_due = FailureCounts(), None, False

    def as_dict(self) -> dict[str, Any]:
        """Plain data. This runs in every step, for which ``dataclasses.asdict`` is too slow."""
        data = {**vars(self), "version": VERSION, "quarantine": self.quarantine.stored}
        for name in _PARTS:
            data[name] = data[name] and vars(data[name]).copy()
        for name in _LISTS:
            data[name] = list(map(dict, map(vars, data[name])))
        data["ledger"] = ledger_as_dict(self.ledger)
        alarms = vars(self.progress.alarms).copy()
        for name in _SIGNALS:
            alarms[name] = vars(alarms[name]).copy()
        data["progress"] = {**vars(self.progress), "alarms": alarms}
        return data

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


_PARTS: dict[str, Any] = {
    "counts": FailureCounts,
    "rates": Rates,
    "best_losses": Losses,
    "reference": ReferenceKeys,
    "suspicion": Suspicion,
    "screening": Screening,
    "make_up": MakeUp,
    "precision": Precision,
    "overflows": Overflows,
    "launch": Launch,
}
"""The state's fields that are dataclasses of plain values."""
_LISTS: dict[str, Any] = {"snapshots": Snapshot, "dev_losses": DevLoss}
_SIGNALS = ("loss", "norm", "buffers")


def ledger_as_dict(ledger: Ledger) -> dict[str, Any]:
    return {**vars(ledger), "rollbacks": list(map(dict, map(vars, ledger.rollbacks)))}


def ledger_from(data: Mapping[str, Any]) -> Ledger:
    return Ledger(**{**data, "rollbacks": tuple(Rollback(**r) for r in data["rollbacks"])})


def _state_from(data: dict[str, Any]) -> State:
    """A field that a migration has left out gets its default."""
    del data["version"]
    for name, kind in _PARTS.items():
        if data.get(name) is not None:
            data[name] = kind(**data[name])
    for name, kind in _LISTS.items():
        data[name] = tuple(kind(**item) for item in data.get(name, ()))
    alarms = data["progress"]["alarms"]
    signals = {name: Signal(**alarms[name]) for name in _SIGNALS}
    data["progress"] = Progress(**{**data["progress"], "alarms": Alarms(**{**alarms, **signals})})
    data["ledger"] = ledger_from(data["ledger"])
    entries, data["quarantine"] = data["quarantine"], Quarantine()
    data["quarantine"].replace({name: Entry(**entry) for name, entry in entries.items()})
    return State(**data)


def _with_tuples(value: Any) -> Any:
    """A copy with tuples for lists, which is what a trip through JSON makes of them."""
    if isinstance(value, Mapping):
        return {key: _with_tuples(item) for key, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, (list, tuple)) else value
