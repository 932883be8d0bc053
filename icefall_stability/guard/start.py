"""From the guard's construction to its first step: a new run, or a saved one taken up again."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import events
from ..checkpoint.folder import newest_first
from ..distributed import RankGroup
from . import state as stored
from .act.optimization import Optimization
from .act.restarts import Restarts
from .act.schedules import Schedule
from .act.snapshots import Snapshots
from .control import Control
from .feed import Feed
from .job import restart
from .policy import observations as seen
from .policy.state import Launch
from .quarantine import QuarantineFile
from .script import Script


class Start:
    """All ranks must call each method together."""

    def __init__(
        self,
        control: Control,
        ranks: RankGroup,
        script: Script,
        schedule: Schedule,
        optimization: Optimization,
        snapshots: Snapshots,
        restarts: Restarts,
        quarantine_file: QuarantineFile,
        feed: Feed,
    ) -> None:
        self._control, self._ranks, self._script = control, ranks, script
        self._schedule, self._optimization = schedule, optimization
        self._snapshots, self._restarts = snapshots, restarts
        self._quarantine_file, self._feed = quarantine_file, feed
        self._settings = script.settings()
        self._why_anew = ""
        self._resumed = self._claimed = False
        self.began_at: int | None = None
        """The step, once training has begun."""
        self._rollbacks_on_disk = 0

    def load(self, state: Mapping[str, Any] | None) -> None:
        if state:
            saved = stored.load(state)
            on_disk = self._ranks.on_rank_zero(self._snapshots.read_history)
            self._control.settle(seen.Loaded(saved, on_disk, self._schedule.bare_lr()))
            self.read_quarantine()
            self._optimization.drop_held()
            self.began_at, self._resumed = None, True
            self._rollbacks_on_disk = len(self._control.state.history.rollbacks)
        self._control.settle(self._schedule.found(None))

    def resume(self, checkpoint: Mapping[str, Any]) -> None:
        if checkpoint.get("stability"):
            self.load(checkpoint["stability"])
        else:
            self._resumed = True
            self._control.settle(self._schedule.found(self._stock_lr_ratio(checkpoint)))
        if lacking := self._schedule.lacking(checkpoint):
            self._control.settle(seen.PartsLacking(lacking))

    def obey_start_batch(self) -> None:
        """Where the script has the flag, and has loaded nothing."""
        params = self._script.params
        path = self._snapshots.exp_dir / f"checkpoint-{params.get('start_batch')}.pt"
        ignored = "start_epoch" in params and not params.get("batch_idx_train")
        if ignored and params.get("start_batch") and self._ranks.on_rank_zero(path.is_file):
            self._go_on_from([path])

    def resume_unfinished(self) -> bool:
        config, exp_dir = self._control.setup.config, self._snapshots.exp_dir
        if config.watch_only or config.replay:
            return False
        launch = self._ranks.on_rank_zero(lambda: Launch(self._settings, time.time()))
        found = self._ranks.on_rank_zero(lambda: restart.unfinished(exp_dir, launch))
        paths, self._why_anew = found
        if paths and config.auto_resume:
            self._go_on_from(paths)
            return True
        self._control.settle(seen.Launched(launch))
        return False

    def claim_exp_dir(self, in_step: bool = False) -> None:
        """Before the first event. A run that starts anew is told of an earlier one."""
        claimed, self._claimed = self._claimed, True
        counter = self._script.params.get("batch_idx_train", 0)
        if claimed or self._resumed or counter > in_step or self._ranks.rank:
            return
        exp_dir = self._snapshots.exp_dir
        has_checkpoints = bool(newest_first(exp_dir))
        if restart.make_room(self._snapshots.folder) or has_checkpoints:
            self._control.tell(events.ExpDirUsed(0, str(exp_dir), self._why_anew, has_checkpoints))

    def begin(self, in_step: bool = False) -> None:
        """Before the first step, by when the script has restored all that it will."""
        if self.began_at is not None:
            return
        control, schedule = self._control, self._schedule
        self.claim_exp_dir(in_step)
        control.settle(schedule.found(None if self._resumed else self._stock_lr_ratio({})))
        self._optimization.zero_grad()
        counter = self._script.params.get("batch_idx_train")
        gone = self._ranks.on_rank_zero(lambda: self._snapshots.newest_is_gone(control.state))
        step = counter - in_step if counter else None
        control.settle(seen.Began(step, gone, schedule.rates(1.0).last_lr_ratio))
        self.began_at = control.state.progress.step

    def read_quarantine(self) -> None:
        known = self._control.state.quarantine.notes
        notes = self._ranks.on_rank_zero(lambda: self._quarantine_file.read(known))
        self._control.settle(seen.QuarantineRead(notes))

    def write_history(self) -> None:
        """For the next start. This waits for the step after a rollback, so that a loop which saves
        a checkpoint right after one replays exactly if it is killed before that."""
        history = self._control.state.history
        if len(history.rollbacks) > self._rollbacks_on_disk and self._ranks.rank == 0:
            self._snapshots.write_history(history)
        self._rollbacks_on_disk = len(history.rollbacks)

    def _go_on_from(self, paths: Sequence[Path]) -> None:
        checkpoint = self._restarts.load(paths)
        self.resume(checkpoint)
        name, epoch = checkpoint["filename"], self._script.params.get("start_epoch")
        self._feed.start_at = None if Path(name).match("epoch-*") else checkpoint.get("sampler")
        self._control.tell(events.GoingOn(self._control.state.progress.step, name, epoch))

    def _stock_lr_ratio(self, checkpoint: Mapping[str, Any]) -> float:
        asked_lr, key = self._control.setup.asked_lr, self._script.lr_key
        return self._schedule.first_group_lr_ratio(asked_lr, checkpoint, key)
