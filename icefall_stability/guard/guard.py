"""The public face of the guard."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from . import notices, resume
from .action import Actor
from .agreement import agree, agree_on_the_end
from .config import GuardConfig
from .loader import Loaders
from .passes import LossFn
from .quarantine import Blame
from .recovery import Recovery
from .rows import Rows
from .run import Run
from .step import Step
from .validation import Validator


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
    ) -> None:
        run = self._run = Run(
            model, optimizer, scheduler, scaler, Path(exp_dir), params, model_avg, amp_dtype, config
        )
        self._recovery = Recovery(run)
        self._actor = Actor(run, self._recovery)
        self._validator = Validator(run)
        self._loaders = Loaders()
        self._unreadable: list[Blame] = []
        self._control: Rows | None = None
        self._begun = False
        self._rate_is_anchored = False
        run.ranks.copy_from_leader([*run.model.parameters(), *run.passes.rewind.buffers()])
        resume.load_quarantine(run, {})
        if run.params.get("stability"):
            self.load_state_dict(run.params["stability"])
        run.publish()

    @property
    def quarantined(self) -> set[str]:
        """The IDs of the cuts that are kept out of training."""
        return set(self._run.quarantine.ids)

    @property
    def base_lr(self) -> float:
        """The rate in force."""
        return self._run.state.ledger.base_lr

    @property
    def rollbacks(self) -> int:
        """How many rollbacks the run has had, restarts included."""
        return len(self._run.state.ledger.setbacks)

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Iterate a DataLoader without its unreadable and quarantined cuts.

        Meanwhile its sampler's ``state_dict()`` counts the batches that you have been given,
        not those fetched ahead. A batch can be left with no cut: call :meth:`step` all the same,
        so that the ranks stay together.
        """
        run = self._run
        for batch, unreadable in self._loaders.iterate(loader, run.quarantine.not_to_load()):
            self._unreadable += unreadable
            if unreadable and run.ranks.world_size == 1:
                notices.quarantine(run, unreadable, 0, Rows(batch).shape())
            if run.quarantine.ids:
                rows = Rows(batch)
                kept = rows.without(run.quarantine.ids)
                batch = batch if len(kept) == len(rows) else rows.take(kept)
            yield batch
        agree_on_the_end(run)
        if self._begun:
            self._actor.end_epoch()
            run.publish()

    def step(self, batch: Any, loss_fn: LossFn) -> Step:
        """Train on one batch: forward, backward, scaler, optimizer, scheduler and ``zero_grad``.

        Args:
          batch: From lhotse's ``K2SpeechRecognitionDataset``. Any other kind is guarded as a
            whole: it is never split, and none of its cuts is named.
          loss_fn: ``loss_fn(model, batch)`` returns the loss or ``(loss, info)``. It gets the
            bare module and a copy of the batch, and may be called again on parts of it.

        Raises:
          TrainingAborted: Recovery has failed. The message is a report.
        """
        run, progress = self._run, self._run.state.progress
        counter = run.params.get("batch_idx_train")
        if not self._begun:
            self._begin(counter)
        self._actor.batch_idx_train = counter if counter != run.last_counter else None
        run.last_counter = counter
        progress.step = self._actor.batch_idx_train or progress.step + 1
        self._recovery.save_ledger()
        run.updater.refresh()

        rows = Rows(batch)
        unreadable, self._unreadable = self._unreadable, []
        dev_incidents, self._validator.unreported = self._validator.unreported, []
        try:
            agreed = agree(run, rows, loss_fn, self._control, unreadable, dev_incidents)
            step = self._actor.act(agreed, rows, loss_fn)
            if step.counted and len(agreed.own.rows) == len(rows) > 0:
                self._control = rows
            return step
        finally:
            run.publish()

    def flush(self) -> bool:
        """Apply an unfinished accumulation now, and return whether the weights changed.

        Checkpoints hold no gradients, so call it before you save if you want exact resume.
        """
        if not self._run.updater.held:
            return False
        applied = self._actor.update(math.nan) is not None
        self._run.publish()
        return applied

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
        return copy.deepcopy(self._run.publish())

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Take up a saved state, and put its rate in force unless a lower one is asked for.

        None, as from ``checkpoint.get("stability")`` on a stock checkpoint, is accepted.
        """
        run = self._run
        if state:
            resume.load_state(run, state)
            run.updater.drop_held()
            self._begun = False
            self._actor.just_loaded = self._rate_is_anchored = True
        resume.enforce_rate(run)
        run.publish()

    def resume(self, checkpoint: Mapping[str, Any] | None) -> None:
        """:meth:`load_state_dict` for a whole checkpoint, with warnings for what it lacks.

        Call it after you have loaded the optimizer and the scheduler. None is a fresh start.
        """
        if checkpoint is None:
            return
        run = self._run
        if not checkpoint.get("stability"):
            run.state.anchor = run.rates.stock_anchor(run.asked_lr, checkpoint, run.rate_key)
            self._rate_is_anchored = True
        self.load_state_dict(checkpoint.get("stability"))
        resume.check_parts(run, checkpoint)

    def _begin(self, counter: int | None) -> None:
        """Before the first step, by when the script has restored all that it will."""
        run = self._run
        self._begun = True
        if counter:
            run.state.progress.step = counter - 1
        if not self._rate_is_anchored:
            run.state.anchor = run.rates.stock_anchor(run.asked_lr, {}, None)
        resume.enforce_rate(run)
        run.updater.zero_grad()
        self._recovery.ensure_snapshot()
