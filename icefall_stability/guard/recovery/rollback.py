"""The remedies for a failure: wait for the device, cut the rate, roll back, or stop."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ... import events
from ...err import TrainingAborted
from ...events import CAUSES, Cause, CutFault, FailureKind
from ...files import retry_io
from ..compute.schedule import Schedule
from ..reporting import advice
from ..reporting.records import Diagnosis, FailureRecords
from ..rules import rate
from ..rules.blame import FailureCounts
from ..rules.evidence import Failure, Rejection
from ..rules.rate import Plan
from ..rules.thresholds import LIMITS
from ..run import Run
from ..state import State
from . import exp_dir, ledger_file
from .monitor import Monitor
from .restore import Restorer
from .snapshots import Snapshots

_NOT_THE_MODEL = (Cause.CUTS, Cause.IDLE, Cause.NO_BATCH, Cause.DEVICE, Cause.REJECTED)
_MODEL_MAY_BE_AT_FAULT = (
    CutFault.NON_FINITE_LOSS,
    CutFault.NON_FINITE_GRADIENT,
    CutFault.NON_FINITE_BUFFER,
    CutFault.ERROR,
)


class Recovery:
    """All ranks must call each method together. Only rank 0 touches the disk."""

    def __init__(
        self,
        *,
        run: Run,
        schedule: Schedule,
        restorer: Restorer,
        snapshots: Snapshots,
        monitor: Monitor,
        records: FailureRecords,
    ) -> None:
        self._run = run
        self._schedule = schedule
        self._restorer = restorer
        self._snapshots = snapshots
        self._monitor = monitor
        self._records = records

    def recover(
        self, failure: Failure, *, is_end: bool = False, has_data: bool = True
    ) -> Rejection | None:
        """Apply the remedy that the cause calls for.

        Args:
          is_end: The weights were to be the final ones.
          has_data: Lost steps can be made up.

        Returns:
          Why the step does not count, or None if training goes on from the present weights.

        Raises:
          TrainingAborted: There is no remedy.
        """
        run, state = self._run, self._run.state
        if failure.cause is Cause.NON_FINITE and (where := self._monitor.failing_devices()):
            if self._wait_for_device(where):
                return Rejection.DEVICE
            failure = Failure(Cause.DEVICE, where)
        if failure.in_place and self._cut_rate(failure):
            return None
        while True:
            plan = Plan()
            if failure.cause not in _NOT_THE_MODEL and not failure.stops:
                comparison = self._monitor.compare_snapshots()
                plan = rate.choose(
                    failure, comparison, state, run.config, self._schedule.is_scaled_adam, has_data
                )
            if run.config.watch_only:
                self._only_report(failure, plan, is_end)
                return None
            if plan.target is None or plan.obstacle:
                raise self._stop(failure, plan)
            if self._roll_back(failure, plan):
                return Rejection.DIVERGENCE
            # The snapshot is lost, so choose again without it.
            state.snapshots = tuple(s for s in state.snapshots if s != plan.target)

    def give_back_steps(self, steps: int) -> None:
        """Steps that were skipped for a failing device do not count, and are made up."""
        state = self._run.state
        if not self._run.config.watch_only:
            state.make_up.lose(steps)
            state.progress.step -= steps
            self._run.params.rewind(state.progress.step, {})

    def _wait_for_device(self, where: str) -> bool:
        """Returns False once the wait is over."""
        progress, counts = self._run.state.progress, self._run.state.counts
        budget = min(max(progress.updates, LIMITS.least_outage), LIMITS.most_outage)
        if counts.outage >= budget:
            return False
        if not counts.outage:
            counts.outage = sum(counts.failures)
            self._run.emit(events.DeviceFailing(progress.step, where=where, patience=budget))
        return True

    def _cut_rate(self, failure: Failure) -> bool:
        """Cure a runaway where it stands. Returns False if the rate is at its floor."""
        run, state = self._run, self._run.state
        old = state.ledger.base_lr
        new = rate.lowered(state, run.config, self._schedule.is_scaled_adam, growth=True)
        if new >= old:
            return False
        health = state.progress.health
        event = events.RateCut(
            state.progress.step,
            base_lr_before=old,
            base_lr=new,
            ratio=failure.ratio,
            growth=health.norm / health.lowest_norm,
        )
        state.suspicion = None
        if run.config.watch_only:
            run.go_silent()
        else:
            state.progress.health = health.audited(sound=False, at_best=True)
            state.ledger.base_lr = new
            self._schedule.enforce(new, in_optimizer=old, in_scheduler=old)
            diagnosis = Diagnosis(event.kind, FailureKind.RUNAWAY, CAUSES[Cause.GROWTH])
            event = replace(event, explanation=self._records.keep(diagnosis))
        run.emit(event)
        return True

    def _roll_back(self, failure: Failure, plan: Plan) -> bool:
        """Returns False if the snapshot is lost."""
        run, state = self._run, self._run.state
        assert plan.target and plan.record
        explanation = self._records.keep(_diagnosis(events.RolledBack.kind, failure, plan))
        content = self._snapshots.fetch(plan.target)
        if content is None:
            return False
        if run.ranks.rank == 0:
            self._snapshots.spare_best(plan.target)
        step, old_lr = state.progress.step, state.ledger.base_lr
        set_aside, epochs = self._restore(content, plan.base_lr)

        state.ledger.rollbacks += (plan.record,)
        state.make_up.lose(step - state.progress.step, epochs if run.config.make_up else ())
        state.warm_up = rate.warm_up(plan.record) if plan.base_lr < old_lr else 0
        state.was_suspect = state.was_suspect and plan.base_lr >= old_lr
        run.emit(
            events.RolledBack(
                step,
                to_step=state.progress.step,
                base_lr_before=old_lr,
                base_lr=plan.base_lr,
                cause=failure.cause,
                module=failure.where,
                warm_up=state.warm_up,
                set_aside=set_aside,
                explanation=explanation,
            )
        )
        self._pardon(step, since=state.progress.step, reasons=_MODEL_MAY_BE_AT_FAULT)
        return True

    def _restore(
        self, content: Mapping[str, Any], base_lr: float
    ) -> tuple[list[str], list[tuple[int, int]]]:
        """Put the run back to a snapshot, and set aside the checkpoints that it has saved since.

        Returns:
          Their names, and the (epoch, step) of each ``epoch-N.pt`` among them.
        """
        run, state, label = self._run, self._run.state, f"step-{self._run.state.progress.step}"
        content = self._restorer.spread(content)
        then = State.from_dict(content["stability"])
        now_lr = state.ledger.base_lr
        with self._schedule.going_back(now=now_lr, then=then.ledger.base_lr, new=base_lr):
            self._restorer.load(content)
        run.params.rewind(then.progress.step, content)

        has_fallen, updates = state.progress.health.has_fallen, then.progress.updates
        state.progress = then.progress
        state.progress.surge = ()
        state.progress.health = then.progress.health._replace(has_fallen=has_fallen)
        state.ledger.base_lr = base_lr
        state.rates = self._schedule.rates(base_lr)
        state.snapshots = tuple(s for s in state.snapshots if s.updates <= updates)
        state.best, state.last_audit = min(state.best, updates), updates
        state.suspicion, state.counts, state.since_rollback = None, FailureCounts(), 0
        return run.ranks.on_rank_zero(
            lambda: retry_io(lambda: exp_dir.set_aside(run.exp_dir, content, label))
        )

    def _stop(self, failure: Failure, plan: Plan) -> TrainingAborted:
        """Leave the model at its last good point, save that, and return the error to raise."""
        run, state = self._run, self._run.state
        step, target, model_failed = state.progress.step, plan.target, plan.record is not None
        if not model_failed and failure.cause is not Cause.REJECTED:  # it can go on from here
            if not state.snapshots or state.snapshots[-1].updates < state.progress.updates:
                self._monitor.take_snapshot()
            target = state.snapshots[-1]
        explanation = self._records.keep(_diagnosis(events.Aborted.kind, failure, plan))

        checkpoint, flags = None, {}
        if target and (content := self._snapshots.fetch(target)) is not None:
            if model_failed:
                self._restore(content, state.ledger.base_lr)
            path = self._snapshots.path(target)
            checkpoint, start_batch = run.ranks.on_rank_zero(
                lambda: exp_dir.export(run.exp_dir, content, path)
            )
            if start_batch:
                flags = run.ranks.on_rank_zero(lambda: run.params.start_flags(start_batch, content))
        event = advice.aborted(
            step=step,
            failure=failure,
            plan=plan,
            state=state,
            config=run.config,
            params=run.params,
            folder=run.folder,
            checkpoint=checkpoint,
            start_flags=flags,
            explanation=explanation,
        )
        if model_failed:
            self._pardon(step, since=state.progress.step, reasons=_MODEL_MAY_BE_AT_FAULT)
        else:  # once the storage is mended, these cuts are fine
            self._pardon(step, since=step - LIMITS.storage_pardon, reasons=[CutFault.UNREADABLE])
        run.emit(event)
        if run.ranks.rank == 0:
            ledger_file.write(run.folder, state.ledger)
        return TrainingAborted(event.report, checkpoint)

    def _only_report(self, failure: Failure, plan: Plan, is_end: bool) -> None:
        """For ``watch_only``."""
        run, state = self._run, self._run.state
        kind, remedy = events.Aborted.kind, "The run is stopped."
        if plan.target and not plan.obstacle:
            kind = events.RolledBack.kind
            remedy = f"Back to step {plan.target.step}, with base_lr {plan.base_lr:g}."
        if run.let_through_at is not None:
            remedy += (
                f" This may have come of what was let through at step {run.let_through_at}, which"
                " a guarded run would have been spared."
            )
        where = f" ({failure.where})" if failure.where else ""
        message = f"{CAUSES[failure.cause]}{where}. {remedy}"
        event = events.WouldAtTheEnd if is_end else events.Would
        run.emit(event(state.progress.step, cut_ids=(), would=kind, message=message))
        state.counts, state.suspicion, state.progress.surge = FailureCounts(), None, ()
        run.go_silent()

    def _pardon(self, step: int, since: int, reasons: Collection[CutFault]) -> None:
        quarantine = self._run.state.quarantine
        if pardoned := quarantine.blamed_after(since, reasons):
            quarantine.release(pardoned)
            self._run.emit(events.Pardoned(step, cut_ids=pardoned))


def _diagnosis(event: str, failure: Failure, plan: Plan) -> Diagnosis:
    """The kind of a failure is the evidence that has picked its remedy."""
    cause = CAUSES[failure.cause]
    if plan.record is None:
        return Diagnosis(event, FailureKind.OTHER, cause)
    if plan.rate_is_cause:
        return Diagnosis(event, FailureKind.RUNAWAY, cause, failure.where)
    if failure.cause is Cause.PRECISION:
        return Diagnosis(event, FailureKind.RANGE, cause, failure.where)
    since_step = plan.target.step if plan.target else 0
    return Diagnosis(event, FailureKind.ACCIDENT, cause, failure.where, since_step)
