"""The guard's state as plain data, as it is stored in ``params["stability"]``.

The keys are written out, in the order of each type's fields, so that names in the code can change.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..err import InputError, check_version
from ..events import Cause
from .policy.health import Trend
from .policy.quarantine import Quarantine
from .policy.state import FailureCounts, Progress, Rates, RollbackHistory, RollbackRecord, State

VERSION = 1

_KEYS: dict[type, list[str]] = {
    RollbackRecord: "failed_at returned_to lasted cause base_lr".split(),
    RollbackHistory: "run asked_lr base_lr first_lr setbacks forgiven".split(),
    Progress: "step updates norms usual_norms update_norms trend".split(),
    Trend: "start recent slow best good_until jump warned doubts".split(),
    FailureCounts: (
        "clean_steps failures spikes_in_a_row errors_in_a_row idle_in_a_row bad_cuts seen_cuts "
        "bad_steps"
    ).split(),
    Rates: "anchor last_lr had_moments".split(),
}


def dump(state: State) -> dict[str, Any]:
    """It shares the state's containers, which are never changed in place."""
    return {
        "version": VERSION,
        "ledger": dump_history(state.history),
        "progress": _dump(state.progress, trend=_dump(state.progress.trend)),
        "tally": _dump(state.counts),
        **_dump(state.rates),
        "quarantine": state.quarantine.notes,
        "snapshots": state.snapshots,
        "since_rollback": state.since_rollback,
        "warm_up": state.warm_up,
        "too_big": state.too_big,
    }


def load(data: Mapping[str, Any]) -> State:
    if not isinstance(data, Mapping) or "version" not in data:
        raise InputError(
            "This is not a guard's state. Pass checkpoint['stability'] to load_state_dict, "
            "or the whole checkpoint to resume."
        )
    check_version(data["version"], VERSION, "The guard's state")
    try:
        return State(
            history=load_history(data["ledger"]),
            progress=_load(
                Progress, data["progress"], trend=_load(Trend, data["progress"]["trend"])
            ),
            counts=_load(FailureCounts, data["tally"]),
            rates=_load(Rates, data),
            quarantine=Quarantine.of(data["quarantine"]),
            snapshots=tuple(data["snapshots"]),
            since_rollback=data["since_rollback"],
            warm_up=data["warm_up"],
            too_big=_frozen(data["too_big"]),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The guard's state is damaged ({error!r}). Use an earlier checkpoint, or remove "
            "the 'stability' entry from this one."
        ) from error


def dump_history(history: RollbackHistory) -> dict[str, Any]:
    return _dump(history, setbacks=[_dump(r, cause=r.cause.value) for r in history.rollbacks])


def load_history(data: Mapping[str, Any]) -> RollbackHistory:
    records = (_load(RollbackRecord, r, cause=Cause(r["cause"])) for r in data["setbacks"])
    return _load(RollbackHistory, data, setbacks=tuple(records))


def _dump(value: tuple[Any, ...], **nested: Any) -> dict[str, Any]:
    return dict(zip(_KEYS[type(value)], value), **nested)


def _load(kind: type, data: Mapping[str, Any], **nested: Any) -> Any:
    return kind(*(nested[key] if key in nested else _frozen(data[key]) for key in _KEYS[kind]))


def _frozen(value: Any) -> Any:
    """With tuples for lists, which is what a trip through JSON makes of them."""
    return tuple(map(_frozen, value)) if isinstance(value, (list, tuple)) else value
