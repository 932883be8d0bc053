"""Measure the model's weights on this rank's recent batches, and leave no trace."""

from __future__ import annotations

import contextlib
import math
from collections import deque
from collections.abc import Iterator, Sequence

from ..policy.observations import Losses
from ..policy.thresholds import LIMITS
from .batch import CutBatch
from .forward import Forward, LossFn, Pass
from .tensors import BuffersAndRng

Sample = Sequence[tuple[CutBatch, Sequence[int]]]
"""Batches, each with the rows that were trained on."""


class Auditor:
    """Holds the last few batches that were accepted, and the latest ``loss_fn``."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self._recent: deque[tuple[CutBatch, Sequence[int]]] = deque()
        self._since_save = 0
        self._may_have_saved = False
        self._offered: tuple[CutBatch, Sequence[int]] = (CutBatch(None), ())
        self._loss_fn: LossFn

    @property
    def last_good_batch(self) -> tuple[CutBatch, Sequence[int]] | None:
        return self._recent[-1] if self._recent else None

    def offer(self, batch: CutBatch, rows: Sequence[int], loss_fn: LossFn) -> None:
        """This step's batch, before anything is decided about it."""
        self._offered, self._loss_fn = (batch, rows), loss_fn

    def keep_batch(self) -> None:
        """The batch on offer has been accepted."""
        if not self._offered[1]:
            return
        self._recent.append(self._offered)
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

    def sample(self, final: bool) -> Sample:
        """The batches to measure on. The last audit takes all that there are."""
        return list(self._recent)[0 if final else -self._since_save :]

    @contextlib.contextmanager
    def session(self) -> Iterator[None]:
        """Afterwards the generators and the buffers are as they were."""
        before = BuffersAndRng(self._forward.model, self._forward.device)
        try:
            yield
        finally:
            before.restore()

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

    def measure(self, sample: Sample) -> Losses:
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

    def passes(self) -> bool:
        """Whether the latest good batch can be trained on, or there is none to tell by."""
        forward = self._forward
        if not self._recent:
            return True
        forward.buffers.mark()
        result = forward.run(*self._recent[-1], self._loss_fn, backward=True)
        flaw = forward.flaw_of(result)
        forward.gradients.zero_grad()
        return flaw is None

    def _loss(self, batch: CutBatch, rows: Sequence[int]) -> float:
        for fp32 in (False, True)[: 1 + self._forward.uses_half]:
            loss = self._run(batch, rows, fp32).loss
            if loss is not None and math.isfinite(value := float(loss)):
                return value * (len(rows) if self._forward.mean else 1)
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
