"""The public face of the guard."""

from __future__ import annotations

import contextlib
import copy
import signal
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Callable, NoReturn

import torch
from torch import nn

from .. import events
from ..distributed import RankGroup
from ..err import InputError, TrainingAborted
from ..events import CutFault, Event
from ..lr.backoff import is_scaled_adam
from . import state as stored
from .act.executor import Executor
from .act.optimization import Optimization
from .act.restarts import Restarts
from .act.rollbacks import Rollbacks
from .act.schedules import Schedule
from .act.snapshots import Snapshots
from .act.trials import Trials
from .agreement import Agreement, RankLeaves
from .config import GuardConfig
from .control import Control
from .explain import replay
from .explain.history import History
from .explain.records import FailureRecords
from .feed import Feed
from .job.job import Job
from .job.signals import Interrupted, exit_code
from .listeners.audience import Audience
from .local.audit import Auditor
from .local.batch import CutBatch, SelectRows, describe, empty_batch
from .local.forward import Forward, LossFn
from .local.loader import Loaders
from .local.tensors import BuffersAndRng
from .local.validation import Validator
from .policy import observations as seen
from .policy.actions import Done
from .policy.quarantine import KeptOut
from .policy.resume import fresh
from .policy.state import Setup, State
from .quarantine import FILENAME, QuarantineFile
from .script import Script
from .start import Start
from .step import Step
from .stepper import Stepper
from .supported import check_model, check_optimizer, unwrapped
from .watching import StockStep, stock_validation

