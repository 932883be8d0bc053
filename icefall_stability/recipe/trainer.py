"""The training loop, as a user's icefall script would have it with the guard in place."""

from __future__ import annotations

import logging
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .. import RankGroup, Step, WarmupAnneal, check_grad_scale, save_checkpoint
from ..testing import Fault, inject
from . import ranks
from .corpus import Corpus
from .data import learnable_cuts, plain_loader, seed_for, train_loader
from .exported import load_exported
from .losses import Loss, Metrics
from .models import build_guard, build_model, build_optimizer, build_scaler, build_scheduler
from .progress import Progress, failure_to_learn
from .settings import Settings
from .tokens import load_tokenizer
from .zipformer import HiddenState

_TOT_LOSS_DECAY = 1 - 1 / 200
_SCHEDULES_END = 100_000
"""A batch count past the heavy dropout and layer skipping of a new Zipformer."""


class Trainer:
    """One rank's share of a run. All ranks build it and call :meth:`run`.

    A restart is exact because no random state lasts: each step, and each cut's augmentation, is
    seeded by its position, and everything else is in the checkpoint.
    """

    def __init__(
        self,
        settings: Settings,
        corpus: Corpus,
        params: dict[str, Any],
        checkpoint: dict[str, Any] | None,
        faults: Sequence[Fault] = (),
        writer: Any = None,
    ) -> None:
        self.settings, self.params, self.progress = settings, params, Progress()
        self.exp_dir = Path(params["exp_dir"])
        self.group = RankGroup()
        self.writer = writer
        self._is_in_step = False
        tokenizer = load_tokenizer(corpus.tokenizer)
        self.loss = Loss(settings.loss, tokenizer)
        torch.manual_seed(settings.seed)
        self.model = build_model(settings, tokenizer.get_piece_size()).to(ranks.device())
        self.hidden = HiddenState(self.model)
        self.optimizer = build_optimizer(settings, self.model)
        self.scheduler = build_scheduler(settings, self.optimizer)
        self.scaler = build_scaler(settings)
        self.train_dl = train_loader(corpus, settings)
        self.valid_dl = plain_loader(learnable_cuts(corpus, settings, "dev"), settings)
        if checkpoint is not None:
            self._load(checkpoint)
        self.guard = build_guard(
            settings,
            self.model,
            self.optimizer,
            self.scheduler,
            self.scaler,
            params,
            tb_writer=writer,
            extra_state={"progress": self},
        )
        self.guard.resume(checkpoint)
        went_on = self.guard.resume_unfinished()
        if settings.finetune_ckpt and checkpoint is None and not went_on:
            pretrained = load_exported(Path(settings.finetune_ckpt))
            self.model.load_state_dict(pretrained.model.state_dict())
        # An epoch's file that the guard has written does not count that epoch yet.
        if self.progress.epochs_done < params["start_epoch"] - 1:
            self.progress.end_epoch(params["start_epoch"] - 1)
        params["cur_epoch"] = params["start_epoch"]
        self.faults = faults

    def run(self) -> None:
        """Train up to the last epoch."""
        progress = self.progress
        epochs = range(self.params["start_epoch"], self.settings.num_epochs + 1)
        if not epochs:
            logging.info(f"Already trained to epoch {progress.epochs_done}; see --num-epochs.")
        elif self._missed_validation() and not self.params.get("guard_replay"):
            self._validate()
            if not self.params["batch_idx_train"] and not self.settings.finetune_ckpt:
                progress.untrained_loss = progress.valid_loss
        for epoch in epochs:
            self.params["cur_epoch"] = self.train_dl.dataset.epoch = epoch
            self.train_dl.sampler.set_epoch(epoch - 1)
            if not isinstance(self.scheduler, WarmupAnneal):
                self.scheduler.step_epoch(epoch - 1)
            self._train_one_epoch(epoch)
            if progress.updates_since_validation:
                self._validate()
            progress.end_epoch(epoch)
            self._save(f"epoch-{epoch}.pt")
        self.guard.finish(failure_to_learn(progress, self.params["batch_idx_train"]))

    def state_dict(self) -> dict[str, Any]:
        """The ``progress`` entry of the checkpoints that the guard writes."""
        progress = replace(self.progress, hidden_states=[self.hidden.state()])
        if self._is_in_step:  # it is a snapshot, and the loop has yet to count that step
            progress.batches_done += 1
            progress.batches_seen += 1
            progress.updates_since_validation = (progress.updates_since_validation or 0) + 1
        return vars(progress)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.progress = Progress(**state)
        states = self.progress.hidden_states
        self.hidden.load(states[self.group.rank % len(states)])

    def _missed_validation(self) -> bool:
        """The first one, or one that a signal has cut short."""
        since = self.progress.updates_since_validation
        due_after = self.settings.valid_interval if self.progress.batches_done else 1
        return since is None or since >= due_after

    def _train_one_epoch(self, epoch: int) -> None:
        settings, progress = self.settings, self.progress
        length = self.train_dl.sampler.num_batches
        batches = tqdm(
            self.guard.batches(self.train_dl),
            desc=f"Epoch {epoch}/{settings.num_epochs}",
            initial=progress.batches_done,
            total=length,
            leave=False,
            disable=True if self.group.rank else None,
        )
        save_is_due = holds_gradient = False
        rollbacks = self.guard.rollbacks
        for batch_idx, batch in enumerate(batches, start=progress.batches_done):
            if self.guard.rollbacks > rollbacks:  # at the end of the data
                self._forget_abandoned()
                save_is_due, holds_gradient = True, False
            step = self._step(batch, epoch, batch_idx)
            rollbacks = self.guard.rollbacks
            progress.batches_done += 1
            if step.counted and step.info:
                progress.tot_loss = dict(Metrics(progress.tot_loss) * _TOT_LOSS_DECAY + step.info)
            if step.rolled_back:
                self._forget_abandoned()
            if batch_idx % settings.log_interval == 0 or progress.batches_done == length:
                self._log_batch(step, batch_idx, len(batch["supervisions"]["text"]))
            if step.applied:
                progress.updates_since_validation = (progress.updates_since_validation or 0) + 1
                if progress.updates_since_validation >= settings.valid_interval:
                    self._validate()

            count = self.params["batch_idx_train"]
            save_is_due |= step.rolled_back or count % settings.save_every_n == 0
            holds_gradient = (holds_gradient or step.counted) and not (
                step.applied or step.rolled_back
            )
            if save_is_due and not holds_gradient:  # a checkpoint has no room for half an update
                self._save(f"checkpoint-{count}.pt", settings.keep_last_k)
                save_is_due = False
        if self.guard.flush():
            progress.updates_since_validation = (progress.updates_since_validation or 0) + 1

    def _step(self, batch: dict[str, Any], epoch: int, batch_idx: int) -> Step:
        seed = seed_for("step", self.settings.seed, epoch, batch_idx, self.group.rank)
        random.seed(seed)
        torch.manual_seed(seed)
        count = self.params["batch_idx_train"]
        pretraining = _SCHEDULES_END if self.settings.finetune_ckpt else 0
        self.hidden.set_batch_count(pretraining + count * self._batch_weight())
        self.loss.warmed_up = min(
            count / self.settings.accumulate / max(self.settings.warmup_steps, 1), 1
        )
        self.params["batch_idx_train"] += 1
        number = self.progress.batches_seen + 1
        self._is_in_step = True
        step = self.guard.step(*inject(self.faults, number, batch, self.loss))
        self._is_in_step = False
        self.progress.batches_seen = number
        check_grad_scale(self.scaler, batch_idx, params=self.params)
        return step

    def _batch_weight(self) -> float:
        """Zipformer's schedules count batches of 600 s; a short run's batches count in full."""
        return max(self.settings.max_duration * self.group.world_size / 600, 1.0)

    def _forget_abandoned(self) -> None:
        progress = self.progress
        progress.tot_loss = {}
        if progress.best_step > self.params["batch_idx_train"]:
            progress.best_loss, progress.best_weights = math.inf, None

    def _log_batch(self, step: Step, batch_idx: int, batch_size: int) -> None:
        if not step.counted or not step.info:
            return  # the guard has logged why
        total, rate = Metrics(self.progress.tot_loss), self.optimizer.param_groups[0]["lr"]
        scalars = {"learning_rate": rate}
        line = (
            f"Epoch {self.params['cur_epoch']}, batch {batch_idx}, loss[{step.info}],"
            f" tot_loss[{total}], batch size: {batch_size}, lr: {rate:.2e}"
        )
        if self.scaler is not None:
            scalars["grad_scale"] = self.scaler.get_scale()
            line += f", grad_scale: {scalars['grad_scale']}"
        if step.applied:
            scalars["grad_norm"] = step.grad_norm
            line += f", grad_norm: {step.grad_norm:.4g}"
        logging.info(line)
        self._write("train/", scalars)
        self._write("train/current_", step.info.per_frame())
        self._write("train/tot_", total.per_frame())

    def _validate(self) -> None:
        progress, epoch = self.progress, self.params["cur_epoch"]
        self.group.broadcast(list(self.model.buffers()))  # judge the model that rank 0 saves
        self.model.eval()
        mine = self.guard.validate(self.valid_dl, self.loss)
        self.model.train()
        if any(self.group.gather(self.guard.is_leaving)):
            return  # a signal has cut it short, and it is still due
        progress.updates_since_validation = 0
        info = sum(map(Metrics, self.group.gather(dict(mine or {}))), Metrics())
        logging.info(f"Epoch {epoch}, validation: {info}")
        self._write("train/valid_", info.per_frame())

        loss = progress.valid_loss = info.per_frame().get("loss", math.inf)
        if isinstance(self.scheduler, WarmupAnneal) and self.scheduler.step_validation(loss):
            logging.info(f"No new best in {self.settings.patience} validations: annealing.")
            if self.settings.return_to_best and progress.best_weights and loss > progress.best_loss:
                logging.info(f"Returning to the weights of step {progress.best_step}.")
                self.model.load_state_dict(progress.best_weights)
        if loss < progress.best_loss:
            progress.best_loss, progress.best_epoch = loss, epoch
            progress.best_step = self.params["batch_idx_train"]
            weights = self.model.state_dict().items() if self.settings.return_to_best else ()
            progress.best_weights = {k: v.to("cpu", copy=True) for k, v in weights} or None
            self._save("best-valid-loss.pt")

    def _write(self, prefix: str, scalars: dict[str, float]) -> None:
        if self.writer is not None:
            for name, value in scalars.items():
                self.writer.add_scalar(prefix + name, value, self.params["batch_idx_train"])

    def _save(self, name: str, keep_last_k: int | None = None) -> None:
        progress = self.progress
        progress.hidden_states = self.group.gather(self.hidden.state())
        best = {"best_valid_loss": progress.best_loss, "best_valid_epoch": progress.best_epoch}
        self.group.on_rank_zero(
            lambda: save_checkpoint(
                self.exp_dir / name,
                self.model,
                params={**self.params, **best, "progress": vars(progress)},
                optimizer=self.optimizer,
                scheduler=self.scheduler,
                scaler=self.scaler,
                sampler=self.train_dl.sampler,
                keep_last_k=keep_last_k,
            )
        )

    def _load(self, checkpoint: dict[str, Any]) -> None:
        self.model.load_state_dict(checkpoint["model"])
        # The guard warns of any that is missing.
        owners = {
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "grad_scaler": self.scaler,
        }
        for key, owner in owners.items():
            if owner is not None and checkpoint.get(key):
                owner.load_state_dict(checkpoint[key])
        if "progress" in checkpoint:
            self.load_state_dict(checkpoint["progress"])
        ends_epoch = Path(checkpoint["filename"]).name.startswith("epoch-")
        if not ends_epoch and checkpoint.get("sampler"):
            self.train_dl.sampler.load_state_dict(checkpoint["sampler"])
        self.params["start_epoch"] = checkpoint["cur_epoch"] + ends_epoch
        self.params["batch_idx_train"] = checkpoint["batch_idx_train"]
