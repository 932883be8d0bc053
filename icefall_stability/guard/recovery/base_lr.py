"""Which ``base_lr`` is in force after a restart, and making the optimizer and scheduler obey it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from ... import events
from ..compute.schedule import Schedule
from ..run import Run
from ..state import State


class BaseLr:
    def __init__(self, run: Run, schedule: Schedule) -> None:
        self._run = run
        self._schedule = schedule
        self._asked = run.state.ledger.asked_lr
        """The rate that this process was started with."""

    def choose(self, saved: State, saved_lr: float) -> None:
        """A rate that the guard has lowered stays in force, unless a still lower one is asked for.

        Args:
          saved_lr: The rate of the checkpoint. The state's ledger may be a later one.
        """
        run, ledger, asked = self._run, saved.ledger, self._asked
        read_off_optimizer = math.isclose(asked, saved_lr) and not run.params.lr_key
        is_new = not (math.isclose(asked, ledger.base_lr) or read_off_optimizer)
        if is_new and (asked < ledger.base_lr or ledger.base_lr >= ledger.asked_lr):
            ledger.asked_lr = ledger.base_lr = asked
            ledger.forgiven = len(ledger.rollbacks)
        if ledger.base_lr < asked:
            run.emit(
                events.RateKept(
                    saved.progress.step,
                    base_lr=ledger.base_lr,
                    asked_lr=ledger.asked_lr,
                    by_the_guard=True,
                )
            )
        if (bare_lr := self._schedule.bare_lr()) is not None:  # right, even if annealed by hand
            saved.rates.first_group_lr_ratio = bare_lr / saved_lr

    def measure_first_group(self, checkpoint: Mapping[str, Any]) -> None:
        """Where no state of ours gives the first group's share of ``base_lr``."""
        key = self._run.params.lr_key
        ratio = self._schedule.first_group_lr_ratio(self._asked, checkpoint, key)
        self._run.state.rates.first_group_lr_ratio = ratio

    def enforce(self) -> None:
        """Bring the optimizer and the scheduler to the rate in force. It is safe to repeat."""
        run, schedule, asked = self._run, self._schedule, self._asked
        ledger, step = run.state.ledger, run.state.progress.step
        ratio = run.state.rates.first_group_lr_ratio
        if not ratio or run.config.watch_only:  # a first group at rate 0 gives nothing to measure
            return
        in_optimizer = schedule.undecayed() / ratio
        in_scheduler = schedule.undecayed_in_scheduler() / ratio
        ruling = in_scheduler if schedule.eden else in_optimizer
        is_lower = 0 < ruling < ledger.base_lr and not math.isclose(ruling, ledger.base_lr)
        if is_lower and ledger.base_lr == ledger.asked_lr:
            # Never raise a rate that the script itself would have left low.
            ledger.asked_lr = ledger.base_lr = float(f"{ruling:.12g}")
            run.emit(
                events.RateKept(step, base_lr=ledger.base_lr, asked_lr=asked, by_the_guard=False)
            )
        for found in (in_optimizer, in_scheduler):
            if not (math.isclose(found, ledger.base_lr) or math.isclose(found, asked)):
                run.emit(events.RateOverridden(step, base_lr=ledger.base_lr, saved_lr=found))
                break
        schedule.enforce(ledger.base_lr, in_optimizer, in_scheduler)
