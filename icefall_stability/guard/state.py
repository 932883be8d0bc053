"""The guard's state as plain data, as it is stored in ``params["stability"]``.

The keys are written out, in the order of each type's fields, so that names in the code can change.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ..err import InputError, check_version
from ..events import Cause
from .policy.health import Health
from .policy.quarantine import Quarantine
from .policy.state import (
    FailureCounts,
    Launch,
    MakeUp,
    Precision,
    Progress,
    Rates,
    RollbackHistory,
    RollbackRecord,
    Snapshot,
    State,
    Suspicion,
)

VERSION = 2

_KEYS: dict[type, list[str]] = {
    State: (
        "ledger progress tally rates quarantine snapshots best last_audit suspicion was_suspect "
        "make_up precision since_rollback warm_up too_big retries dev_mark dev_rose "
        "counts_from_zero epoch_began_at launch"
    ).split(),
    RollbackHistory: "run asked_lr base_lr first_lr setbacks forgiven".split(),
    RollbackRecord: "failed_at returned_to lasted cause base_lr".split(),
    Progress: "step updates norms update_norms surge health".split(),
    Health: (
        "batches recent loss scatter loss_mark highest_loss norm norm_mark lowest_norm "
        "highest_norm buffers deaf_for harmless_jump alarm has_fallen"
    ).split(),
    FailureCounts: (
        "clean_steps failures spikes_in_a_row errors_in_a_row idle_in_a_row bad_cuts seen_cuts "
        "bad_steps outage"
    ).split(),
    Rates: "anchor last_lr had_moments".split(),
    Snapshot: "updates step lr loss file".split(),
    Suspicion: "since sudden loss_before spent worst".split(),
    MakeUp: "lost owed epochs_ahead epoch passes drawn".split(),
    Launch: "settings began".split(),
    Precision: "bf16 fp32_blocks overflows bf16_would_do guilty".split(),
}


def dump(state: State) -> dict[str, Any]:
    """It shares the state's containers, which are never changed in place."""
    return _dump(
        state,
        version=VERSION,
        ledger=dump_history(state.history),
        progress=_dump(state.progress, health=_dump(state.progress.health)),
        tally=_dump(state.counts),
        rates=_dump(state.rates),
        quarantine=state.quarantine.notes,
        snapshots=[_dump(snapshot) for snapshot in state.snapshots],
        suspicion=state.suspicion and _dump(state.suspicion),
        make_up=_dump(state.make_up),
        precision=_dump(state.precision),
        launch=_dump(state.launch),
    )


def load(data: Mapping[str, Any]) -> State:
    if not isinstance(data, Mapping) or "version" not in data:
        raise InputError(
            "This is not a guard's state. Pass checkpoint['stability'] to load_state_dict, "
            "or the whole checkpoint to resume."
        )
    check_version(data["version"], VERSION, "The guard's state")
    try:
        data = _from_version_1(data) if data["version"] == 1 else data
        progress = data["progress"]
        return _load(
            State,
            data,
            ledger=load_history(data["ledger"]),
            progress=_load(
                Progress,
                progress,
                health=_load(Health, {"has_fallen": False, **progress["health"]}),
            ),
            tally=_load(FailureCounts, data["tally"]),
            rates=_load(Rates, data["rates"]),
            quarantine=Quarantine.of(data["quarantine"]),
            snapshots=tuple(_load(Snapshot, snapshot) for snapshot in data["snapshots"]),
            suspicion=data["suspicion"] and _load(Suspicion, data["suspicion"]),
            make_up=_load(MakeUp, data["make_up"]),
            precision=_load(Precision, data["precision"]),
            launch=_load(Launch, data["launch"]),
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


def _from_version_1(old: Mapping[str, Any]) -> dict[str, Any]:
    """It had a trend of the loss in place of audits, and knew snapshots by their updates alone."""
    new, progress = dump(State(load_history(old["ledger"]))), old["progress"]
    trend, health = progress["trend"], Health()
    for (norm, frames, _), loss in zip(progress["norms"][::-1], trend["recent"][::-1]):
        health = health.after(loss, norm / frames, math.inf, deaf=False)
    health = health._replace(
        highest_loss=max(health.highest_loss, abs(trend["start"])), alarm=False
    )
    lr, skipped = old["last_lr"] * old["ledger"]["base_lr"], progress["step"] - progress["updates"]
    return {
        **new,
        **old,
        "progress": {**progress, "surge": (), "health": _dump(health)},
        "tally": {**old["tally"], "outage": 0},
        "rates": old,
        "snapshots": [_dump(Snapshot(n, n + skipped, lr)) for n in old["snapshots"]],
        "best": max((n for n in old["snapshots"] if n <= trend["good_until"]), default=0),
        "last_audit": progress["updates"],
    }


def _dump(value: tuple[Any, ...], **nested: Any) -> dict[str, Any]:
    return dict(zip(_KEYS[type(value)], value), **nested)


def _load(kind: type, data: Mapping[str, Any], **nested: Any) -> Any:
    return kind(*(nested[key] if key in nested else _frozen(data[key]) for key in _KEYS[kind]))


def _frozen(value: Any) -> Any:
    """With tuples for lists, which is what a trip through JSON makes of them."""
    return tuple(map(_frozen, value)) if isinstance(value, (list, tuple)) else value
