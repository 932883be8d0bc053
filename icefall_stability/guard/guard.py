"""The public face of the guard."""

from __future__ import annotations

import contextlib
import copy
import logging
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Callable

import torch
from torch import nn

from ..distributed import RankGroup
from ..err import InputError, TrainingAborted
from ..events import BadDevCuts, CutFault, Event, LoadFailed
from ..lr.backoff import is_scaled_adam
from . import state as stored
from .act.executor import Executor
from .act.optimization import Optimization
from .act.rollbacks import Rollbacks
from .act.schedules import Schedule
from .act.snapshots import Snapshots
from .act.trials import Trials
from .agreement import Agreement
from .config import GuardConfig
from .listeners.incidents import IncidentFile
from .listeners.log import log
from .listeners.status import StatusFile
from .local.audit import Auditor
from .local.batch import CutBatch, SelectRows
from .local.dataset import Findings
from .local.forward import Forward, LossFn
from .local.loader import Loaders
from .local.tensors import BuffersAndRng
from .local.validation import Validator
from .policy import observations as seen
from .policy.actions import Done, Rejection
from .policy.decide import decide
from .policy.quarantine import KeptOut
from .policy.resume import fresh
from .policy.state import Setup
from .quarantine import FILENAME, QuarantineFile
from .script import Script
from .step import NoInfo, Step, outcome
from .supported import check_model, check_optimizer, unwrapped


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
      params: icefall's ``params``. The guard reads ``base_lr``, ``cur_epoch``, ``num_epochs`` and
        ``batch_idx_train`` (which you raise before each step, and a rollback rewinds), and
        keeps its own state in ``params["stability"]``.
      model_avg: icefall's running average, which a rollback restores.
      amp_dtype: Run ``loss_fn`` under autocast to this type.
      select_rows: ``select_rows(batch, rows)`` returns a batch with only those rows. Give it if
        your batches are not laid out as lhotse's are.
      listeners: Each is called on this rank with every event. An error in one is only logged.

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
        listeners: Iterable[Callable[[Event], None]] = (),
    ) -> None:
        bare, compiled, group = unwrapped(model)
        check_optimizer(optimizer, config)
        device = optimizer.param_groups[0]["params"][0].device
        ranks = self._ranks = RankGroup(device, group)
        check_model(bare, ranks.world_size)
        script = self._script = Script(params)
        schedule = self._schedule = Schedule(optimizer, scheduler, config.step_scheduler)
        optimization = self._optimization = Optimization(bare, optimizer, scaler, ranks, config)
        forward = self._forward = Forward(bare, optimization, amp_dtype, config, compiled)
        auditor = self._auditor = Auditor(forward)
        snapshots = self._snapshots = Snapshots(Path(exp_dir))
        trials = self._trials = Trials(ranks, forward, auditor, optimization, snapshots)
        rollbacks = Rollbacks(ranks, (bare, model_avg), optimization, schedule, snapshots, script)
        self._executor = Executor(
            ranks, forward, auditor, optimization, schedule, script, trials, rollbacks
        )
        self._agreement = Agreement(ranks, forward, auditor)
        self._validator = Validator(forward, self._tell_of_dev_cuts, self._tell_of_dev_error)
        self._loaders = Loaders(select_rows)
        self._select_rows = select_rows
        self._origins: Mapping[str, str] = {}
        self._listed_met: set[str] | None = set()
        """Until a whole epoch has shown which of the user's entries match no cut."""
        self._quarantine_file = QuarantineFile(snapshots.folder / FILENAME)
        self._listeners: list[Callable[[Event], None]] = [log]
        if ranks.rank == 0:
            incidents = IncidentFile(snapshots.folder / "incidents.jsonl", script.params)
            status = StatusFile(snapshots.folder / "status.json", lambda: self._state)
            self._listeners += [self._quarantine_file, incidents, status]
        self._listeners += listeners

        lr = script.params[script.lr_key] if script.lr_key else schedule.guess_base_lr()
        if not lr > 0:
            raise InputError(f"The learning rate is {lr}; give a positive one.")
        kinds = (is_scaled_adam(optimizer), schedule.eden, optimization.clips, device.type == "cpu")
        self._setup = Setup(config, lr, bool(script.lr_key), *kinds)
        step = script.params.get("batch_idx_train", 0)
        self._state = fresh(uuid.uuid4().hex, self._setup, step, self._stock_lr_ratio({}))
        self._begun = self._resumed = False
        self._rollbacks_on_disk = self._steps_taken = self._epochs_begun = 0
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

        After a rollback it goes on past the loader's end, in a new order, until the lost steps
        are made up. In the last epoch it ends with what :meth:`finish` does, and can then still
        roll back and make up.

        Raises:
          TrainingAborted: The epoch has no batch, or recovery has failed.

        >>> import tempfile
        >>> from icefall_stability.testing import NanWeight, inject
        >>> model, loader = nn.Linear(2, 1), [torch.ones(2)] * 10
        >>> with tempfile.TemporaryDirectory() as exp_dir:
        ...     guard = Guard(model, torch.optim.Adam(model.parameters()), exp_dir=exp_dir)
        ...     for n, batch in enumerate(guard.batches(loader), start=1):
        ...         _ = guard.step(*inject([NanWeight(4)], n, batch, lambda m, x: m(x).square()))
        >>> n, guard.rollbacks  # the four steps that were lost are made up
        (14, 1)
        """
        script, steps_before = self._script, self._steps_taken
        resumed = not (self._epochs_begun or self._steps_taken) and self._state.progress.step > 0
        self._epochs_begun += 1
        self._settle(seen.EpochBegan(script.epoch, resumed))
        drawn, can_go_on = 0, True
        if self._state.make_up.passes:
            yield from self._further_pass(loader)
        else:
            for batch in self._loaders.iterate(loader, self._kept_out()):
                drawn += 1
                yield from self._hand_over(*batch)
        if drawn and self._steps_taken == steps_before and not resumed:
            return  # this was no training loop
        self._begin()
        while True:
            self._agreement.end_of_data()
            if drawn and not resumed:
                self._check_listed()
            last = str(self._snapshots.exp_dir / f"epoch-{script.epoch}.pt")
            empty = not (drawn or resumed)
            done = self._settle(
                seen.DataEnded(self._trials.flaw(), empty, can_go_on, script.epochs_left(), last)
            )
            if done.another_pass:
                steps_before = self._steps_taken
                yield from self._further_pass(loader)
                can_go_on = self._steps_taken > steps_before
            elif done.reason:
                self._settle(seen.BatchTaken())
            else:
                return self._auditor.note_save()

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
        self._begin(in_step=True)
        self._steps_taken += 1
        state, rows, optimization = (
            self._state,
            CutBatch(batch, self._select_rows, self._origins),
            self._optimization,
        )
        step = self._script.next_step(state.progress.step, holds=update is False)
        gone = self._ranks.rank == 0 and self._snapshots.newest_is_gone(state)
        self._write_history()
        if optimization.refresh():  # a module was added
            self._forward.buffers = BuffersAndRng(self._forward.model, optimization.device)
            gone = True
        is_full = optimization.held + 1 >= self._setup.config.accumulate
        optimization.begin_step(is_full if update is None else update)
        own, gradient = self._agreement.gradient(rows, loss_fn, state, step, gone)
        saves = self._script.is_due("save_every_n", step)
        done = self._settle(
            gradient._replace(
                held=optimization.held,
                completes_update=is_full if update is None else update,
                may_be_saved=saves or self._script.is_due("average_period", step),
            )
        )
        if update and optimization.held:  # this batch was rejected; the others still count
            flushed = self._settle(seen.Flushed())
            done = flushed if flushed.reason else done._replace(applied=True)
        if done.raises:
            raise own.error or TrainingAborted(done.raises)
        if saves or done.reason is Rejection.DIVERGENCE:
            self._auditor.note_save()
        info = own.info if own.loss is not None else NoInfo()
        return outcome(done, gradient.loss, info, optimization.last_norm)

    def finish(self, problem: str | None = None) -> None:
        """Audit the final weights, and log the verdict. All ranks must call.

        :meth:`batches` does this by itself where ``params`` has ``cur_epoch`` and ``num_epochs``.

        Args:
          problem: What a check of your own has found wrong with the model. The run then ends as
            stopped, with these words.

        Raises:
          TrainingAborted: They are not sound. The model is left at its last good point.

        >>> import tempfile
        >>> model = nn.Linear(2, 1)
        >>> with tempfile.TemporaryDirectory() as exp_dir:
        ...     guard = Guard(model, torch.optim.Adam(model.parameters()), exp_dir=exp_dir)
        ...     _ = guard.step(torch.ones(2), lambda model, x: model(x).square())
        ...     _ = nn.init.constant_(model.bias, 1000.0)
        ...     guard.finish()
        Traceback (most recent call last):
        icefall_stability.err.TrainingAborted: ...The final weights are not sound...
        """
        self._begin()
        self._settle(seen.Finishing(problem))

    def flush(self) -> bool:
        """Apply an unfinished accumulation now, and return whether the weights changed.

        Checkpoints hold no gradients, so call it before you save if you want exact resume.
        """
        return bool(self._optimization.held) and self._settle(seen.Flushed()).applied

    def discard(self) -> None:
        """Drop an unfinished accumulation, as ``optimizer.zero_grad()`` does in a stock loop."""
        self._optimization.drop_held()

    def validate(self, loader: Iterable[Any], loss_fn: LossFn) -> Any:
        """Sum ``loss_fn``'s info over this rank's dev batches, leaving out and naming bad cuts.

        It runs without gradients or autocast, as icefall does. ``model.eval()`` and reducing
        over ranks are up to you.

        Returns:
          The summed info, or the summed loss if there is no info. None if most cuts failed.
        """
        total, loss = self._validator.total(self._loaders.iterate(loader, KeptOut()), loss_fn)
        self._settle(seen.Validated(loss))
        return total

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
                try:
                    listener(event)
                except Exception:
                    logging.exception(f"Stability guard: the listener {listener!r} failed.")

    def _further_pass(self, loader: Iterable[Any]) -> Iterator[Any]:
        make_up, hidden = self._state.make_up, self._kept_out()
        if not make_up.owed:
            return
        batches = self._loaders.iterate_again(loader, hidden, make_up.passes, make_up.drawn)
        with contextlib.closing(batches):
            for batch in batches:
                yield from self._hand_over(*batch)
                if not self._state.make_up.owed:
                    return

    def _kept_out(self) -> KeptOut:
        return self._state.quarantine.kept_out(self._state.epoch_began_at)

    def _check_listed(self) -> None:
        met, self._listed_met = self._listed_met, None
        if met is not None and self._state.quarantine.listed():
            self._settle(seen.ListedCutsMet(frozenset().union(*self._ranks.gather(met))))

    def _hand_over(self, batch: CutBatch, found: Findings) -> Iterator[Any]:
        news, self._origins = self._agreement.news, found.origins
        news.bad_data += found.bad
        news.load_errors += found.errors
        news.working += found.working
        news.still_bad += found.still_bad
        if found.bad and self._ranks.world_size == 1:
            self._settle(seen.Unreadable(found.bad, batch.shape()))
        quarantine, began = self._state.quarantine, self._state.epoch_began_at
        held = batch.among(quarantine.notes)
        if self._listed_met is not None:
            self._listed_met.update(found.met, *held.values())
        kept = [
            row
            for row in range(len(batch))
            if all(quarantine.on_probation(name, began) for name in held.get(row, ()))
        ]
        yield batch.batch if len(kept) == len(batch) else batch.take(kept)
        if self._state.make_up.epochs_ahead:
            self._settle(seen.BatchTaken())

    def _begin(self, in_step: bool = False) -> None:
        """Before the first step, by when the script has restored all that it will."""
        if self._begun:
            return
        self._begun = True
        self._settle(self._schedule.found(None if self._resumed else self._stock_lr_ratio({})))
        self._optimization.zero_grad()
        counter = self._script.params.get("batch_idx_train")
        gone = self._ranks.on_rank_zero(lambda: self._snapshots.newest_is_gone(self._state))
        step = counter - in_step if counter else None
        self._settle(seen.Began(step, gone, self._schedule.rates(1.0).last_lr_ratio))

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
        step = self._state.progress.step
        self._tell_of_validation(BadDevCuts(step, cut_ids, reason, detail, self._ranks.rank))

    def _tell_of_dev_error(self, error: str) -> None:
        self._tell_of_validation(LoadFailed(self._state.progress.step, error, self._ranks.rank))

    def _tell_of_validation(self, event: Event) -> None:
        self._emit([event])
        if self._ranks.rank != 0:  # the next step takes it to the rank that has the file
            self._agreement.news.validation = [*self._agreement.news.validation, event]
