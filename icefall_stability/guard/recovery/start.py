"""From the guard's construction to its first step: a new run, or a saved one taken up again."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ... import events
from ...checkpoint.folder import newest_first
from ...checkpoint.io import first_usable
from ...err import InputError
from ..compute.optimizer import Optimizer
from ..compute.schedule import Schedule
from ..data.quarantine import FILENAME, QuarantineFile
from ..feed import Feed
from ..run import Run
from ..state import Launch, State
from ..update import Updater
from . import earlier_run, ledger_file
from .monitor import Monitor
from .restore import Restorer
from .snapshots import Snapshots


class Start:
    """All ranks must call each method together."""

    def __init__(
        self,
        *,
        run: Run,
        optimizer: Optimizer,
        schedule: Schedule,
        updater: Updater,
        restorer: Restorer,
        snapshots: Snapshots,
        monitor: Monitor,
        feed: Feed,
    ) -> None:
        self._run = run
        self._optimizer = optimizer
        self._schedule = schedule
        self._updater = updater
        self._restorer = restorer
        self._snapshots = snapshots
        self._monitor = monitor
        self._feed = feed
        self._asked_lr = run.state.ledger.asked_lr
        """The rate that this process was started with."""
        self._settings = run.params.settings()
        self._why_anew = ""
        self._resumed = self._claimed = False
        self.began_at: int | None = None
        """The step, once training has begun."""
        self._rollbacks_on_disk = 0

    def load(self, stored: Mapping[str, Any] | None) -> None:
        run = self._run
        if stored:
            saved = State.from_dict(stored)
            self._choose_rate(saved)
            saved.quarantine, entries = run.state.quarantine, saved.quarantine.entries
            saved.quarantine.replace({**entries, **saved.quarantine.entries})
            run.state = saved
            self.read_quarantine()
            self._optimizer.drop_held()
            self.began_at, self._resumed, self._updater.just_resumed = None, True, True
            self._rollbacks_on_disk = len(saved.ledger.rollbacks)
        self._enforce_rate()

    def resume(self, checkpoint: Mapping[str, Any]) -> None:
        run = self._run
        if checkpoint.get("stability"):
            self.load(checkpoint["stability"])
        else:
            self._resumed = True
            self._measure_first_group(checkpoint)
            self._enforce_rate()
        if lacking := self._schedule.lacking(checkpoint):
            run.emit(events.PartsMissing(run.state.progress.step, parts=lacking))
            run.state.rates.has_moments = False  # one warning will do

    def obey_start_batch(self) -> None:
        """Where the script has the flag, and has loaded nothing."""
        params = self._run.params.values
        path = self._run.exp_dir / f"checkpoint-{params.get('start_batch')}.pt"
        ignored = "start_epoch" in params and not params.get("batch_idx_train")
        if ignored and params.get("start_batch") and self._run.ranks.on_rank_zero(path.is_file):
            self._go_on_from([path])

    def resume_unfinished(self) -> bool:
        run = self._run
        if run.config.watch_only or run.config.replay:
            return False
        launch = run.ranks.on_rank_zero(lambda: Launch(self._settings, time.time()))
        found = run.ranks.on_rank_zero(lambda: earlier_run.unfinished(run.exp_dir, launch))
        paths, self._why_anew = found
        if paths and run.config.auto_resume:
            self._go_on_from(paths)
            return True
        run.state.launch = launch
        return False

    def claim_exp_dir(self, in_step: bool = False) -> None:
        """Before the first event. A run that starts anew is told of an earlier one."""
        run, claimed, self._claimed = self._run, self._claimed, True
        counter = run.params.values.get("batch_idx_train", 0)
        if claimed or self._resumed or counter > in_step or run.ranks.rank:
            return
        has_checkpoints = bool(newest_first(run.exp_dir))
        if earlier_run.make_room(run.folder) or has_checkpoints:
            run.emit(events.ExpDirUsed(0, str(run.exp_dir), self._why_anew, has_checkpoints))

    def begin(self, in_step: bool = False) -> None:
        """Before the first step, by when the script has restored all that it will."""
        if self.began_at is not None:
            return
        run, state = self._run, self._run.state
        self.claim_exp_dir(in_step)
        if not self._resumed:
            self._measure_first_group({})
        self._enforce_rate()
        self._optimizer.zero_grad()
        if counter := run.params.values.get("batch_idx_train"):
            state.progress.step = counter - in_step
        if not state.lr:
            state.rates.last_lr_ratio = self._schedule.rates(state.ledger.base_lr).last_lr_ratio
        snapshot_gone = run.ranks.on_rank_zero(self._snapshots.newest_is_gone)
        run.emit(events.Running(state.progress.step))
        if snapshot_gone:
            self._monitor.take_snapshot(audit=None, is_best=not state.best_losses.reference)
        self.began_at = state.progress.step

    def read_quarantine(self) -> None:
        """The file wins over the stored state, since the user may have edited it."""
        run, quarantine = self._run, self._run.state.quarantine
        if not run.config.watch_only:
            file = QuarantineFile(run.folder / FILENAME)
            quarantine.replace(run.ranks.on_rank_zero(lambda: file.read(quarantine.entries)))
            quarantine.file = file if run.ranks.rank == 0 else None

    def write_ledger(self) -> None:
        """This waits for the step after a rollback, so that a loop which saves a checkpoint right
        after one replays exactly if it is killed before that."""
        ledger = self._run.state.ledger
        if len(ledger.rollbacks) > self._rollbacks_on_disk:
            ledger_file.write(self._run)
        self._rollbacks_on_disk = len(ledger.rollbacks)

    def _go_on_from(self, paths: Sequence[Path]) -> None:
        """Do with the first usable one what icefall's scripts do for ``--start-batch``."""
        run, content = self._run, {}
        run.ranks.on_rank_zero(lambda: content.update(first_usable(paths)))
        checkpoint = self._restorer.spread(content)
        name = checkpoint["filename"]
        try:
            unknown = self._restorer.load(checkpoint)
            problem = unknown and f"it has {unknown[0]}"
        except RuntimeError as error:
            problem = events.one_line(str(error))
        if problem:
            raise InputError(
                f"{name} is of another model: {problem}. Give another --exp-dir, or"
                " --guard-auto-resume 0 to start anew in this one."
            )
        ends_epoch = Path(name).match("epoch-*")
        run.params.go_on_from(checkpoint, ends_epoch)
        self.resume(checkpoint)
        self._feed.start_at = None if ends_epoch else checkpoint.get("sampler")
        epoch = run.params.values.get("start_epoch")
        run.emit(events.GoingOn(run.state.progress.step, checkpoint=name, epoch=epoch))

    def _choose_rate(self, saved: State) -> None:
        """A rate that the guard has lowered stays in force, unless a still lower one is asked."""
        run, asked, saved_lr = self._run, self._asked_lr, saved.ledger.base_lr
        on_disk = run.ranks.on_rank_zero(lambda: ledger_file.read(run.folder))
        ledger = saved.ledger
        if on_disk and on_disk.run == ledger.run and on_disk.changes > ledger.changes:
            ledger = saved.ledger = on_disk  # the guard acted after this checkpoint was saved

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
                    rollbacks=len(ledger.rollbacks),
                )
            )
        if (bare_lr := self._schedule.bare_lr()) is not None:  # right, even if annealed by hand
            saved.rates.first_group_lr_ratio = bare_lr / saved_lr

    def _measure_first_group(self, checkpoint: Mapping[str, Any]) -> None:
        """Where no state of ours gives the first group's share of ``base_lr``."""
        key = self._run.params.lr_key
        ratio = self._schedule.first_group_lr_ratio(self._asked_lr, checkpoint, key)
        self._run.state.rates.first_group_lr_ratio = ratio

    def _enforce_rate(self) -> None:
        """Make the optimizer and the scheduler obey the rate in force. It is safe to repeat."""
        run, schedule, asked = self._run, self._schedule, self._asked_lr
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
            run.emit(events.RateKept(step, base_lr=ledger.base_lr, asked_lr=asked, rollbacks=0))
        for found in (in_optimizer, in_scheduler):
            if not (math.isclose(found, ledger.base_lr) or math.isclose(found, asked)):
                run.emit(events.RateOverridden(step, base_lr=ledger.base_lr, saved_lr=found))
                break
        schedule.enforce(ledger.base_lr, in_optimizer, in_scheduler)
