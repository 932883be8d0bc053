"""The four cases, and the three ways to train through each."""

import contextlib
import copy
import hashlib
import logging
import math
import random
import tempfile
from collections import Counter
from dataclasses import dataclass

import torch

from icefall_stability import GradScaleTooSmallError, Guard, TrainingAborted, check_grad_scale

from .model import CtcZipformer, icefall, tensor_cores
from .speech import TOKENS, Loader, character_error_rate, ctc_loss

RUNG, RESTARTS = 0.005, 5
"""icefall's advice, which takes five restarts to go from 0.045 to its floor of 0.02."""
EPOCHS_BACK = 3
"""About 100 steps. The newest checkpoints of a run that has collapsed overflow at any rate."""
LOG_INTERVAL = 11
SCHEDULE_SPEED = 20
"""Zipformer's own schedules last 20,000 batches, so a short run hurries through them."""


@dataclass(frozen=True)
class Case:
    title: str
    epochs: int
    warmup_batches: int
    base_lr: float = 0.045
    lr_scale: float = 1.0
    dtype: torch.dtype = torch.float16
    largest: float = math.inf


CASES = {
    "healthy": Case("Healthy", 21, 500),
    "range": Case("Outgrown range (narrowed to 128)", 21, 500, largest=128),
    "runaway": Case("Runaway in fp16", 64, 1000, lr_scale=0.2 / 0.045),
    "runaway-bf16": Case("Runaway in bf16", 64, 1000, base_lr=0.2, dtype=torch.bfloat16),
}


class Run:
    def __init__(self, case, seed, train, test):
        torch.manual_seed(seed)
        random.seed(seed)
        self.case, self.loader, self.test = case, Loader(train, seed), test
        self.losses = []
        self.checkpoints = []
        self.error = None
        self.start(case.base_lr)

    def start(self, base_lr):
        """As train.py starts: from the newest checkpoint, if there is one."""
        case, optim = self.case, icefall("optim")
        self.model = CtcZipformer(len(TOKENS))
        self.optimizer = optim.ScaledAdam(
            self.model.named_parameters(), lr=base_lr * case.lr_scale, clipping_scale=2.0
        )
        self.scheduler = optim.Eden(
            self.optimizer, 7500, 3.5, warmup_batches=case.warmup_batches, warmup_start=0.1
        )
        self.scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
        self.params = {"base_lr": base_lr, "batch_idx_train": 0, "num_epochs": case.epochs}
        if self.checkpoints:
            self.params["batch_idx_train"], states = copy.deepcopy(self.checkpoints[-1])
            for part, state in zip(self._parts(), states):
                part.load_state_dict(state)
            self.scheduler.base_lrs = [base_lr * case.lr_scale]

    def train(self, guard=None):
        """Go on to the last epoch. Returns whether the run got there."""
        scheduled = [module for module in self.model.modules() if hasattr(module, "batch_count")]
        try:
            with tensor_cores(self.case.largest):
                for epoch in range(len(self.checkpoints) + 1, self.case.epochs + 1):
                    self.params["cur_epoch"] = epoch
                    self._epoch(guard, scheduled)
        except (GradScaleTooSmallError, TrainingAborted) as error:
            self.error = str(error)
            logging.error(self.error.splitlines()[0])
            return False
        return True

    def _epoch(self, guard, scheduled):
        total = Counter()
        for batch_idx, batch in enumerate(guard.batches(self.loader) if guard else self.loader):
            for module in scheduled:
                module.batch_count = SCHEDULE_SPEED * self.params["batch_idx_train"]
            self.params["batch_idx_train"] += 1
            info = guard.step(batch, ctc_loss).info if guard else self._step(batch)
            loss = info["loss"] / info["frames"] if info else math.nan
            self.losses.append(round(loss, 3) if math.isfinite(loss) else None)
            total.update(info if math.isfinite(loss) else {"frames": info["frames"]})
            scale = check_grad_scale(
                self.scaler, self.loader.drawn, params=self.params, optimizer=self.optimizer
            )
            if info and batch_idx % LOG_INTERVAL == 0:
                logging.info(
                    f"Epoch {self.params['cur_epoch']}, batch {batch_idx}, loss[loss={loss:.4g}, ],"
                    f" tot_loss[loss={total['loss'] / total['frames']:.4g}, ],"
                    f" lr: {self.optimizer.param_groups[0]['lr']:.2e}, grad_scale: {scale}"
                )
        if not guard:
            states = copy.deepcopy([part.state_dict() for part in self._parts()])
            self.checkpoints.append((self.params["batch_idx_train"], states))

    def result(self, finished, **more):
        weights = torch.cat([weight.detach().flatten() for weight in self.model.parameters()])
        return {
            "finished": finished,
            "cer": round(character_error_rate(self.model, self.test), 1),
            "drawn": self.loader.drawn,
            "steps": self.params["batch_idx_train"],
            "base_lr": self.params["base_lr"],
            "weights": hashlib.sha256(weights.numpy()).hexdigest()[:16],
            **more,
            "losses": list(self.losses),
        }

    def _parts(self):
        return self.model, self.optimizer, self.scheduler, self.scaler

    def _step(self, batch):
        with torch.autocast("cpu", self.case.dtype):
            loss, info = ctc_loss(self.model, batch)
        self.scaler.scale(loss).backward()
        self.scheduler.step_batch(self.params["batch_idx_train"])
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return info


def guarded(run, log):
    events = []
    with tempfile.TemporaryDirectory() as exp_dir, _logging_to(log):
        guard = Guard(
            *(run.model, run.optimizer, run.scheduler, run.scaler),
            exp_dir=exp_dir,
            params=run.params,
            amp_dtype=run.case.dtype,
            listeners=[events.append],
        )
        finished = run.train(guard)
    told = [(event.kind, event.step, str(event)) for event in events if event.level > logging.DEBUG]
    return {
        "guarded": run.result(
            finished, base_lr=guard.base_lr, rollbacks=guard.rollbacks, events=told
        )
    }


def stock_then_advice(run, log):
    """The stock loop; and the same run, restarted 0.005 lower each time that it collapses."""
    with _logging_to(log):
        logging.info({**run.params, "log_interval": LOG_INTERVAL, "use_fp16": True})
        finished, restarts = run.train(), 0
    stock = run.result(finished, error=run.error)
    while not finished and restarts < RESTARTS:
        restarts += 1
        del run.checkpoints[-EPOCHS_BACK:]
        run.start(round(run.case.base_lr - restarts * RUNG, 6))
        finished = run.train()
    return {"stock": stock, "advice": run.result(finished, restarts=restarts)}


@contextlib.contextmanager
def _logging_to(path):
    """In icefall's format, for the doctor to read."""
    handler, root = logging.FileHandler(path, "w"), logging.getLogger()
    handler.setFormatter(
        logging.Formatter("%(asctime)s %(levelname)s [%(filename)s:%(lineno)d] %(message)s")
    )
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
        handler.close()
