"""From the guard's construction to its first step: a new run, or a saved one taken up again."""

from __future__ import annotations

import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ... import events
from ...checkpoint.io import first_usable
from ...err import InputError
from ..compute.optimizer import Optimizer
from ..compute.schedule import Schedule
from ..data.quarantine import FILENAME, QuarantineFile
from ..feed import Feed
from ..rules.ledger import Ledger
from ..run import Run
from ..state import Progress, State
from ..update import Updater
from . import commands, exp_dir, ledger_file
from .base_lr import BaseLr
from .choice import Choice, choose
from .monitor import Monitor
from .named_files import NamedFiles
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
        self._base_lr = BaseLr(run, schedule)
        self._settings = commands.plain_settings(run.params.values)
        self.named_files = NamedFiles(run.exp_dir, self._settings)
        self._loaded_step: int | None = None
        """The step of the checkpoint that has been loaded, if any has."""
        self._unloaded: dict[str, Any] = {}
        """What that checkpoint has for the optimizer, until the script is seen to have used it."""
        self._kept_in: Path | None = None
        """The folder for an earlier run's files."""
        self._has_claimed = False
        self.is_finished = False
        """The run had finished before this process began."""
        self.began_at: int | None = None
        """The step, once training has begun."""
        self._rollbacks_on_disk = 0

    def load(self, stored: Mapping[str, Any] | None) -> None:
        run = self._run
        if stored:
            saved = State.from_dict(stored)
            saved_lr = saved.ledger.base_lr
            self._adopt_later_ledger(saved)
            self._base_lr.choose(saved, saved_lr)
            saved.quarantine, entries = run.state.quarantine, saved.quarantine.entries
            saved.quarantine.replace({**entries, **saved.quarantine.entries})
            run.state = saved
            self.read_quarantine()
            self._optimizer.drop_held()
            self.began_at, self._loaded_step = None, saved.progress.step
            self._updater.just_resumed = True
            self._rollbacks_on_disk = len(saved.ledger.rollbacks)
        self._base_lr.enforce()

    def resume(self, checkpoint: Mapping[str, Any]) -> None:
        """Take up a checkpoint whose weights have been loaded."""
        run = self._run
        if checkpoint.get("stability"):
            self.load(checkpoint["stability"])
        else:
            self._loaded_step = checkpoint.get("batch_idx_train", 0)
            self._base_lr.measure_first_group(checkpoint)
            self._base_lr.enforce()
        self._feed.go_on_at(checkpoint.get("sampler"), by_the_guard=False)
        self._unloaded = {
            k: checkpoint.get(k) for k in ("optimizer", "scheduler", "batch_idx_train")
        }
        if (lacking := self._schedule.lacking(checkpoint)) and not self.is_finished:
            run.emit(events.PartsMissing(run.state.progress.step, parts=lacking))
            run.state.rates.has_moments = False  # one warning will do

    def obey_start_batch(self) -> None:
        """Where the script has the flag, and has loaded nothing."""
        params = self._run.params.values
        path = self._run.exp_dir / f"checkpoint-{params.get('start_batch')}.pt"
        ignored = "start_epoch" in params and not params.get("batch_idx_train")
        if ignored and params.get("start_batch") and self._run.ranks.on_rank_zero(path.is_file):
            self._go_on_from(Choice(self._run.state.launch, paths=[path]))

    def resume_unfinished(self) -> bool:
        run = self._run
        if run.config.watch_only or run.config.replay:
            return False
        named_step = self._loaded_step
        if named_step is None:  # the script may have loaded a checkpoint without saying so
            named_step = run.params.values.get("batch_idx_train") or None
        choice = run.ranks.on_rank_zero(
            lambda: choose(
                run.exp_dir,
                commands.identify(self._settings),
                params=run.params,
                config=run.config,
                named_step=named_step,
            )
        )
        if choice.paths:
            self._go_on_from(choice)
        elif choice.is_same_command and self._loaded_step is None:
            self._keep_lowered_rate()
        if not self.is_finished:
            run.state.launch = choice.launch
            epoch = run.params.values.get("start_epoch")
            self._claim(epoch, in_step=False, is_new_command=not choice.is_same_command)
        return bool(choice.paths)

    def keep_earlier_records(self) -> None:
        """Before the first event, where a script starts anew without ``resume_unfinished``."""
        run = self._run
        is_fresh = self._loaded_step is None and run.params.values.get("batch_idx_train", 0) <= 1
        if is_fresh and not (self._has_claimed or self._kept_in):
            self._kept_in = exp_dir.folder_for_earlier_run(run.exp_dir)
            if run.ranks.rank == 0:
                exp_dir.keep_records(run.folder, self._kept_in)

    def begin(self, in_step: bool = False) -> None:
        """Before the first step, by when the script has restored all that it will."""
        if self.began_at is not None:
            return
        run, self.is_finished = self._run, False
        if not self._has_claimed:
            self.keep_earlier_records()
            began = run.ranks.on_rank_zero(time.time)
            run.state.launch = replace(run.state.launch, began=max(began, run.state.launch.began))
            self._claim(run.params.epoch, in_step, is_new_command=False)
        self._load_what_the_script_left_out()
        if self._loaded_step is None:
            self._base_lr.measure_first_group({})
        self._base_lr.enforce()
        self._optimizer.zero_grad()

        state = run.state
        state.signature = self._optimizer.signature()
        if counter := run.params.values.get("batch_idx_train"):
            state.progress.step = counter - in_step
        if not state.lr:
            state.rates.last_lr_ratio = self._schedule.rates(state.ledger.base_lr).last_lr_ratio
        self.began_at = state.progress.step
        snapshot_gone = run.ranks.on_rank_zero(self._snapshots.newest_is_gone)
        run.emit(events.Running(state.progress.step))
        if snapshot_gone:
            self._monitor.take_snapshot(audit=None, is_best=not state.best_losses.reference)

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
        rollbacks = len(self._run.state.ledger.rollbacks)
        if rollbacks > self._rollbacks_on_disk:
            ledger_file.write(self._run)
        self._rollbacks_on_disk = rollbacks

    def _go_on_from(self, choice: Choice) -> None:
        """Do with the first usable file what icefall's scripts do for ``--start-batch``."""
        run, checkpoint = self._run, self._restore(choice.paths)
        path, epoch = Path(checkpoint["filename"]), checkpoint.get("cur_epoch")
        ends_epoch = path.match("epoch-*")
        self.is_finished = choice.is_finished and path == choice.paths[0]
        self.resume(checkpoint)

        step = run.state.progress.step
        is_last = ends_epoch and run.params.is_last_epoch(epoch, run.state.first_epoch)
        needs_verdict = is_last and run.state.epoch_is_over and not self.is_finished
        enters_its_epoch = needs_verdict or not ends_epoch
        run.params.go_on_from(checkpoint, next_epoch=not enters_its_epoch)
        self._feed.go_on_at(checkpoint.get("sampler"), by_the_guard=enters_its_epoch)
        if self.is_finished:
            run.state.verdict_at = step
            run.emit(events.AlreadyFinished(step, checkpoint=str(path)))
        else:
            start_epoch = run.params.values.get("start_epoch")
            run.emit(
                events.GoingOn(
                    step, checkpoint=str(path), epoch=start_epoch, changes=choice.changes
                )
            )

    def _restore(self, paths: Sequence[Path]) -> dict[str, Any]:
        content: dict[str, Any] = {}
        self._run.ranks.on_rank_zero(lambda: content.update(first_usable(paths)))
        checkpoint = self._restorer.spread(content)
        try:
            unknown = self._restorer.load(checkpoint)
            problem = unknown and f"it has {unknown[0]}"
        except (RuntimeError, ValueError) as error:
            problem = events.one_line(str(error))
        if problem:
            raise InputError(
                f"{checkpoint['filename']} is of another model: {problem}. Give another --exp-dir,"
                " or --guard-auto-resume 0 to start anew in this one."
            )
        self._restorer.load_extra_state(checkpoint)
        return checkpoint

    def _adopt_later_ledger(self, saved: State) -> None:
        """The guard may have rolled back, or cut the rate, after this checkpoint was saved."""
        record = self._run.ranks.on_rank_zero(lambda: ledger_file.read(self._run.folder))
        is_ours = record and record.ledger.run == saved.ledger.run
        if record and is_ours and record.ledger.changes > saved.ledger.changes:
            saved.ledger = record.ledger

    def _keep_lowered_rate(self) -> None:
        """For a run that was cut off before it had saved anything to go on from."""
        run = self._run
        record = run.ranks.on_rank_zero(lambda: ledger_file.read(run.folder))
        if record and record.ledger.asked_lr == run.state.ledger.asked_lr:
            run.state.ledger = record.ledger
            self._rollbacks_on_disk = len(record.ledger.rollbacks)

    def _claim(self, epoch: int | None, in_step: bool, is_new_command: bool) -> None:
        """Make the exp dir this run's: set aside whatever it would overwrite or be mistaken for.

        Args:
          epoch: The first whose file this run is going to write.
        """
        run, params, self._has_claimed = self._run, self._run.params, True
        counter = params.values.get("batch_idx_train", 0)
        step = max(counter - in_step, 0) if counter else self._loaded_step or 0
        # A script that starts a further stage counts its steps from 0 again.
        was_counting = counter if in_step else self._unloaded.get("batch_idx_train")
        is_new_stage = was_counting and counter == in_step and "batch_idx_train" in params.values
        is_other_model = run.state.signature not in ("", self._optimizer.signature())
        if self._loaded_step and (is_new_stage or is_other_model):
            step = 0 if is_new_stage else step
            self._begin_new_run(step)

        # A script with a restored optimizer and no count of steps is at a step that is not known.
        is_restored = self._schedule.optimizer.state and self._loaded_step is None and not counter
        folder = self._kept_in or exp_dir.folder_for_earlier_run(run.exp_dir)

        def set_aside() -> list[str]:
            self.named_files.keep()
            if is_new_command and self._loaded_step is None:
                exp_dir.keep_records(run.folder, folder)
            known_step = None if is_restored else step
            moved = exp_dir.make_room(run.exp_dir, folder, step=known_step, epoch=epoch)
            self._snapshots.move_others_to(folder / "snapshots")
            self.named_files.put_back()
            return moved

        try:
            moved = run.ranks.on_rank_zero(set_aside)
        except OSError as error:
            raise InputError(
                f"{run.exp_dir} holds checkpoints that this run would overwrite, and they cannot be"
                f" set aside ({error}). Make it writable, or give another --exp-dir."
            ) from None
        ledger_file.write(run)
        if moved:
            run.emit(events.ExpDirUsed(step, moved=moved, folder=str(folder)))

    def _begin_new_run(self, step: int) -> None:
        """A checkpoint of another stage or model brings its weights, and none of its snapshots."""
        run, old = self._run, self._run.state
        run.state = State(
            ledger=Ledger(uuid.uuid4().hex, old.ledger.asked_lr, old.ledger.base_lr),
            progress=Progress(step=step),
            rates=replace(old.rates, last_lr_ratio=0.0, has_moments=False),
            quarantine=old.quarantine,
            launch=old.launch,
        )
        self._unloaded, self._rollbacks_on_disk = {}, 0

    def _load_what_the_script_left_out(self) -> None:
        """A checkpoint that has the optimizer's state is not resumed without it."""
        run, unloaded, self._unloaded = self._run, self._unloaded, {}
        has_moments = (unloaded.get("optimizer") or {}).get("state")
        if has_moments and not (self._schedule.optimizer.state or run.config.watch_only):
            try:
                self._schedule.load(unloaded)
            except ValueError:  # it is of other parameters, so the script had its reason
                return
            run.emit(events.OptimizerNotRestored(run.state.progress.step, is_mended=True))
