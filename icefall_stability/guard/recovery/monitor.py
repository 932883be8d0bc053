"""Watch the model's health: check its weights, audit it when that is due, and take snapshots."""

from __future__ import annotations

import math
from dataclasses import replace

from ... import events
from ...events import CAUSES, Cause, FailureKind
from ..compute.forward import LossFn
from ..data.batch import Sample
from ..reporting.records import Diagnosis, FailureRecords
from ..rules import damage, retention, spikes
from ..rules.comparison import Comparison
from ..rules.evidence import Failure, Gradient, Rejection
from ..rules.overflow import Overflows
from ..rules.retention import Snapshot
from ..rules.thresholds import LIMITS
from ..run import Run
from .audit import Auditor
from .snapshots import Snapshots


class Monitor:
    """All ranks must call each method together."""

    def __init__(
        self, *, run: Run, auditor: Auditor, snapshots: Snapshots, records: FailureRecords
    ) -> None:
        self._run = run
        self._auditor = auditor
        self._snapshots = snapshots
        self._records = records
        self._snapshot_gone = False
        self._finished_at: int | None = None
        self.loss_fn: LossFn | None = None
        self.check_weights = auditor.check_weights
        self.note_save = auditor.note_save

    @property
    def last_good_batch(self) -> Sample | None:
        return self._auditor.last_good_batch

    def add_batch(self, sample: Sample) -> None:
        self._auditor.add_batch(sample)

    def add_signals(
        self, found: Gradient, is_spike: bool, accepted: bool, rejected: Rejection | None
    ) -> None:
        state, progress = self._run.state, self._run.state.progress
        self._snapshot_gone |= found.snapshot_gone
        redone = any(report.finite_in_fp32 and report.clean for report in found.reports)
        if found.dev_rose or (redone and state.overflows.recur()):
            progress.health = progress.health._replace(alarm=True)
        if not (accepted or rejected is Rejection.SPIKE):
            return
        spikes.learn(found, state, self._run.config, new_normal=is_spike and accepted)
        norm = found.norm / found.frames
        health = progress.health.after(found.loss_per_frame, norm, found.buffers, found.deaf)
        if is_spike and accepted:
            health = health._replace(highest_norm=max(health.highest_norm, norm))
            state.counts.spikes_in_a_row = 0
        progress.health = health

    def add_dev_loss(self, loss: float) -> bool:
        """Returns whether it has risen. This alone is no collective."""
        state = self._run.state
        rose = state.progress.health.ratio(loss, state.dev_mark) > LIMITS.loss_creep
        rose = rose or not math.isfinite(loss)
        state.dev_mark = loss if rose else min(loss, state.dev_mark)
        return rose

    def after_update(self, is_flush: bool) -> Failure | None:
        run, state = self._run, self._run.state
        step = state.progress.step
        if step < run.silent_until:
            return None
        # Looking at the new weights makes a device wait, so there it is done only when they may be
        # saved next, or while the run is young or in trouble.
        must_check = (
            self._auditor.on_cpu
            or is_flush
            or run.params.is_due("save_every_n", step)
            or run.params.is_due("average_period", step)
            or state.since_rollback <= LIMITS.settled_after
            or state.suspicion is not None
            or any(state.counts.failures)
        )
        if must_check and (failure := self.check_weights()):
            return failure
        if damage.audit_is_due(state):
            return self._audit()
        return self._snapshot_if_due()

    def final_audit(self, checkpoint: str | None) -> Failure | None:
        state = self._run.state
        failure = self.check_weights(optimizer_too=True)
        comparison = self._compare(retention.snapshots_to_audit(state), final=True)
        failure = failure or damage.judge_final(comparison, state)
        if failure:
            return failure
        state.suspicion, unchecked = None, comparison.best is None
        if self._finished_at != state.progress.step:
            self._finished_at = state.progress.step
            self._run.emit(
                events.Finished(
                    step=state.progress.step,
                    ratio=None if unchecked else comparison.ratio(comparison.present),
                    ignores_audio=not unchecked and comparison.ignores_audio(),
                    quarantined=str(state.quarantine),
                    rollbacks=len(state.ledger.rollbacks),
                    lost=state.make_up.lost,
                    owed=state.make_up.owed,
                    base_lr=state.ledger.base_lr,
                    asked_lr=state.ledger.asked_lr,
                    checkpoint=checkpoint,
                )
            )
        return None

    def compare_snapshots(self) -> Comparison:
        self._snapshots.release()  # a rollback needs that memory
        return self._compare(self._run.state.snapshots)

    def failing_devices(self) -> str:
        """The ranks on which verified weights fail on a batch that has passed before."""
        state = self._run.state
        best = [s for s in state.snapshots if s.updates == state.best]
        return self._auditor.failing_devices(best, self.loss_fn)

    def take_snapshot(self) -> Failure | None:
        if failure := self.check_weights(optimizer_too=True):
            return failure
        self._snapshot_gone = False
        self._snapshots.take()
        return None

    def _audit(self) -> Failure | None:
        run, state = self._run, self._run.state
        failure = self.check_weights(optimizer_too=True)
        elapsed, before = state.progress.updates - state.last_audit, state.suspicion
        snapshots = retention.snapshots_to_audit(state, newest_too=state.progress.health.alarm)
        comparison = self._compare(snapshots)
        if failure:
            return failure
        failure, growing = damage.judge(comparison, state, elapsed)
        if failure:
            return failure
        step, ratio = state.progress.step, comparison.ratio(comparison.present)
        if not state.suspicion:
            if before:
                run.emit(events.Cleared(step, ratio=ratio))
            self._change_precision_if_due(growing)
            return self._snapshot_if_due(overdue=bool(before))
        assert comparison.best is not None
        found = (step, ratio, comparison.best.step, str(self._snapshots.path(comparison.best)))
        if not before:
            run.emit(events.Suspected(*found))
        elif before.spent < LIMITS.warn_at <= state.suspicion.spent:
            run.emit(events.Drifting(*found))
        return None

    def _compare(self, snapshots: tuple[Snapshot, ...], final: bool = False) -> Comparison:
        state = self._run.state
        if final:
            self._snapshots.release()
        frames, present, measured = self._auditor.audit(snapshots, self.loss_fn, final)
        comparison = Comparison(frames, present, measured, state.progress.health)
        retention.after_audit(state, snapshots, measured, comparison.best)
        return comparison

    def _change_precision_if_due(self, growing: bool) -> None:
        """More range would only hide a runaway, so it is given while the gradient norm is flat."""
        run, state = self._run, self._run.state
        if not state.overflows.recur():
            return
        overflows, state.overflows = state.overflows, Overflows()
        precision = None if growing else overflows.remedy(state.precision)
        if precision is None:
            return
        added = () if overflows.bf16_would_do else overflows.blocks
        event = events.PrecisionChanged(state.progress.step, fp32_blocks=added)
        if run.config.watch_only:
            run.go_silent()
        else:
            state.precision = precision
            diagnosis = Diagnosis(event.kind, FailureKind.RANGE, CAUSES[Cause.PRECISION])
            event = replace(event, explanation=self._records.keep(diagnosis))
        run.emit(event)

    def _snapshot_if_due(self, overdue: bool = False) -> Failure | None:
        state, first_gap = self._run.state, self._run.config.snapshot_every
        due = overdue or self._snapshot_gone or retention.is_due(state.progress.updates, first_gap)
        return self.take_snapshot() if due and not state.suspicion else None
