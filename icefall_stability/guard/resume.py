"""Take up a run again: its state, its quarantine and its rate, with warnings for what is off."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import Any

from .quarantine import FILENAME, read_notes
from .run import Run
from .state import State

_JUMP = 1.5


def load_quarantine(run: Run, saved: Mapping[str, str]) -> None:
    """The file wins, since the user may have edited it. All ranks must call."""
    notes = run.ranks.from_leader(lambda: read_notes(run.store.folder / FILENAME))
    run.quarantine.adopt(saved if notes is None else notes)


def load_state(run: Run, data: Mapping[str, Any]) -> None:
    """Load a guard's state, and settle which rate is in force. All ranks must call."""
    state = run.state = State.load(data)
    load_quarantine(run, {**data.get("quarantine", {}), **run.quarantine.notes})
    saved_lr = state.ledger.base_lr
    on_disk = run.ranks.from_leader(run.store.read_ledger)
    same_run = on_disk is not None and on_disk.run == state.ledger.run
    if on_disk and same_run and len(on_disk.setbacks) > len(state.ledger.setbacks):
        state.ledger = on_disk  # it rolled back after this checkpoint was saved

    ledger, asked = state.ledger, run.asked_lr
    backed_off = ledger.base_lr < ledger.asked_lr
    if math.isclose(asked, ledger.base_lr) or math.isclose(asked, saved_lr) and not run.rate_key:
        pass  # nothing new is asked: this may just be the restored optimizer's rate
    elif asked < ledger.base_lr or not backed_off:
        ledger.asked_lr = ledger.base_lr = ledger.first_lr = asked
        ledger.forgiven = len(ledger.setbacks)
    if ledger.base_lr < asked:
        logging.warning(
            f"Stability guard: base_lr {ledger.base_lr:g} stays in force, backed off from "
            f"{ledger.asked_lr:g} in {len(ledger.setbacks)} rollback(s). A lower one would win."
        )

    if run.rates.is_bare() and run.rates.optimizer.state:
        # A restored optimizer without a schedule: its rate is right, also if annealed by hand.
        state.anchor = run.rates.undecayed() / saved_lr


def enforce_rate(run: Run) -> None:
    """Make the optimizer and the scheduler obey the ledger. Safe to repeat."""
    ledger, anchor = run.state.ledger, run.state.anchor
    if not anchor:  # the first group is frozen at a rate of zero: there is nothing to measure
        return
    found = run.rates.found(anchor)
    ruling = found[1] if run.rates.eden else found[0]
    if ledger.base_lr == ledger.asked_lr and 0 < ruling < ledger.base_lr * (1 - 1e-9):
        # Never raise a rate that the script itself would have left low.
        ledger.asked_lr = ledger.base_lr = ledger.first_lr = float(f"{ruling:.12g}")
        logging.warning(
            f"Stability guard: the checkpoint's base_lr {ruling:g} stays in force, "
            f"not {run.asked_lr:g}."
        )
    run.rates.enforce(ledger.base_lr, anchor)
    old = [
        r for r in found if not (math.isclose(r, ledger.base_lr) or math.isclose(r, run.asked_lr))
    ]
    if old:
        message = (
            f"base_lr {ledger.base_lr:g} is in force, in place of the checkpoint's {old[0]:g}."
        )
        run.record("resume", message, base_lr=ledger.base_lr)


def check_parts(run: Run, checkpoint: Mapping[str, Any]) -> None:
    """Warn of a checkpoint that cannot restore the optimizer or the schedule."""
    missing = [
        key
        for key, part in (("optimizer", run.rates.optimizer), ("scheduler", run.rates.scheduler))
        if part is not None and not checkpoint.get(key)
    ]
    # icefall's load_checkpoint takes out what it has loaded.
    if "optimizer" not in checkpoint and run.rates.optimizer.state:
        return
    if missing:
        run.state.had_moments = False
        run.record(
            "resume",
            f"THE CHECKPOINT HAS NO {' AND NO '.join(missing).upper()} STATE. Training goes on "
            "with a fresh one, so the rate or the size of the updates will jump and the loss may "
            "rise. Resume from a full checkpoint if there is one.",
        )


def check_first_update(run: Run) -> None:
    """Just before the first update after a load, compare with how things were left."""
    state = run.state
    if state.had_moments and not run.rates.optimizer.state:
        run.record(
            "resume",
            "THE OPTIMIZER'S STATE WAS NOT RESTORED, so the loss may rise. Call "
            "optimizer.load_state_dict(checkpoint['optimizer']) before training.",
        )
    before, now = state.last_lr * state.ledger.base_lr, run.rates.current()
    if before > 0 and not before / _JUMP <= now <= before * _JUMP:
        run.record(
            "resume",
            f"THE LEARNING RATE JUMPED ON LOAD, from {before:.3g} to {now:.3g}. Restore the "
            "scheduler's state and batch_idx_train, unless this is what you meant.",
        )
