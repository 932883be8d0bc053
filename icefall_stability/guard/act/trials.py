"""Experiments on all ranks: are the weights finite, and how do a snapshot's compare?"""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...distributed import RankGroup
from ...events import Cause
from ..local.audit import Auditor, Sample
from ..local.forward import Forward
from ..local.tensors import first_non_finite, total_norm
from ..policy.actions import Audit, Failure, TryWeights
from ..policy.observations import Audited, Losses, Tried
from ..policy.state import Snapshot, State
from .optimization import Optimization
from .snapshots import Snapshots


class Trials:
    """All ranks must call each method together. None changes the run."""

    def __init__(
        self,
        ranks: RankGroup,
        forward: Forward,
        auditor: Auditor,
        optimization: Optimization,
        snapshots: Snapshots,
    ) -> None:
        self._ranks = ranks
        self._forward = forward
        self._auditor = auditor
        self._optimization = optimization
        self._snapshots = snapshots

    def flaw(self, optimizer_too: bool = False) -> Failure | None:
        """A weight, a buffer or perhaps the optimizer's state, that is not finite on some rank."""
        forward, buffers = self._forward, self._forward.buffers.watched()
        moments = self._optimization.moments() if optimizer_too else []
        tensors = [*self._optimization.parameters, *(t for _, t in buffers), *moments]
        norms = self._ranks.exchange(total_norm(tensors, forward.device)[None])
        if all(math.isfinite(norm) for (norm,) in norms):
            return None
        own = first_non_finite([*forward.model.named_parameters(), *buffers])
        name = next(filter(None, self._ranks.gather(own)), None)
        return Failure(Cause.OPTIMIZER if optimizer_too and not name else Cause.WEIGHTS, name)

    def audit(self, action: Audit, state: State) -> Audited:
        flaw = None if action.failure else self.flaw(optimizer_too=True)
        if action.failure or action.final:  # a rollback needs that memory, or nothing does
            self._snapshots.release()
        sample = self._auditor.sample(action.final)
        own = [sum(batch.lengths[row] for row in rows) for batch, rows in sample]
        frames = [n for theirs in self._ranks.gather(own) for n in theirs]
        measured: dict[Snapshot, Losses] = {}

        def measure(snapshots: Sequence[Snapshot]) -> None:
            for snapshot in snapshots:
                if self._load(snapshot, state):
                    measured[snapshot] = self._measure(sample)

        with self._leaving_no_trace():
            present = self._measure(sample)
            measure(action.snapshots)
            if len(measured) < max(len(action.snapshots), 1):
                measure(self._ranks.on_rank_zero(lambda: self._snapshots.stand_ins(state)))
        paths = {s.updates: str(self._snapshots.path(s, state)) for s in measured}
        return Audited(action, frames, present, measured, paths, flaw)

    def try_weights(self, action: TryWeights, state: State) -> Tried:
        with self._leaving_no_trace():
            loaded = any(self._load(snapshot, state) for snapshot in action.verified)
            fails = loaded and not self._auditor.passes()
        me = self._ranks.whereabouts()
        return Tried(action.failure, list(filter(None, self._ranks.gather(me if fails else ""))))

    def _measure(self, sample: Sample) -> Losses:
        ranks = self._ranks.gather(self._auditor.measure(sample))
        tested = [losses.hearing for losses in ranks if losses.hearing]
        hearing = (sum(h[0] for h in tested), sum(h[1] for h in tested)) if tested else None
        return Losses([value for losses in ranks for value in losses.values], hearing)

    def _load(self, snapshot: Snapshot, state: State) -> bool:
        """Put a snapshot's weights into the model, unless it is lost."""

        def load() -> bool:
            try:
                weights = self._snapshots.weights(snapshot, state)
                self._forward.model.load_state_dict(weights, strict=False)
            except Exception as error:  # a damaged file can raise anything
                logging.warning(f"Passing over the snapshot of step {snapshot.step}: {error!r}")
                return False
            return True

        loaded = self._ranks.on_rank_zero(load)
        if loaded:
            self._ranks.broadcast([*self._weights(), *self._forward.buffers.all()])
        return loaded

    def _weights(self) -> list[Tensor]:
        return list(self._forward.model.parameters())

    @contextlib.contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """The ranks' weights are the same, so rank 0 alone keeps them meanwhile."""
        weights = self._weights()
        present = self._snapshots.on_host(weights) if self._ranks.rank == 0 else []
        try:
            with self._auditor.session():
                yield
        finally:
            with torch.no_grad():
                for p, values in zip(weights, present):
                    p.copy_(values)
        self._ranks.broadcast(weights)
