"""Watch the model's health: audit it when that is due, and take a snapshot if it passes."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from typing import NamedTuple

from ... import events
from ...events import CAUSES, Cause, FailureKind
from ...files import Unreadable
from ..reporting.records import Diagnosis, FailureRecords
from ..rules import damage, retention
from ..rules.comparison import Comparison, Losses
from ..rules.damage import Finding, Suspicion
from ..rules.evidence import Failure
from ..rules.overflow import Overflows
from ..rules.retention import Snapshot
from ..run import Run
from .audit import Auditor
from .reference import Reference
from .snapshots import Snapshots


class Audit(NamedTuple):
    comparison: Comparison
    excess: float
    finding: Finding
    norm_grows: bool
    is_excused: bool = False
    """The weights are worse, but a warm-up, eval mode or an early plateau may explain that."""


class Monitor:
    """All ranks must call each method together."""

    def __init__(
        self,
        *,
        run: Run,
        auditor: Auditor,
        reference: Reference,
        snapshots: Snapshots,
        records: FailureRecords,
        on_cpu: bool,
    ) -> None:
        self._run = run
        self._auditor = auditor
        self._reference = reference
        self._snapshots = snapshots
        self._records = records
        self._on_cpu = on_cpu

    def after_update(self, is_flush: bool) -> Failure | None:
        """Check the new weights, and audit them if that is due."""
        run, state = self._run, self._run.state
        progress, suspicion = state.progress, state.suspicion
        if progress.step < run.silent_until:
            return None
        if retention.is_due(progress.updates, run.config.snapshot_every, state.calm_since):
            state.snapshot_is_due = True
        audit_is_due = bool(suspicion) and progress.updates - state.last_audit >= damage.RECHECK
        if not state.is_damaged:
            audit_is_due = audit_is_due or progress.alarms.raised or state.snapshot_is_due
        if audit_is_due:
            return self._auditor.check_weights(optimizer_too=True) or self._audit()

        # Looking at the weights makes a device wait. So there it is done only when the script may
        # save them next, or in trouble. Otherwise the next step's loss shows them.
        if self._on_cpu or is_flush or suspicion or run.params.may_save_after(progress.step):
            return self._auditor.check_weights()
        return None

    def examine(self, is_final: bool) -> Audit:
        """Compare the weights with the best, and if they are worse, find out why."""
        run, state = self._run, self._run.state
        alarms, suspicion = state.progress.alarms, state.suspicion
        thorough = is_final or alarms.raised or suspicion is not None
        comparison = self._auditor.compare(thorough=thorough)
        # Near a loss of zero, any harder batch multiplies both the loss and the gradient norm.
        norm_grows = alarms.norm_has_grown() and not comparison.is_mild
        limit = damage.UNSOUND if is_final or state.is_damaged else damage.SUSPECT
        excess = self._excess(comparison, state.lr, is_final)
        looks_worse = comparison.ratio > limit or comparison.has_gone_deaf
        ends_deaf = is_final and damage.is_deaf(comparison, state.progress.updates)
        if (excess > limit or ends_deaf) and not self._auditor.best_is_lost:
            # In its warm-up, icefall's reworked Conformer is another network in eval mode.
            in_training = self._auditor.compare(thorough=False, training=True)
            excess_in_training = self._excess(in_training, state.lr, is_final)
            if in_training.is_measured and excess_in_training <= limit:
                comparison, excess = in_training, excess_in_training
        if excess <= limit:
            return Audit(comparison, excess, Finding.SOUND, norm_grows, is_excused=looks_worse)
        if not thorough:
            comparison = self._auditor.compare(thorough=True)
        finding = damage.why_worse(comparison, run.config.reject_harmful_data)
        return Audit(comparison, excess, finding, norm_grows)

    def audit_snapshot(self, snapshot: Snapshot) -> Snapshot | None:
        """One that was saved with no audit, with its ratio. None if it is damaged or lost."""
        comparison = self._auditor.compare_snapshot(snapshot)
        if comparison is None or self._excess(comparison, snapshot.lr) > damage.SUSPECT:
            return None
        return replace(snapshot, ratio=comparison.ratio)

    def damage_found(self, audit: Audit, can_wait: bool) -> Failure | None:
        """Charge the damage to the budget. Returns the failure once that is spent."""
        run, state, comparison = self._run, self._run.state, audit.comparison
        is_first, suspicion = not state.is_damaged, self._suspect(comparison)
        if audit.finding is Finding.DAMAGE_BY_DATA and suspicion.screening_limit is None:
            suspicion.screening_limit = comparison.screening_limit()
        elif audit.finding is Finding.DAMAGE and comparison.unfamiliar_ranks():
            suspicion.screening_limit = None  # the model has not been fitting that data after all
        state.was_suspect = True
        before = suspicion.spent
        suspicion.spent += damage.cost(audit.excess, audit.norm_grows, suspicion.since)
        if suspicion.spent >= 1 or not can_wait:
            return damage.failure(suspicion, comparison, audit.norm_grows, state.best)

        is_halfway = before < 0.5 <= suspicion.spent
        if (is_first or is_halfway) and (best := state.best_snapshot):
            event = events.Drifting if is_halfway else events.Suspected
            run.emit(
                event(
                    state.progress.step,
                    cut_ids=() if suspicion.screening_limit is None else suspicion.first_cuts,
                    ratio=comparison.ratio,
                    best_step=best.step,
                    snapshot=str(self._snapshots.path(best)),
                )
            )
        return None

    def take_snapshot(self, audit: Audit | None, is_best: bool, is_final: bool = False) -> None:
        """Save the present point. ``audit`` is the one that it has just passed, if any."""
        state = self._run.state
        if audit is None and self._auditor.check_weights():
            return
        if is_best:
            present = audit.comparison.present if audit else Losses()
            state.best, state.best_losses = state.progress.updates, present.on_reference()
        state.snapshot_is_due = False
        ratio = 1.0 if is_best else audit.comparison.ratio if audit else math.inf
        new = Snapshot(
            updates=state.progress.updates,
            step=state.progress.step,
            lr=state.lr,
            ratio=ratio,
            is_excused=audit is not None and audit.is_excused,
        )
        self._snapshots.take(new, is_audited=audit is not None, is_final=is_final)
        if self._run.ranks.rank == 0:
            self._reference.remove_unused()

    def _audit(self) -> Failure | None:
        run, state = self._run, self._run.state
        alarms, updates = state.progress.alarms, state.progress.updates
        try:
            audit = self.examine(is_final=False)
            # A routine audit swaps the audio of only a few batches, so a full one confirms this.
            is_stuck = (
                damage.is_stuck(audit.comparison, updates, state.last_audit)
                and self.examine(is_final=True).comparison.ignores_input
            )
        except Unreadable:  # training needs no snapshot, so it goes on
            logging.warning(f"Stability guard: an audit is put off, as {run.folder} is unreadable.")
            state.suspicion = state.suspicion or Suspicion(since=updates)
            state.snapshot_is_due = False
            return None
        finally:
            alarms.raised, state.last_audit = False, updates
        comparison, finding = audit.comparison, audit.finding
        norm_has_grown = alarms.norm_has_grown()
        if comparison.ratio <= 1 and math.isfinite(alarms.lowest_norm):
            alarms.lowest_norm = alarms.norm.mean

        if damage.is_deaf(comparison, updates) and state.was_suspect:
            # A run that has been unsteady, and has nothing to show, loses nothing by going back.
            return Failure(Cause.DEAF, from_the_start=not comparison.best_has_learnt)
        if finding in (Finding.DAMAGE, Finding.DAMAGE_BY_DATA):
            return self.damage_found(audit, can_wait=True)
        if is_stuck:  # no snapshot is much better, and nothing shows that the rate is the cause
            return Failure(Cause.DEAF, stops=True)

        if state.is_damaged:
            run.emit(events.Cleared(state.progress.step, ratio=comparison.ratio))
            state.snapshot_is_due = True
        is_best, is_on_trial = comparison.ratio <= 1 or self._auditor.best_is_lost, False
        if finding is Finding.BAD_REFERENCE:
            state.reference.members = state.reference.candidates = ()
            is_best = state.snapshot_is_due = True
        elif comparison.unfamiliar_ranks():  # a new corpus, unless it is yet to do harm
            is_on_trial = updates - self._suspect(comparison).since < damage.SETTLING
            is_best = not is_on_trial
            state.snapshot_is_due |= is_best
        if finding is Finding.MILD_FORGETTING and is_best:
            state.forgotten *= comparison.ratio

        if is_on_trial and state.suspicion:
            state.suspicion.spent = 0.0
        else:
            state.suspicion = None
            self._reference.admit_candidates()
        self._change_precision_if_due(norm_has_grown)
        # icefall averages the weights after this step, and a snapshot of it would miss that.
        if state.snapshot_is_due and not run.params.averages_after(state.progress.step):
            self.take_snapshot(audit, is_best)
        return None

    def _excess(self, comparison: Comparison, lr: float, is_final: bool = False) -> float:
        """A warm-up ends at ``base_lr``, and excuses no final weights."""
        state = self._run.state
        if is_final or state.best_snapshot is None:
            return comparison.ratio
        return damage.excess(comparison, min(lr, state.ledger.base_lr), state.best_snapshot.lr)

    def _suspect(self, comparison: Comparison) -> Suspicion:
        """Begin a suspicion if there is none, and note the first cuts of any unfamiliar data."""
        state, progress = self._run.state, self._run.state.progress
        if state.suspicion is None:
            state.suspicion = Suspicion(since=progress.updates)
        if not state.suspicion.first_cuts:
            state.suspicion.first_cuts = self._auditor.first_unfamiliar_cuts(comparison)
        if comparison.unfamiliar_ranks():
            state.screening.extend(progress.updates)  # this acts only if data has done harm before
        return state.suspicion

    def _change_precision_if_due(self, norm_grows: bool) -> None:
        """More range would only hide a runaway, so it is given while the gradient norm is flat."""
        run, state = self._run, self._run.state
        if not state.overflows.recur():
            return
        overflows, state.overflows = state.overflows, Overflows()
        precision = None if norm_grows else overflows.remedy(state.precision)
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
