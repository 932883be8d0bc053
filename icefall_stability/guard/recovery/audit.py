"""Experiments on all ranks: are the weights finite, and how do a snapshot's compare?"""

from __future__ import annotations

import contextlib
import logging
import math
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ...distributed import RankGroup
from ...events import Cause
from ..compute.forward import Forward, Pass
from ..compute.tensors import BuffersAndRng, first_non_finite, total_norm
from ..data.batch import CutBatch, Sample
from ..rules.comparison import Losses
from ..rules.evidence import Failure
from ..rules.retention import Snapshot
from ..rules.thresholds import LIMITS
from .snapshots import Snapshots


class Auditor:
    """Holds the last few batches that were accepted. No method changes the run."""

    def __init__(self, ranks: RankGroup, forward: Forward, snapshots: Snapshots) -> None:
        self._ranks = ranks
        self._forward = forward
        self._snapshots = snapshots
        self.on_cpu = forward.device.type == "cpu"
        self._recent: deque[Sample] = deque()
        self._since_save = 0
        self._may_have_saved = False
        self._loss_fn: Any = None

    @property
    def last_good_batch(self) -> Sample | None:
        return self._recent[-1] if self._recent else None

    def add_batch(self, sample: Sample) -> None:
        if not sample.rows:
            return
        self._recent.append(sample)
        self._since_save = 1 if self._may_have_saved else self._since_save + 1
        self._may_have_saved = False
        held = len(self._recent)
        cuts = sum(len(rows) for _, rows in self._recent) - len(self._recent[0][1])
        if held > LIMITS.most_audit_batches or (
            held > LIMITS.least_audit_batches and cuts >= LIMITS.audit_cuts
        ):
            self._recent.popleft()

    def note_save(self) -> None:
        """A run that resumes here has none of the earlier batches, so no run uses them."""
        self._may_have_saved = True

    def check_weights(self, optimizer_too: bool = False) -> Failure | None:
        """A weight, a buffer or perhaps the optimizer's state, that is not finite on some rank."""
        forward, buffers = self._forward, self._forward.buffers.watched()
        moments = forward.optimizer.moments() if optimizer_too else []
        tensors = [*forward.optimizer.parameters, *(t for _, t in buffers), *moments]
        norms = self._ranks.exchange(total_norm(tensors, forward.device)[None])
        if all(math.isfinite(norm) for (norm,) in norms):
            return None
        own = first_non_finite([*forward.model.named_parameters(), *buffers])
        name = next(filter(None, self._ranks.gather(own)), None)
        return Failure(Cause.OPTIMIZER if optimizer_too and not name else Cause.WEIGHTS, name)

    def audit(
        self, snapshots: Sequence[Snapshot], loss_fn: Any, final: bool
    ) -> tuple[list[int], Losses, dict[Snapshot, Losses]]:
        """The frames of each batch, the present weights' losses, and those of the snapshots."""
        self._loss_fn = loss_fn
        samples = list(self._recent)[0 if final else -self._since_save :]
        own = [batch.frames(rows) for batch, rows in samples]
        frames = [n for theirs in self._ranks.gather(own) for n in theirs]
        measured: dict[Snapshot, Losses] = {}

        def measure(snapshots: Sequence[Snapshot]) -> None:
            for snapshot in snapshots:
                if self._load(snapshot):
                    measured[snapshot] = self._measure_on_all_ranks(samples)

        with self._leaving_no_trace():
            present = self._measure_on_all_ranks(samples)
            measure(snapshots)
            if len(measured) < max(len(snapshots), 1):
                measure(self._ranks.on_rank_zero(self._snapshots.stand_ins))
        return frames, present, measured

    def failing_devices(self, verified: Sequence[Snapshot], loss_fn: Any) -> str:
        self._loss_fn = loss_fn
        with self._leaving_no_trace():
            fails = any(self._load(snapshot) for snapshot in verified) and not self._passes()
        return "; ".join(filter(None, self._ranks.gather(self._ranks.whereabouts() * fails)))

    def _measure_on_all_ranks(self, sample: Sequence[Sample]) -> Losses:
        ranks = self._ranks.gather(self._measure(sample))
        tested = [losses.hearing for losses in ranks if losses.hearing]
        hearing = (sum(h[0] for h in tested), sum(h[1] for h in tested)) if tested else None
        return Losses([value for losses in ranks for value in losses.values], hearing)

    def _load(self, snapshot: Snapshot) -> bool:
        """Put a snapshot's weights into the model, unless it is lost."""

        def load() -> bool:
            try:
                weights = self._snapshots.weights(snapshot)
                self._forward.model.load_state_dict(weights, strict=False)
            except Exception as error:  # a damaged file can raise anything
                logging.warning(f"Passing over the snapshot of step {snapshot.step}: {error!r}")
                return False
            return True

        loaded = self._ranks.on_rank_zero(load)
        if loaded:
            self._ranks.broadcast([*self._weights(), *self._forward.buffers.all()])
        return loaded

    def _weights(self) -> list[torch.Tensor]:
        return list(self._forward.model.parameters())

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """The ranks' weights are the same, so rank 0 alone keeps them meanwhile."""
        weights = self._weights()
        present = self._snapshots.on_host(weights) if self._ranks.rank == 0 else []
        forward, of_the_step = self._forward, self._forward.buffers
        before = BuffersAndRng(forward.model, forward.device)
        forward.buffers = BuffersAndRng(forward.model, forward.device)
        try:
            yield
        finally:
            before.restore()
            forward.buffers = of_the_step
            with torch.no_grad():
                for p, values in zip(weights, present):
                    p.copy_(values)
        self._ranks.broadcast(weights)

    @contextlib.contextmanager
    def _keeping_modes(self) -> Iterator[None]:
        """Through ``train()``, since a LoRA layer merges its weights in ``eval()``."""
        modes = [(module, module.training) for module in self._forward.model.modules()]
        try:
            yield
        finally:
            for module, training in modes:
                if module.training != training:
                    module.train(training)

    def _measure(self, sample: Sequence[Sample]) -> Losses:
        """The loss of each batch under the weights that the model has now."""
        self._forward.buffers.mark()
        with self._keeping_modes():
            values = [self._loss(batch, rows) for batch, rows in sample]
            if not (values and math.isfinite(values[-1])):
                return Losses(values)
            batch, rows = sample[-1]
            audio = batch.inputs
            if audio is None or audio.dim() < 2 or "supervisions" not in batch.batch:
                return Losses(values)  # the audio may be its own target
            # Another cut's, backwards, and halved for a loss that no order would change.
            other = (audio.roll(1, 0).flip(1) / 2).to(audio.dtype)
            return Losses(values, (values[-1], self._loss(batch.with_inputs(other), rows)))

    def _passes(self) -> bool:
        """Whether the latest good batch can be trained on, or there is none to tell by."""
        forward = self._forward
        if not self._recent:
            return True
        forward.buffers.mark()
        result = forward.run(*self._recent[-1], self._loss_fn, backward=True)
        fault = forward.fault_of(result)
        forward.optimizer.zero_grad()
        return fault is None

    def _loss(self, batch: CutBatch, rows: Sequence[int]) -> float:
        for fp32 in (False, True)[: 1 + self._forward.uses_half]:
            loss = self._run(batch, rows, fp32).loss
            if loss is not None and math.isfinite(value := float(loss)):
                return value * (len(rows) if self._forward.loss_is_mean else 1)
        return math.inf

    def _run(self, batch: CutBatch, rows: Sequence[int], fp32: bool) -> Pass:
        """Eval mode shows spoilt running statistics, but some losses need training's outputs.
        Gradients stay enabled, since icefall's losses assert that they are."""
        forward = self._forward
        for training in (False, True):
            forward.model.train(training)
            result = forward.run(batch, rows, self._loss_fn, backward=False, fp32=fp32)
            forward.buffers.restore()
            if result.error is None:
                break
        return result