_HEARTBEAT_EVERY = 50
"""Steps between two points of the guard's curves, as between icefall's log lines."""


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
      listeners: Each is called on this rank with every event. One that fails is only logged, and
        one that takes over a second is left to catch up on a thread of its own.
      tb_writer: The script's ``SummaryWriter``, for the guard's curves and events.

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
        tb_writer: Any = None,
    ) -> None:
        bare, compiled, group = unwrapped(model)
        check_optimizer(optimizer, config)
        device = optimizer.param_groups[0]["params"][0].device
        ranks = self._ranks = RankGroup(device, group)
        check_model(bare, ranks.world_size)
        script = self._script = Script(params)
        self._config, self._select_rows = config, select_rows
        self._to_replay = replay.load(config.replay) if config.replay else None
        if self._to_replay and "batch_idx_train" in script.params:  # schedules follow it
            script.params["batch_idx_train"] = self._to_replay["step"] - 1

        # Those that observe, and those that act.
        schedule = Schedule(optimizer, scheduler, config.step_scheduler)
        optimization = self._optimization = Optimization(bare, optimizer, scaler, ranks, config)
        forward = self._forward = Forward(bare, optimization, amp_dtype, config, compiled)
        auditor = self._auditor = Auditor(forward)
        agreement = self._agreement = Agreement(ranks, forward, auditor)
        self._validator = Validator(forward, self._tell_of_dev_cuts, self._tell_of_dev_error)
        snapshots = self._snapshots = Snapshots(Path(exp_dir))
        trials = self._trials = Trials(ranks, forward, auditor, optimization, snapshots)
        models, parts, folder = (bare, model_avg), (optimizer, scheduler, scaler), snapshots.folder
        rollbacks = Rollbacks(ranks, models, optimization, schedule, snapshots, script)
        restarts = Restarts(ranks, models, parts, snapshots.exp_dir, script)
        history = History(bare, device)
        records = FailureRecords(ranks, bare, history, folder)

        # The loop that decides, and those that listen.
        tell = self._tell = Audience(
            ranks.rank, folder, config, script.params, lambda: control.state, tb_writer, listeners
        )
        acting = (ranks, forward, auditor, optimization, schedule, script, trials, rollbacks)
        executor = Executor(*acting, restarts, records, tell)
        state, setup = _fresh(config, script, schedule, optimization)
        control = self._control = Control(state, setup, script, executor.run, tell)
        job = self._job = Job(config, folder, ranks, tell, lambda: control.state.progress.step)
        quarantine_file = QuarantineFile(folder / FILENAME)
        tell.own += [job, quarantine_file] if ranks.rank == 0 else [job]

        # What the public methods hand their work to.
        loaders = partial(Loaders, select_rows, forgives=not config.watch_only)
        self._feed = Feed(loaders(job.fetch), control, agreement, ranks)
        self._dev_loaders = loaders(job.fetch_for_validation)
        stock = StockStep(ranks, forward, optimization, schedule, script)
        stepping = (control, script, agreement, forward, optimization, auditor)
        self._stepper = Stepper(*stepping, stock, None if ranks.rank else history, records)
        starting = (control, ranks, script, schedule, optimization, snapshots, restarts)
        self._start = Start(*starting, quarantine_file, self._feed)
        self._in_batches = False
        self._steps_taken = self._epochs_begun = 0

        saved = script.params.get("stability")
        ranks.broadcast([*bare.parameters(), *forward.buffers.all()])
        self._start.read_quarantine()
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
        if self._to_replay:
            yield from loader
            return
        self._start.claim_exp_dir()
        self._in_batches = True
        try:
            yield from self._epoch(loader)
        except Interrupted:
            self._start.begin()  # as the other ranks do before their step
            self._leave(between_steps=True)
        except RankLeaves:
            self._leave(between_steps=False)
        except Exception as error:
            self._tell_of_crash(error)
            raise
        finally:
            self._in_batches = False

    def step(self, batch: Any, loss_fn: LossFn, *, update: bool | None = None) -> Step:
        """Train on one batch: forward, backward, scaler, optimizer, scheduler and ``zero_grad``.

        Args:
          batch: From one of lhotse's datasets. Any other kind needs ``select_rows``, or it is
            guarded as a whole: never split, and with none of its cuts named.
          loss_fn: ``loss_fn(model, batch)`` returns the loss or ``(loss, info)``. It gets the
            bare module, and may be called again on parts of the batch, as it was before any edit.
          update: For a script that accumulates by its own count. False holds this gradient, and
            True applies the sum of all that are held. None follows ``GuardConfig.accumulate``.

        Raises:
          TrainingAborted: Recovery has failed. The message is a report.
          SystemExit: A signal has asked the run to leave, and it has been saved.

        >>> import tempfile
        >>> from icefall_stability.testing import OutOfMemory, inject
        >>> def loss_fn(model, batch):
        ...     return model(batch["inputs"]).square().sum(), {"cuts": len(batch["inputs"])}
        >>> batch = {"inputs": torch.ones(4, 10, 2), "supervisions": {"num_frames": [10] * 4}}
        >>> model = nn.Linear(2, 1)
        >>> with tempfile.TemporaryDirectory() as exp_dir:
        ...     guard = Guard(model, torch.optim.Adam(model.parameters()), exp_dir=exp_dir)
        ...     step = guard.step(*inject([OutOfMemory(fits=2)], 1, batch, loss_fn))
        >>> step.applied, step.info  # the batch was split, and all of it was trained on
        (True, {'cuts': 4})
        """
        if self._to_replay:
            report = replay.replay(self._to_replay, self._forward, loss_fn)
            if self._ranks.rank == 0:
                print(report)
            raise SystemExit(0)
        self._start.begin(in_step=True)
        if self._job.signal and not self._in_batches:
            self._leave(between_steps=True)
        self._steps_taken += 1
        rows = CutBatch(batch, self._select_rows, self._feed.origins)
        step = self._script.next_step(self._state.progress.step, holds=update is False)
        try:
            if not self._job.take(step, rows):
                self._tell_rank_zero(events.FatalBatch(step, rows.all_names(), self._ranks.rank))
                rows = CutBatch(empty_batch())
            return self._stepper.step(step, rows, loss_fn, update, self._before_step())
        except RankLeaves:
            self._forward.undo()
            self._leave(between_steps=False)
        except Exception as error:
            if not self._forward.device_is_dead():
                self._tell_of_crash(error)
                raise
            first = self._forward.first_error or error
            where = self._ranks.whereabouts()
            self._tell(events.DeviceDead(step, rows.all_names(), where, describe(first)))
            raise first from None
        finally:
            self._job.put_down()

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
        self._start.begin()
        with self._job.auditing():
            self._control.settle(seen.Finishing(problem))

    def flush(self) -> bool:
        """Apply an unfinished accumulation now, and return whether the weights changed.

        Checkpoints hold no gradients, so call it before you save if you want exact resume.

        >>> import tempfile
        >>> model, config = nn.Linear(2, 1), GuardConfig(accumulate=4)
        >>> optimizer = torch.optim.Adam(model.parameters())
        >>> with tempfile.TemporaryDirectory() as exp_dir:
        ...     guard = Guard(model, optimizer, exp_dir=exp_dir, config=config)
        ...     step = guard.step(torch.ones(2), lambda model, x: model(x).square())
        ...     step.applied, guard.flush(), guard.flush()
        (False, True, False)
        """
        return self._stepper.flush()

    def discard(self) -> None:
        """Drop an unfinished accumulation, as ``optimizer.zero_grad()`` does in a stock loop.

        >>> import tempfile
        >>> model = nn.Linear(2, 1)
        >>> with tempfile.TemporaryDirectory() as exp_dir:
        ...     guard = Guard(model, torch.optim.Adam(model.parameters()), exp_dir=exp_dir)
        ...     step = guard.step(torch.ones(2), lambda model, x: model(x).square(), update=False)
        ...     guard.discard()
        ...     step.counted, guard.flush()  # the gradient was held, and none is left to apply
        (True, False)
        """
        self._optimization.drop_held()

    def validate(self, loader: Iterable[Any], loss_fn: LossFn) -> Any:
        """Sum ``loss_fn``'s info over this rank's dev batches, leaving out and naming bad cuts.

        It runs without gradients or autocast, as icefall does. ``model.eval()`` and reducing
        over ranks are up to you.

        Returns:
          The summed info, or the summed loss if there is no info. None if most cuts failed.
          A signal cuts it short, and it is then None, or an info of NaN.

        >>> import tempfile
        >>> def loss_fn(model, batch):
        ...     return model(batch["inputs"]).square().sum(), {"cuts": len(batch["inputs"])}
        >>> batch = {"inputs": torch.ones(4, 10, 2), "supervisions": {"num_frames": [10] * 4}}
        >>> batch["inputs"][2] = float("nan")
        >>> model = nn.Linear(2, 1)
        >>> with tempfile.TemporaryDirectory() as exp_dir:
        ...     guard = Guard(model, torch.optim.Adam(model.parameters()), exp_dir=exp_dir)
        ...     guard.validate([batch], loss_fn)
        {'cuts': 3}
        """
        if self._config.watch_only:
            batches = (b.batch for b, _ in self._dev_loaders.iterate(loader, KeptOut()))
            return stock_validation(self._forward.model, batches, loss_fn)
        try:
            total, loss = self._validator.total(
                self._dev_loaders.iterate(loader, KeptOut()), loss_fn
            )
        except Interrupted:
            name = signal.Signals(self._job.signal or 0).name
            self._tell(events.Signalled(self._state.progress.step, name, self._ranks.rank))
            return self._validator.cut_short()
        self._control.settle(seen.Validated(loss))
        return total

    def state_dict(self) -> dict[str, Any]:
        """Plain data with a version field; the same as ``params["stability"]``.

        >>> import tempfile
        >>> model, params = nn.Linear(2, 1), {"base_lr": 0.001}
        >>> optimizer = torch.optim.Adam(model.parameters(), lr=params["base_lr"])
        >>> with tempfile.TemporaryDirectory() as exp_dir:
        ...     guard = Guard(model, optimizer, exp_dir=exp_dir, params=params)
        ...     _ = guard.step(torch.ones(2), lambda model, x: model(x).square())
        >>> state = guard.state_dict()
        >>> state["version"], state["progress"]["step"], state == params["stability"]
        (2, 1, True)
        """
        return copy.deepcopy(stored.dump(self._state))

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Take up a saved state, and put its rate in force unless a lower one is asked for.

        None, as from ``checkpoint.get("stability")`` on a stock checkpoint, is accepted.

        >>> import json, tempfile
        >>> from icefall_stability.testing import NanWeight, inject
        >>> model, x = nn.Linear(2, 1), torch.ones(2)
        >>> with tempfile.TemporaryDirectory() as exp_dir:
        ...     first = Guard(model, torch.optim.Adam(model.parameters()), exp_dir=exp_dir)
        ...     for n in (1, 2, 3):
        ...         _ = first.step(*inject([NanWeight(3)], n, x, lambda m, x: m(x).square()))
        ...     saved = json.dumps(first.state_dict())
        ...     second = Guard(model, torch.optim.Adam(model.parameters()), exp_dir=exp_dir)
        ...     second.load_state_dict(json.loads(saved))
        >>> second.rollbacks
        1
        """
        self._start.load(state)

    def resume(self, checkpoint: Mapping[str, Any] | None) -> None:
        """:meth:`load_state_dict` for a whole checkpoint, with warnings for what it lacks.

        Call it after you have loaded the optimizer and the scheduler. None is a fresh start,
        unless the script has ignored its ``--start-batch``, as icefall's ``finetune.py`` does: then
        the guard loads that checkpoint.

        >>> import tempfile
        >>> from icefall_stability import load_latest_checkpoint, save_checkpoint
        >>> def job(exp_dir, base_lr):
        ...     model, params = nn.Linear(2, 1), {"base_lr": base_lr}
        ...     optimizer = torch.optim.Adam(model.parameters(), lr=base_lr)
        ...     if checkpoint := load_latest_checkpoint(exp_dir):
        ...         model.load_state_dict(checkpoint["model"])
        ...         optimizer.load_state_dict(checkpoint["optimizer"])  # with the old rate
        ...     guard = Guard(model, optimizer, exp_dir=exp_dir, params=params)
        ...     guard.resume(checkpoint)
        ...     guard.step(torch.ones(2), lambda model, x: model(x).square())
        ...     save_checkpoint(f"{exp_dir}/epoch-1.pt", model, None, params, optimizer)
        ...     return optimizer.param_groups[0]["lr"]
        >>> with tempfile.TemporaryDirectory() as exp_dir:
        ...     job(exp_dir, base_lr=0.04), job(exp_dir, base_lr=0.02)  # the lower one wins
        (0.04, 0.02)
        """
        if checkpoint is None:
            self._start.obey_start_batch()
        else:
            self._start.resume(checkpoint)

    def resume_unfinished(self) -> bool:
        """If the exp dir holds an unfinished run of this same command, go on with it.

        Call it last before the loop over ``range(params.start_epoch, ...)``. From the run's
        furthest intact checkpoint it restores the guard, all that the guard was given, and
        ``params.start_epoch``. The next :meth:`batches` restores its loader's sampler.

        Returns:
          Whether there was such a run.

        >>> import tempfile
        >>> from icefall_stability import save_checkpoint
        >>> def job(exp_dir):  # it dies after one epoch
        ...     model, params = nn.Linear(2, 1), {"start_epoch": 1, "num_epochs": 9}
        ...     optimizer = torch.optim.Adam(model.parameters())
        ...     guard = Guard(model, optimizer, exp_dir=exp_dir, params=params)
        ...     guard.resume_unfinished()
        ...     epoch = params["cur_epoch"] = params["start_epoch"]
        ...     guard.step(torch.ones(2), lambda model, x: model(x).square())
        ...     save_checkpoint(f"{exp_dir}/epoch-{epoch}.pt", model, None, params, optimizer)
        ...     return epoch
        >>> with tempfile.TemporaryDirectory() as exp_dir:
        ...     job(exp_dir), job(exp_dir), job(exp_dir)
        (1, 2, 3)
        """
        return self._start.resume_unfinished()

    @property
    def _state(self) -> State:
        return self._control.state

    def _before_step(self) -> bool:
        """Returns whether the newest snapshot no longer serves."""
        if self._steps_taken % _HEARTBEAT_EVERY == 0:
            self._tell(events.Heartbeat(self._state.progress.step))
        self._start.write_history()
        if self._optimization.refresh():  # a module was added
            self._forward.buffers = BuffersAndRng(self._forward.model, self._optimization.device)
            return True
        return self._ranks.rank == 0 and self._snapshots.newest_is_gone(self._state)

    def _epoch(self, loader: Iterable[Any]) -> Iterator[Any]:
        script, feed, steps_before = self._script, self._feed, self._steps_taken
        resumed = not (self._epochs_begun or self._steps_taken) and self._state.progress.step > 0
        self._epochs_begun += 1
        self._control.settle(seen.EpochBegan(script.epoch, resumed))
        yield from feed.own_pass(loader)
        if feed.drawn and self._steps_taken == steps_before and not resumed:
            return  # this was no training loop
        self._start.begin()
        can_go_on = True
        while True:
            self._agreement.end_of_data()
            if feed.drawn and not resumed:
                feed.check_listed()
            last = str(self._snapshots.exp_dir / f"epoch-{script.epoch}.pt")
            empty = not (feed.drawn or resumed)
            with self._job.auditing():
                flaw, left = self._trials.flaw(), script.epochs_left()
                done = self._control.settle(seen.DataEnded(flaw, empty, can_go_on, left, last))
            if done.another_pass:
                steps_before = self._steps_taken
                yield from feed.further_pass(loader)
                can_go_on = self._steps_taken > steps_before
            elif done.reason:
                self._control.settle(seen.BatchTaken())
            else:
                return self._auditor.note_save()

    def _leave(self, between_steps: bool) -> NoReturn:
        """Save and exit. A rank that got the signal comes here in place of its next step, and
        fetches the others from theirs. So only it knows the sampler's place."""
        mine = None
        if between_steps:
            mine = (self._job.signal, self._feed.position() if self._in_batches else None)
            with contextlib.suppress(RankLeaves):
                self._agreement.end_of_data(leaves=True)
        rank, (number, position) = next(
            (rank, told) for rank, told in enumerate(self._ranks.gather(mine)) if told
        )
        assert number is not None
        self._job.about_to_save(number)
        self.flush()
        self._control.settle(seen.WeightsChecked(self._trials.flaw(), Done()))
        has_trained = self._state.progress.step != self._start.began_at
        about = (signal.Signals(number).name, exit_code(number), rank, position, has_trained)
        try:
            self._control.settle(seen.Signalled(*about))
        finally:
            self._job.answered()
        raise AssertionError("the policy always leaves")

    def _tell_of_crash(self, error: Exception) -> None:
        if not isinstance(error, TrainingAborted):
            self._tell(events.Crashed(self._state.progress.step, describe(error), self._ranks.rank))

    def _tell_of_dev_cuts(self, cut_ids: list[str | None], reason: CutFault, detail: str) -> None:
        step = self._state.progress.step
        self._tell_rank_zero(events.BadDevCuts(step, cut_ids, reason, detail, self._ranks.rank))

    def _tell_of_dev_error(self, error: str) -> None:
        self._tell_rank_zero(events.LoadFailed(self._state.progress.step, error, self._ranks.rank))

    def _tell_rank_zero(self, event: Event) -> None:
        self._tell(event)
        if self._ranks.rank != 0:  # the next step takes it to the rank that has the file
            self._agreement.news.validation = [*self._agreement.news.validation, event]


def _fresh(
    config: GuardConfig, script: Script, schedule: Schedule, optimization: Optimization
) -> tuple[State, Setup]:
    lr = script.params[script.lr_key] if script.lr_key else schedule.guess_base_lr()
    if not lr > 0:
        raise InputError(f"The learning rate is {lr}; give a positive one.")
    on_cpu = optimization.device.type == "cpu"
    kinds = (is_scaled_adam(schedule.optimizer), schedule.eden, optimization.clips, on_cpu)
    setup = Setup(config, lr, bool(script.lr_key), *kinds)
    ratio = schedule.first_group_lr_ratio(lr, {}, script.lr_key)
    return fresh(uuid.uuid4().hex, setup, script.params.get("batch_idx_train", 0), ratio), setup
