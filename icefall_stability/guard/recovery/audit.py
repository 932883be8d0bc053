"""Experiments on all ranks: are the weights finite, and how do they compare with the best?"""

from __future__ import annotations

import contextlib
import logging
import math
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import torch

from ...events import Cause
from ...files import Unreadable
from ..compute.forward import Forward
from ..compute.scorer import Scorer
from ..compute.tensors import first_non_finite, total_norm
from ..data.batch import Sample
from ..rules import damage
from ..rules.alarms import JUMP_BATCHES
from ..rules.comparison import Comparison, Losses
from ..rules.evidence import Failure
from ..rules.retention import Snapshot
from ..run import Run
from .reference import ROWS, Reference
from .snapshots import Snapshots


class Auditor:
    """No method changes the model. All ranks must call them together, except :meth:`add_batch`."""

    def __init__(
        self,
        *,
        run: Run,
        forward: Forward,
        scorer: Scorer,
        reference: Reference,
        snapshots: Snapshots,
    ) -> None:
        self._run = run
        self._forward = forward
        self._scorer = scorer
        self._reference = reference
        self._snapshots = snapshots
        self._latest: deque[Sample] = deque(maxlen=JUMP_BATCHES)
        self._since_save = 0
        self.may_have_saved = False
        """A run that resumes here would have none of the earlier batches, so no run uses them."""
        self.last_good_batch: Sample | None = None
        self.best_is_lost = False
        """The last comparison had only the best snapshot's recorded losses."""

    def add_batch(self, sample: Sample, is_accepted: bool = True) -> None:
        """A batch with a finite gradient. One that is skipped as a spike is data too."""
        if not sample.rows:
            return
        self._latest.append(sample)
        self._since_save = 1 if self.may_have_saved else self._since_save + 1
        self.may_have_saved = False
        if is_accepted:
            self.last_good_batch = sample
            if self._run.ranks.rank == 0:
                self._reference.offer(sample)

    def check_weights(self, optimizer_too: bool = False) -> Failure | None:
        """Look for a weight, a buffer or perhaps a moment that is not finite on some rank."""
        forward, ranks, buffers = self._forward, self._run.ranks, self._forward.buffers.watched()
        tensors = [*forward.optimizer.parameters, *(tensor for _, tensor in buffers)]
        if optimizer_too:
            tensors += forward.optimizer.moments()
        norms = ranks.exchange(total_norm(tensors, forward.device)[None])
        if math.isfinite(sum(map(sum, norms))):
            return None

        named = dict([*forward.model.named_parameters(), *buffers])
        name = first_non_finite(named.items())
        is_only_huge = name is not None and bool(named[name].isfinite().all())
        found = [pair for pair in ranks.gather((name, is_only_huge)) if pair[0]]
        if not found:
            return Failure(Cause.OPTIMIZER if optimizer_too else Cause.NON_FINITE)
        name, is_only_huge = found[0]  # its norm has overflowed, which updates can bring about
        return Failure(Cause.NON_FINITE if is_only_huge else Cause.WEIGHTS, where=name)

    def compare(self, *, thorough: bool, training: bool = False) -> Comparison:
        """Measure the present weights, and then the best snapshot's, under today's ``loss_fn``.

        Args:
          thorough: Also measure each rank's latest batches, and test all of the reference for
            whether its audio matters. Otherwise the best's recorded losses may do.
          training: Measure in training mode.
        """
        state, self.best_is_lost = self._run.state, False
        with self._trying_other_weights():
            present = self._measure(thorough, training)
            recorded = self._against(present, state.best_losses)
            if not (thorough or training) and damage.is_unchanged(recorded):
                return recorded
            best = self._measure_snapshot(state.best_snapshot, thorough, training)
        if best is None:
            self.best_is_lost = True
            return recorded
        if not training:
            state.best_losses = best.on_reference()
        return self._against(present, best)

    def compare_snapshot(self, snapshot: Snapshot) -> Comparison | None:
        """The same for a snapshot's weights in place of the present ones. None if it is lost."""
        state = self._run.state
        with self._trying_other_weights():
            own = self._measure_snapshot(snapshot, thorough=True)
            best = self._measure_snapshot(state.best_snapshot, thorough=True) or state.best_losses
        return None if own is None else self._against(own, best)

    def first_unfamiliar_cuts(self, comparison: Comparison) -> tuple[str, ...]:
        """The cuts of each rank's first batch, among its latest, that is unfamiliar to the best."""
        ranks = self._run.ranks
        losses = comparison.best.latest[ranks.rank] if comparison.best.latest else []
        samples = list(self._latest)[len(self._latest) - len(losses) :]
        unfamiliar = [s for s, loss in zip(samples, losses) if comparison.is_unfamiliar(loss)]
        names = unfamiliar[0].batch.all_names() if unfamiliar else []
        return tuple(name for theirs in ranks.gather(names) for name in theirs)

    def failing_devices(self) -> str:
        """The ranks on which the best weights fail on a batch that has passed before, if any."""
        ranks, batch = self._run.ranks, self.last_good_batch
        with self._trying_other_weights():
            is_loaded = self._load(self._run.state.best_snapshot)
            fails = is_loaded and batch is not None and not self._scorer.can_train_on(batch)
        return "; ".join(filter(None, ranks.gather(ranks.whereabouts() if fails else "")))

    def _against(self, losses: Losses, best: Losses) -> Comparison:
        highest_loss = self._run.state.progress.alarms.loss.highest_mean
        return Comparison(losses, best, highest_loss=highest_loss)

    def _measure(self, thorough: bool, training: bool) -> Losses:
        """The losses of the weights that are in the model."""
        ranks, scorer = self._run.ranks, self._scorer
        if scorer.loss_fn is None:  # a resumed run has none before its first step
            return Losses()
        samples = self._reference.samples() if ranks.rank == 0 else {}
        latest = [s.at_most(ROWS) for s in list(self._latest)[-self._since_save :] if thorough]
        tested = list(samples) if thorough else list(samples)[:JUMP_BATCHES]
        swapped = {key: other for key in tested if (other := samples[key].with_other_audio())}
        latest_swapped = [other for sample in latest if (other := sample.with_other_audio())]
        if len(latest_swapped) < len(latest):  # they could not be paired
            latest_swapped = []

        every = [*samples.values(), *swapped.values(), *latest, *latest_swapped]
        losses = iter(scorer.losses(every, training))
        own = Losses(
            reference=dict(zip(samples, losses)),
            with_other_audio=dict(zip(swapped, losses)),
            latest=[list(islice(losses, len(latest)))],
            latest_with_other_audio=[list(losses)],
        )
        gathered = ranks.gather(own)
        return replace(
            gathered[0],
            latest=[theirs.latest[0] for theirs in gathered],
            latest_with_other_audio=[theirs.latest_with_other_audio[0] for theirs in gathered],
        )

    def _measure_snapshot(
        self, snapshot: Snapshot | None, thorough: bool, training: bool = False
    ) -> Losses | None:
        return self._measure(thorough, training) if self._load(snapshot) else None

    def _load(self, snapshot: Snapshot | None) -> bool:
        """Put a snapshot's weights into the model. Returns False if it is lost."""
        run, model = self._run, self._forward.model

        def load() -> bool:
            assert snapshot is not None
            try:
                model.load_state_dict(self._snapshots.weights(snapshot), strict=False)
            except Unreadable:
                raise
            except Exception as error:  # a damaged file can raise anything
                logging.warning(f"Passing over the snapshot of step {snapshot.step}: {error!r}")
                return False
            return True

        if snapshot is None or not run.ranks.on_rank_zero(load):
            return False
        run.ranks.broadcast([*model.parameters(), *self._forward.buffers.all()])
        return True

    @contextlib.contextmanager
    def _trying_other_weights(self) -> Iterator[None]:
        """The ranks' weights are the same, so rank 0 alone keeps them meanwhile. Even a change of
        mode can alter them, as in a LoRA layer."""
        ranks, weights = self._run.ranks, list(self._forward.model.parameters())
        present = self._snapshots.on_host(weights) if ranks.rank == 0 else []
        try:
            with self._scorer.leaving_no_trace():
                yield
        finally:
            with torch.no_grad():
                for weight, values in zip(weights, present):
                    weight.copy_(values)
        ranks.broadcast(weights)
