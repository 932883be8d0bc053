"""The public face of the guard."""

from __future__ import annotations

import contextlib
import copy
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Callable

import torch
from torch import nn

from .. import events
from ..distributed import RankGroup
from ..err import InputError, TrainingAborted
from ..events import Event
from .bad_cuts import BadCuts
from .compute.agreement import Agreement, RankLeaves
from .compute.forward import Forward, LossFn
from .compute.optimizer import Optimizer
from .compute.schedule import Rates, Schedule
from .compute.scorer import Scorer
from .compute.supported import check_model, check_optimizer, unwrapped
from .compute.tensors import BuffersAndRng
from .config import GuardConfig
from .data.batch import CutBatch, SelectRows, describe, empty_batch
from .data.loader import Loaders
from .epoch import Epochs
from .feed import Feed
from .leave import Leaving
from .outcome import Step
from .params import IcefallParams
from .process.job import Job
from .process.signals import Interrupted
from .recovery.audit import Auditor
from .recovery.monitor import Monitor
from .recovery.reference import Reference
from .recovery.restore import Restorer
from .recovery.rollback import Recovery
from .recovery.snapshots import Snapshots
from .recovery.start import Start
from .recovery.verdict import Verdict
from .reporting import replay
from .reporting.records import FailureRecords
from .rules.ledger import Ledger
from .run import Run
from .state import Progress, State
from .step import TrainingStep
from .update import Updater
from .validation import Validator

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
      extra_state: Objects of yours that have ``state_dict()`` and ``load_state_dict()``, by name.
        The checkpoints that the guard writes hold each one's state under its name, and
        :meth:`resume_unfinished` restores it. It is asked for within :meth:`step` too.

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
        extra_state: Mapping[str, Any] | None = None,
    ) -> None:
        bare, compiled, group = unwrapped(model)
        check_optimizer(optimizer, config)
        device = optimizer.param_groups[0]["params"][0].device
        ranks = RankGroup(device, group)
        check_model(bare, ranks.world_size)
        params = IcefallParams(params)
        self._select_rows = select_rows
        self._to_replay = replay.load(config.replay) if config.replay else None
        if self._to_replay and "batch_idx_train" in params.values:  # schedules follow it
            params.values["batch_idx_train"] = self._to_replay["step"] - 1

        if params.values.get("print_diagnostics"):  # a few steps, which are no part of the run
            self._scratch = tempfile.TemporaryDirectory()
            exp_dir = self._scratch.name

        schedule = Schedule(optimizer, scheduler, config.step_scheduler)
        run = self._run = Run(
            config=config,
            ranks=ranks,
            params=params,
            exp_dir=Path(exp_dir),
            state=_fresh_state(params, schedule),
            tb_writer=tb_writer,
            listeners=listeners,
        )
        job = self._job = Job(config, run.folder, ranks, run.emit, lambda: run.state.progress.step)

        # From a batch to new weights.
        self._optimizer = Optimizer(bare, optimizer, scaler, ranks, config)
        forward = self._forward = Forward(bare, self._optimizer, amp_dtype, config, compiled)
        agreement = self._agreement = Agreement(ranks, forward)
        job.watchdog.passes = lambda: forward.extra_passes
        scorer = Scorer(forward)
        bad_cuts = BadCuts(run, forward, scorer)
        updater = Updater(run, forward, schedule)
        loaders = partial(Loaders, select_rows, forgives=not config.watch_only)
        self._feed = Feed(run, loaders(job.fetch), agreement, bad_cuts)
        self._validator = Validator(
            run=run,
            forward=forward,
            screen=bad_cuts.screen,
            loaders=loaders(job.fetch_for_validation),
            agreement=agreement,
        )

        # Watching the model, and recovering from its failures.
        records = FailureRecords(ranks, forward, run.folder)
        restorer = Restorer(
            run=run,
            model=bare,
            model_avg=model_avg,
            optimizer=self._optimizer,
            schedule=schedule,
            extra_state=extra_state or {},
        )
        snapshots = self._snapshots = Snapshots(run, restorer, self._feed)
        reference = Reference(run, select_rows)
        auditor = Auditor(
            run=run, forward=forward, scorer=scorer, reference=reference, snapshots=snapshots
        )
        monitor = Monitor(
            run=run,
            auditor=auditor,
            reference=reference,
            snapshots=snapshots,
            records=records,
            on_cpu=device.type == "cpu",
        )
        recovery = Recovery(
            run=run,
            schedule=schedule,
            restorer=restorer,
            snapshots=snapshots,
            auditor=auditor,
            monitor=monitor,
            records=records,
        )
        self._verdict = Verdict(
            run=run,
            scorer=scorer,
            auditor=auditor,
            monitor=monitor,
            restorer=restorer,
            snapshots=snapshots,
        )

        # The start, a step, an epoch, and the exit after a signal.
        self._start = Start(
            run=run,
            optimizer=self._optimizer,
            schedule=schedule,
            updater=updater,
            restorer=restorer,
            snapshots=snapshots,
            monitor=monitor,
            feed=self._feed,
        )
        self._step = TrainingStep(
            run=run,
            forward=forward,
            agreement=agreement,
            bad_cuts=bad_cuts,
            updater=updater,
            scorer=scorer,
            auditor=auditor,
            monitor=monitor,
            recovery=recovery,
            records=records,
        )
        self._epochs = Epochs(
            run=run,
            job=job,
            start=self._start,
            feed=self._feed,
            agreement=agreement,
            schedule=schedule,
            restorer=restorer,
            scorer=scorer,
            auditor=auditor,
            verdict=self._verdict,
            recovery=recovery,
        )
        self._leaving = Leaving(
            run=run,
            job=job,
            start=self._start,
            feed=self._feed,
            agreement=agreement,
            step=self._step,
            restorer=restorer,
        )

        ranks.broadcast([*bare.parameters(), *forward.buffers.all()])
        self._start.read_quarantine()
        if saved := params.values.get("stability"):
            self._start.load(saved)
        run.publish_state()

    @property
    def quarantined(self) -> set[str]:
        """The IDs of the cuts that are kept out of training."""
        return set(self._run.state.quarantine.entries)

    @property
    def base_lr(self) -> float:
        """The rate in force."""
        return self._run.state.ledger.base_lr

    @property
    def rollbacks(self) -> int:
        """How many rollbacks the run has had, restarts included."""
        return len(self._run.state.ledger.rollbacks)

    @property
    def is_leaving(self) -> bool:
        """Whether a signal has asked this process to save and exit before its next batch."""
        return self._job.signal is not None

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
        self._start.keep_earlier_records()
        self._feed.is_open = True
        try:
            with self._reporting_errors():
                try:
                    yield from self._epochs.batches(loader)
                except Interrupted:
                    self._start.begin()  # as the other ranks do before their step
                    self._leaving.save_and_exit(between_steps=True)
                except RankLeaves:
                    self._leaving.save_and_exit(between_steps=False)
        finally:
            self._feed.is_open = False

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
        run, job = self._run, self._job
        if self._to_replay:
            report = replay.replay(self._to_replay, self._forward, loss_fn)
            if run.ranks.rank == 0:
                print(report)
            raise SystemExit(0)
        rows = CutBatch(batch, self._select_rows, self._feed.origins)
        try:
            self._start.begin(in_step=True)
            if job.signal and not self._feed.is_open:
                self._leaving.save_and_exit(between_steps=True)
            if self._epochs.only_wants_loss_fn:
                return self._step.take_loss_fn(rows, loss_fn)
            number = run.params.next_step(run.state.progress.step, holds=update is False)
            if not job.begin_step(number, rows):
                fatal = events.FatalBatch(number, cut_ids=rows.all_names(), rank=run.ranks.rank)
                run.emit(fatal)
                self._agreement.pass_on(fatal)
                rows = CutBatch(empty_batch())
            self._before_step()
            return self._step.run(number, rows, loss_fn, update)
        except RankLeaves:
            self._forward.undo()
            self._leaving.save_and_exit(between_steps=False)
        except Exception as error:
            if not self._forward.device_is_dead():
                self._report_error(error)
                raise
            first = self._forward.first_error or error
            run.emit(
                events.DeviceDead(
                    run.params.batch_idx_train or run.state.progress.step + 1,
                    cut_ids=rows.all_names(),
                    where=run.ranks.whereabouts(),
                    error=describe(first),
                )
            )
            job.device_died()
            raise first from None
        finally:
            job.end_step()
            run.publish_state()

    def finish(self, problem: str | None = None) -> None:
        """Audit the final weights, put them on disk, and log the verdict. All ranks must call.

        :meth:`batches` does this by itself where ``params`` has ``cur_epoch`` and ``num_epochs``.

        Args:
          problem: What a check of your own has found wrong with the model. The run then ends as
            stopped, with these words.

        Raises:
          TrainingAborted: They are not sound, and the model is left at its last good point. Or they
            cannot be audited, or saved.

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
        if not self._run.params.values.get("print_diagnostics"):
            with self._reporting_errors():
                self._epochs.finish(problem)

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
        with self._reporting_errors():
            return self._step.flush()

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
        self._optimizer.drop_held()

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
        total = self._validator.validate(loader, loss_fn)
        self._verdict.after_validation()
        self._run.publish_state()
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
        (3, 1, True)
        """
        return copy.deepcopy(self._run.state.as_dict())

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
        self._run.publish_state()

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
        self._run.publish_state()

    def resume_unfinished(self) -> bool:
        """If the exp dir holds a run of this same command, go on with it.

        Call it last before the loop over ``range(params.start_epoch, ...)``. From the run's
        furthest intact checkpoint or snapshot it restores the guard, all that the guard was given,
        and ``params.start_epoch``. The next :meth:`batches` goes on at the next batch. For a run
        that has finished, that range is empty. Checkpoints that lie beyond the start are set aside.

        Returns:
          Whether there was such a run.

        Raises:
          InputError: The exp dir holds another command's run, and this one names no start. Or the
            run was cut off within an epoch whose batches did not come from :meth:`batches`.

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
        went_on = self._start.resume_unfinished()
        self._run.publish_state()
        return went_on

    def _before_step(self) -> None:
        run = self._run
        self._epochs.steps_taken += 1
        if self._epochs.steps_taken % _HEARTBEAT_EVERY == 0:
            run.emit(events.Heartbeat(run.state.progress.step))
        self._start.write_ledger()
        if run.params.is_due("save_every_n", run.state.progress.step):
            self._start.named_files.put_back()
        if self._optimizer.refresh():  # a module was added, which the newest snapshot lacks
            self._forward.buffers = BuffersAndRng(self._forward.model, self._optimizer.device)
            self._agreement.snapshot_gone = True
            run.state.signature = self._optimizer.signature()
        elif run.ranks.rank == 0:
            self._agreement.snapshot_gone = self._snapshots.newest_is_gone()

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        """Around a public method that can change the state or end the run."""
        try:
            yield
        except Exception as error:
            self._report_error(error)
            raise
        finally:
            self._run.publish_state()

    def _report_error(self, error: Exception) -> None:
        run = self._run
        if isinstance(error, TrainingAborted):
            self._job.stopped()
        else:
            step = run.state.progress.step
            run.emit(events.Crashed(step, error=describe(error), rank=run.ranks.rank))


def _fresh_state(params: IcefallParams, schedule: Schedule) -> State:
    lr = params.values[params.lr_key] if params.lr_key else schedule.guess_base_lr()
    if not lr > 0:
        raise InputError(f"The learning rate is {lr}; give a positive one.")
    return State(
        ledger=Ledger(run=uuid.uuid4().hex, asked_lr=lr, base_lr=lr),
        progress=Progress(step=params.values.get("batch_idx_train", 0)),
        rates=Rates(first_group_lr_ratio=schedule.first_group_lr_ratio(lr, {}, params.lr_key)),
    )
