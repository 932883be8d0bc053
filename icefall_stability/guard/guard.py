"""The public face of the guard."""

from __future__ import annotations

import copy
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Callable

import torch
from torch import nn

from ..checkpoint.io import unwrap
from ..distributed import RankGroup
from ..err import InputError, TrainingAborted
from ..events import BadDevCuts, CutFault, Event
from ..lr.backoff import is_scaled_adam
from . import state as stored
from .act.executor import Executor
from .act.optimization import Optimization
from .act.schedules import Schedule
from .act.snapshots import Snapshots
from .act.training_state import TrainingState
from .agreement import Agreement
from .config import GuardConfig
from .listeners.incidents import IncidentFile
from .listeners.log import log
from .local.batch import CutBatch, SelectRows
from .local.forward import Forward, LossFn
from .local.loader import Loaders
from .local.validation import Validator
from .policy import observations as seen
from .policy.actions import Done
from .policy.decide import decide
from .policy.resume import fresh
from .policy.state import Setup
from .quarantine import FILENAME, QuarantineFile
from .script import Script
from .step import NoInfo, Step, outcome
from .supported import check_model, check_optimizer


class Guard:
    """Runs the backward pass and the update, and recovers from what goes wrong in them.

    Under ``torch.distributed`` it also averages the gradients, and every rank must make the
    same calls, except those for validation and :meth:`state_dict`.

    Args:
      model: Bare, or wrapped in DistributedDataParallel.
      optimizer: One ``torch.optim.Optimizer``, such as ScaledAdam.
      scheduler: Eden, or one of torch's schedulers that is stepped at each update.
      scaler: A ``GradScaler``, enabled or not.
      exp_dir: Rank 0 keeps snapshots, incidents and the quarantine in ``<exp_dir>/stability``.
      params: icefall's ``params``. The guard reads ``base_lr``, ``cur_epoch`` and
        ``batch_idx_train`` (which you raise before each step, and a rollback rewinds), and
        keeps its own state in ``params["stability"]``.
      model_avg: icefall's running average, which a rollback restores.
      amp_dtype: Run ``loss_fn`` under autocast to this type.
      select_rows: ``select_rows(batch, rows)`` returns a batch with only those rows. Give it if
        your batches are not laid out as lhotse's are.

    >>> import tempfile
    >>> model = nn.Linear(2, 1)
    >>> def loss_fn(model, batch):
    ...     return model(batch["inputs"]).square().sum()
    >>> batch = {"inputs": torch.ones(4, 10, 2), "supervisions": {"num_frames": [10] * 4}}
    >>> batch["inputs"][2] = float("nan")
    >>> with tempfile.TemporaryDirectory() as exp_dir:
    ...     guard = Guard(model, torch.optim.Adam(model.parameters()), exp_dir=exp_dir)
    ...     step = guard.step(batch, loss_fn)
    >>> step.applied, bool(model.weight.isfinite().all())
    (True, True)
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any = None,
        scaler: Any = None,
        *,
        exp_dir: str | Path,
        params: Any = None,
        model_avg: nn.Module | None = None,
        amp_dtype: torch.dtype | None = None,
        config: GuardConfig = GuardConfig(),  # noqa: B008 (frozen)
        select_rows: SelectRows | None = None,
    ) -> None:
        bare = unwrap(model)
        check_optimizer(optimizer, config)
        device = optimizer.param_groups[0]["params"][0].device
        ranks = self._ranks = RankGroup(device, None if model is bare else model.process_group)
        check_model(bare, ranks.world_size)
        script = self._script = Script(params)
        schedule = self._schedule = Schedule(optimizer, scheduler)
        optimization = self._optimization = Optimization(bare, optimizer, scaler, ranks, config)
        forward = Forward(bare, optimization, amp_dtype, config.loss_reduction == "mean")
        training = TrainingState(bare, model_avg, optimization, schedule, script)
        snapshots = self._snapshots = Snapshots(Path(exp_dir))
        self._executor = Executor(
            ranks, forward, optimization, schedule, training, snapshots, script
        )
        self._agreement = Agreement(ranks, forward)
        self._validator = Validator(forward, self._tell_of_dev_cuts)
        self._loaders = Loaders(select_rows)
        self._select_rows = select_rows
        self._quarantine_file = QuarantineFile(snapshots.folder / FILENAME)
        self._listeners: list[Callable[[Event], None]] = [log]
        if ranks.rank == 0:
            incidents = IncidentFile(snapshots.folder / "incidents.jsonl", script.params)
            self._listeners += [self._quarantine_file, incidents]

        lr = script.params[script.lr_key] if script.lr_key else schedule.guess_base_lr()
        if not lr > 0:
            raise InputError(f"The learning rate is {lr}; give a positive one.")
        kinds = (is_scaled_adam(optimizer), schedule.eden, optimization.clips, device.type == "cpu")
        self._setup = Setup(config, lr, bool(script.lr_key), *kinds)
        step = script.params.get("batch_idx_train", 0)
        self._state = fresh(uuid.uuid4().hex, self._setup, step, self._stock_lr_ratio({}))
        self._begun = self._resumed = False
        self._rollbacks_on_disk = 0
        saved = script.params.get("stability")
        ranks.broadcast([*bare.parameters(), *forward.buffers.all()])
        self._read_quarantine()
        if saved:
            self.load_state_dict(saved)

    @property
    def quarantined(self) -> set[str]:
        """The IDs of the cuts that are kept out of training."""
        return set(self._state.quarantine.notes)

    @property
    def base_lr(self) -> float:
        """The rate in force."""
        return self._state.history.base_lr

    @property
    def rollbacks(self) -> int:
        """How many rollbacks the run has had, restarts included."""
        return len(self._state.history.rollbacks)

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Iterate a DataLoader without its unreadable and quarantined cuts.

        Meanwhile its sampler's ``state_dict()`` counts the batches that you have been given,
        not those fetched ahead. A batch can be left with no cut: call :meth:`step` all the same,
        so that the ranks stay together.
        """
        hidden = self._state.quarantine.not_to_load()
        for batch, unreadable in self._loaders.iterate(loader, hidden):
            self._agreement.news.bad_data += unreadable
            if unreadable and self._ranks.world_size == 1:
                self._settle(seen.Unreadable(unreadable, batch.shape()))
            kept = batch.without(self._state.quarantine.notes)
            yield batch.batch if len(kept) == len(batch) else batch.take(kept)
        self._agreement.end_of_data()
        if self._begun:
            self._settle(seen.EpochEnded(self._executor.bad_weight()))

    def step(self, batch: Any, loss_fn: LossFn, *, update: bool | None = None) -> Step:
        """Train on one batch: forward, backward, scaler, optimizer, scheduler and ``zero_grad``.

        Args:
          batch: From one of lhotse's datasets. Any other kind needs ``select_rows``, or it is
            guarded as a whole: never split, and with none of its cuts named.
          loss_fn: ``loss_fn(model, batch)`` returns the loss or ``(loss, info)``. It gets the
            bare module and a copy of the batch, and may be called again on parts of it.
          update: For a script that accumulates by its own count. False holds this gradient, and
            True applies the sum of all that are held. None follows ``GuardConfig.accumulate``.

        Raises:
          TrainingAborted: Recovery has failed. The message is a report.
        """
        if not self._begun:
            self._begin()
        state, rows, optimization = (
            self._state,
            CutBatch(batch, self._select_rows),
            self._optimization,
        )
        step = self._script.next_step(state.progress.step, holds=update is False)
        gone = self._ranks.rank == 0 and self._snapshots.newest_is_gone(state)
        self._write_history()
        optimization.refresh()
        own, gradient = self._agreement.gradient(rows, loss_fn, state, step, gone)
        self._executor.work = (rows, own.rows, loss_fn)
        is_full = optimization.held + 1 >= self._setup.config.accumulate
        done = self._settle(
            gradient._replace(
                held=optimization.held,
                completes_update=is_full if update is None else update,
                may_be_saved=self._script.may_save(step),
            )
        )
        if update and optimization.held:  # this batch was rejected; the others still count
            flushed = self._settle(seen.Flushed())
            done = flushed if flushed.reason else done._replace(applied=True)
        if done.raises:
            raise own.error or TrainingAborted(done.raises)
        if done.reason is None and len(own.rows) == len(rows) > 0:
            self._agreement.last_good_batch = rows
        info = own.info if own.loss is not None else NoInfo()
        return outcome(done, gradient.loss, info, optimization.last_norm)

    def flush(self) -> bool:
        """Apply an unfinished accumulation now, and return whether the weights changed.

        Checkpoints hold no gradients, so call it before you save if you want exact resume.
        """
        return bool(self._optimization.held) and self._settle(seen.Flushed()).applied

    def validate(self, loader: Iterable[Any], loss_fn: LossFn) -> Any:
        """Sum ``loss_fn``'s info over this rank's dev batches, leaving out and naming bad cuts.

        It runs without gradients or autocast, as icefall does. ``model.eval()`` and reducing
        over ranks are up to you.

        Returns:
          The summed info, or the summed loss if there is no info. None if most cuts failed.
        """
        return self._validator.total(self._loaders.iterate(loader, frozenset()), loss_fn)

    def state_dict(self) -> dict[str, Any]:
        """Plain data with a version field; the same as ``params["stability"]``."""
        return copy.deepcopy(stored.dump(self._state))

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Take up a saved state, and put its rate in force unless a lower one is asked for.

        None, as from ``checkpoint.get("stability")`` on a stock checkpoint, is accepted.
        """
        if state:
            saved = stored.load(state)
            on_disk = self._ranks.on_rank_zero(self._snapshots.read_history)
            self._settle(seen.Loaded(saved, on_disk, self._schedule.bare_lr()))
            self._read_quarantine()
            self._optimization.drop_held()
            self._begun, self._resumed, self._rollbacks_on_disk = False, True, self.rollbacks
        self._settle(self._schedule.found(None))

    def resume(self, checkpoint: Mapping[str, Any] | None) -> None:
        """:meth:`load_state_dict` for a whole checkpoint, with warnings for what it lacks.

        Call it after you have loaded the optimizer and the scheduler. None is a fresh start.
        """
        if checkpoint is None:
            return
        if checkpoint.get("stability"):
            self.load_state_dict(checkpoint["stability"])
        else:
            self._resumed = True
            self._settle(self._schedule.found(self._stock_lr_ratio(checkpoint)))
        if lacking := self._schedule.lacking(checkpoint):
            self._settle(seen.PartsLacking(lacking))

    def _settle(self, observation: Any) -> Done:
        """Decide and act until nothing is left to do. Each action may bring a new observation."""
        try:
            while True:
                self._state, actions, events = decide(observation, self._state, self._setup)
                self._emit(events)
                for action in actions:
                    if isinstance(action, Done):
                        return action
                    observation = self._executor.run(action, self._state)
        finally:  # the script may save its params at any time
            self._script.params["stability"] = stored.dump(self._state)

    def _emit(self, events: Iterable[Event]) -> None:
        for event in events:
            for listener in self._listeners:
                listener(event)

    def _begin(self) -> None:
        """Before the first step, by when the script has restored all that it will."""
        self._begun = True
        self._settle(self._schedule.found(None if self._resumed else self._stock_lr_ratio({})))
        self._optimization.zero_grad()
        counter = self._script.params.get("batch_idx_train")
        gone = self._ranks.on_rank_zero(lambda: self._snapshots.newest_is_gone(self._state))
        self._settle(
            seen.Began(counter - 1 if counter else None, gone, self._executor.bad_weight())
        )

    def _stock_lr_ratio(self, checkpoint: Mapping[str, Any]) -> float:
        asked_lr, key = self._setup.asked_lr, self._script.lr_key
        return self._schedule.first_group_lr_ratio(asked_lr, checkpoint, key)

    def _read_quarantine(self) -> None:
        known = self._state.quarantine.notes
        notes = self._ranks.on_rank_zero(lambda: self._quarantine_file.read(known))
        self._settle(seen.QuarantineRead(notes))

    def _write_history(self) -> None:
        """This waits for the step after a rollback, so that a loop which saves a checkpoint
        right after one replays exactly if it is killed before that."""
        if self.rollbacks > self._rollbacks_on_disk and self._ranks.rank == 0:
            self._snapshots.write_history(self._state.history)
        self._rollbacks_on_disk = self.rollbacks

    def _tell_of_dev_cuts(self, cut_ids: list[str | None], reason: CutFault, detail: str) -> None:
        event = BadDevCuts(self._state.progress.step, cut_ids, reason, detail, self._ranks.rank)
        self._emit([event])
        if self._ranks.rank != 0:  # the next step takes it to the rank that has the file
            self._agreement.news.validation = [*self._agreement.news.validation, event]
