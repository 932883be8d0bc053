"""The loss of some batches under the weights that the model has now, on one rank, with no trace."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from torch.autograd.graph import saved_tensors_hooks

from ..data.batch import Sample
from .forward import Forward, LossFn, Pass
from .tensors import BuffersAndRng, in_mode, leaving_no_trace


class Scorer:
    def __init__(self, forward: Forward) -> None:
        self._forward = forward
        self.loss_fn: LossFn | None = None
        """That of the latest step. The loss's own weights change during a run."""

    @contextlib.contextmanager
    def leaving_no_trace(self) -> Iterator[None]:
        """Afterwards the buffers, the generators and the modules' own counters are as they were."""
        forward, of_the_step = self._forward, self._forward.buffers
        forward.buffers = BuffersAndRng(forward.model, forward.device)
        try:
            with leaving_no_trace(forward.model, forward.device):
                yield
        finally:
            forward.buffers = of_the_step

    def losses(self, samples: Sequence[Sample], training: bool = False) -> list[float]:
        """Each one's loss per frame, or infinity. Call it within :meth:`leaving_no_trace`.

        Every pass starts from the same random state, so two sets of weights get the same dropout.
        Running statistics are used in either mode, so that spoilt ones show.
        """
        self._forward.buffers.mark()
        with in_mode(self._forward.model, training):
            return [self._loss_per_frame(sample) for sample in samples]

    def can_train_on(self, sample: Sample) -> bool:
        """Whether its forward and backward pass work. Call it within :meth:`leaving_no_trace`."""
        forward = self._forward
        assert self.loss_fn is not None
        forward.buffers.mark()
        fault = forward.fault_of(
            forward.run(sample.batch, sample.rows, self.loss_fn, backward=True)
        )
        forward.optimizer.zero_grad()
        return fault is None

    def _loss_per_frame(self, sample: Sample) -> float:
        forward = self._forward
        for fp32 in (False, True) if forward.uses_half else (False,):
            # Gradients stay enabled, as icefall's losses assert, but no activation is kept.
            with saved_tensors_hooks(lambda tensor: None, lambda packed: packed):
                result = self._run(sample, fp32)
            if result.error is not None:  # the loss may need training's outputs, or its own graph
                with in_mode(forward.model, training=True):
                    result = self._run(sample, fp32)
            if result.loss is not None and math.isfinite(loss := float(result.loss)):
                summed = loss * len(sample.rows) if forward.loss_is_mean else loss
                return summed / max(sample.batch.frames(sample.rows), 1)
        return math.inf

    def _run(self, sample: Sample, fp32: bool) -> Pass:
        assert self.loss_fn is not None
        forward = self._forward
        result = forward.run(sample.batch, sample.rows, self.loss_fn, backward=False, fp32=fp32)
        forward.buffers.restore()
        return result
