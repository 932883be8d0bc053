"""Bring the guard's state and its ledger from an earlier stored version to the present one."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .data.quarantine import Entry


def migrate(state: Mapping[str, Any]) -> Mapping[str, Any]:
    if state["version"] == 1:
        state = _from_version_1(state)
    if state["version"] == 2:
        state = _from_version_2(state)
    # States of every version may hold this count, which no rule uses.
    counts = {key: value for key, value in state["counts"].items() if key != "clean_steps"}
    return {**state, "counts": counts}


def migrate_ledger(ledger: Mapping[str, Any]) -> dict[str, Any]:
    """From version 1 or 2, which are alike."""
    kept = {key: ledger[key] for key in ("run", "asked_lr", "base_lr", "forgiven")}
    return {**kept, "rollbacks": ledger["setbacks"]}


def _from_version_1(old: Mapping[str, Any]) -> dict[str, Any]:
    """It had a trend of the loss in place of audits, and knew snapshots by their updates alone."""
    progress, trend = old["progress"], old["progress"]["trend"]
    lr, skipped = old["last_lr"] * old["ledger"]["base_lr"], progress["step"] - progress["updates"]
    return {
        **old,
        "version": 2,
        "progress": {**progress, "health": {"highest_loss": abs(trend["start"])}},
        "rates": _picked(old, "anchor", "last_lr", "had_moments"),
        "snapshots": [{"updates": n, "step": n + skipped, "lr": lr} for n in old["snapshots"]],
        "best": max((n for n in old["snapshots"] if n <= trend["good_until"]), default=0),
        "suspicion": None,
        "precision": {},
    }


def _from_version_2(old: Mapping[str, Any]) -> dict[str, Any]:
    """It had no reference, so one is drawn anew, and the running means begin again."""
    progress, rates, precision = old["progress"], old["rates"], old["precision"]
    unchanged = (
        *("best", "last_audit", "was_suspect", "make_up", "launch", "since_rollback", "warm_up"),
        *("too_big", "retries", "epoch_began_at"),
    )
    return {
        **_picked(old, *unchanged),
        "version": 3,
        "ledger": migrate_ledger(old["ledger"]),
        "progress": {
            **_picked(progress, "step", "updates", "update_norms"),
            "norms": [norm for norm, _, _ in progress["norms"]],
            "alarms": {
                "loss": {"highest_mean": progress["health"]["highest_loss"]},
                "norm": {},
                "buffers": {},
            },
        },
        "counts": old["tally"],
        "rates": {
            "first_group_lr_ratio": rates["anchor"],
            "last_lr_ratio": rates["last_lr"],
            "has_moments": rates["had_moments"],
        },
        "quarantine": {
            cut_id: Entry.from_comment(comment)._asdict()
            for cut_id, comment in old["quarantine"].items()
        },
        "snapshots": [_picked(s, "updates", "step", "lr", "file") for s in old["snapshots"]],
        "suspicion": old["suspicion"] and _picked(old["suspicion"], "since", "spent"),
        "precision": _picked(precision, "bf16", "fp32_blocks"),
        "overflows": {
            "steps": precision.get("overflows", ()),
            "bf16_would_do": precision.get("bf16_would_do", False),
            "blocks": precision.get("guilty", ()),
        },
        "first_epoch": 0 if old.get("counts_from_zero") else None,
    }


def _picked(data: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Those that are there. The others get their defaults."""
    return {key: data[key] for key in keys if key in data}
