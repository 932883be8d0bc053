"""The remedies for a failure: wait for the device, cut the rate, roll back, or stop."""

from __future__ import annotations

import contextlib
import logging
import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ... import events
from ...err import TrainingAborted
from ...events import CAUSES, Cause, CutFault, FailureKind
from ...files import Unreadable
from ..compute.schedule import Schedule
from ..reporting import advice
from ..reporting.records import Diagnosis, FailureRecords
from ..rules import damage, rate
from ..rules.blame import FAILURE_WINDOW, FailureCounts
from ..rules.evidence import Failure, Obstacle, Rejection
from ..rules.rate import Plan
from ..run import Run
from ..state import State
from . import exp_dir, ledger_file
from .audit import Auditor
from .monitor import Monitor
from .restore import Restorer
from .snapshots import Snapshots

MAX_OUTAGE = 200
"""Steps to wait for a failing device: some minutes on a GPU. A younger run waits less."""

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
        auditor: Auditor,
        monitor: Monitor,
        records: FailureRecords,
    ) -> None:
        self._run = run
        self._schedule = schedule
        self._restorer = restorer
        self._snapshots = snapshots
        self._auditor = auditor
        self._monitor = monitor
        self._records = records

    def recover(self, failure: Failure, *, is_end: bool = False) -> Rejection | None:
        """Apply the remedy that the cause calls for.

        Args:
          is_end: The weights were to be the final ones.

        Returns:
          Why the step does not count, or None if training goes on from the present weights.

        Raises:
          TrainingAborted: There is no remedy.
        """
        run = self._run
        if failure.cause is Cause.NON_FINITE and (where := self._auditor.failing_devices()):
            if self._wait_for_device(where):
                return Rejection.DEVICE
            failure = Failure(Cause.DEVICE, where, stops=True)
        is_curable = failure.cause is Cause.GROWTH and failure.ratio < damage.CURABLE_IN_PLACE
        if is_curable and not is_end and self._cut_rate(failure):
            return None

        try:
            plan, content = (Plan(), None) if failure.stops else self._plan(failure, is_end)
        except Unreadable as error:  # the snapshot is not lost, so none is chosen in its place
            logging.error(f"Stability guard: {error}")
            plan, content = Plan(obstacle=Obstacle.CANNOT_READ), None
        if run.config.watch_only:
            self._only_report(failure, plan, is_end)
            return None
        if content is None or plan.obstacle:
            raise self._stop(failure, plan, content)
        self._roll_back(failure, plan, content)
        return Rejection.DIVERGENCE

    def give_back_steps(self, steps: int) -> None:
        """Steps that were skipped for a failing device do not count, and are made up."""
        state = self._run.state
        if not self._run.config.watch_only:
            state.make_up.lose(steps)
            state.progress.step -= steps
            self._run.params.rewind(state.progress.step, {})

    def _wait_for_device(self, where: str) -> bool:
        """Returns False once the wait is over."""
        step, counts = self._run.state.progress.step, self._run.state.counts
        patience = min(max(self._run.state.progress.updates, 2 * FAILURE_WINDOW), MAX_OUTAGE)
        if counts.outage >= patience:
            return False
        if not counts.outage:
            counts.outage = sum(counts.failures)
            self._run.emit(events.DeviceFailing(step, where=where, patience=patience))
        return True

    def _cut_rate(self, failure: Failure) -> bool:
        """Cure a runaway where it stands. Returns False if the rate is at its floor."""
        run, state, alarms = self._run, self._run.state, self._run.state.progress.alarms
        old, new = state.ledger.base_lr, rate.lowered(state.ledger, run.config, times=2)
        if new >= old:
            return False
        event = events.RateCut(
            state.progress.step,
            base_lr_before=old,
            base_lr=new,
            ratio=failure.ratio,
            growth=alarms.norm.mean / alarms.lowest_norm,
        )
        state.suspicion, alarms.lowest_norm = None, alarms.norm.mean
        if run.config.watch_only:
            run.go_silent()
        else:
            state.ledger.base_lr = new
            state.ledger.cuts_in_place += 1
            self._schedule.enforce(new, in_optimizer=old, in_scheduler=old)
            diagnosis = Diagnosis(event.kind, FailureKind.RUNAWAY, CAUSES[Cause.GROWTH])
            event = replace(event, explanation=self._records.keep(diagnosis))
            ledger_file.write(run)
        run.emit(event)
        return True

    def _plan(self, failure: Failure, is_end: bool) -> tuple[Plan, dict[str, Any] | None]:
        """What to do, and the content of the snapshot for it. One that was saved with no audit gets
        one now. Lost and damaged ones are passed over, and the script's checkpoints stand in."""
        run, state = self._run, self._run.state
        candidates, has_stand_ins = list(state.snapshots), False
        if is_end and candidates and candidates[-1].updates == state.progress.updates:
            # It may hold the very weights that have failed, so its earlier audit does not count.
            candidates[-1] = replace(candidates[-1], ratio=math.inf)
        while True:
            plan = rate.plan_rollback(
                failure,
                began_at=state.suspicion.since if state.suspicion else state.progress.updates,
                lasted=state.since_rollback,
                step=state.progress.step,
                snapshots=candidates,
                ledger=state.ledger,
                config=run.config,
            )
            target, content = plan.target, None
            if target and not target.needs_audit:
                content = self._snapshots.fetch(target)
            elif target and (audited := self._monitor.audit_snapshot(target)):
                candidates[candidates.index(target)] = audited
                continue
            if content is not None or (has_stand_ins and target is None):
                state.snapshots = tuple(s for s in candidates if not s.file or s == target)
                return plan, content
            candidates = [s for s in candidates if s != target]
            if not has_stand_ins:
                has_stand_ins = True
                known = {s.updates: s for s in run.ranks.on_rank_zero(self._snapshots.stand_ins)}
                known.update({s.updates: s for s in candidates})
                candidates = [known[updates] for updates in sorted(known)]

    def _roll_back(self, failure: Failure, plan: Plan, content: Mapping[str, Any]) -> None:
        run, state = self._run, self._run.state
        assert plan.target and plan.record
        step, old_lr, suspicion = state.progress.step, state.ledger.base_lr, state.suspicion
        explanation = self._records.keep(_diagnosis(events.RolledBack.kind, failure, plan))
        try:
            set_aside, epochs = self._set_aside_since(content)
        except (OSError, Unreadable):
            # A restart could take the abandoned checkpoints for good ones.
            raise self._stop(
                failure, plan._replace(obstacle=Obstacle.CANNOT_WRITE), content
            ) from None
        if run.ranks.rank == 0:
            self._snapshots.spare_best(plan.target)
        self._restore(content, plan.base_lr)

        state.ledger.rollbacks += (plan.record,)
        state.make_up.lose(step - state.progress.step, epochs if run.config.make_up else ())
        state.warm_up = rate.WARM_UP if plan.rate_is_cause else 0
        state.was_suspect = state.was_suspect and not plan.rate_is_cause
        state.calm_since = plan.record.failed_at
        if failure.cause is Cause.HARMFUL_DATA and suspicion:
            state.screening.limit = suspicion.screening_limit
            state.screening.extend(state.progress.updates)
            run.emit(events.HarmfulData(step, cut_ids=suspicion.first_cuts))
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

    def _set_aside_since(
        self, content: Mapping[str, Any]
    ) -> tuple[list[str], list[tuple[int, int]]]:
        """The names of the checkpoints after a snapshot, and the (epoch, step) of the epochs'."""
        run, label = self._run, f"step-{self._run.state.progress.step}"
        return run.ranks.on_rank_zero(lambda: exp_dir.set_aside(run.exp_dir, content, label))

    def _restore(self, content: Mapping[str, Any], base_lr: float) -> None:
        """Put the script's objects, and the guard's state, back to a snapshot."""
        run, state = self._run, self._run.state
        content = self._restorer.spread(content)
        then = State.from_dict(content["stability"])
        now_lr = state.ledger.base_lr
        with self._schedule.going_back(now=now_lr, then=then.ledger.base_lr, new=base_lr):
            self._restorer.load(content)
        run.params.rewind(then.progress.step, content)
        state.rewind_to(then)
        state.ledger.base_lr = base_lr
        state.rates = self._schedule.rates(base_lr)
        if run.ranks.rank == 0:
            self._snapshots.remove_abandoned()

    def _stop(
        self, failure: Failure, plan: Plan, content: Mapping[str, Any] | None
    ) -> TrainingAborted:
        """Leave the model at its last good point, save that, and return the error to raise."""
        run, state = self._run, self._run.state
        step, target, model_failed = state.progress.step, plan.target, not failure.stops
        explanation = self._records.keep(_diagnosis(events.Aborted.kind, failure, plan))
        if content is not None:
            with contextlib.suppress(OSError, Unreadable):
                self._set_aside_since(content)
            if run.ranks.rank == 0 and target:
                self._snapshots.spare_best(target)
            self._restore(content, state.ledger.base_lr)
        elif failure.stops and failure.cause is not Cause.REJECTED:  # it can go on from here
            if not state.snapshots or state.snapshots[-1].updates < state.progress.updates:
                self._monitor.take_snapshot(audit=None, is_best=not state.snapshots)
            target = state.snapshots[-1] if state.snapshots else None
            content = self._snapshots.fetch(target) if target else None

        checkpoint, flags = None, {}
        if target and content is not None:
            path = self._snapshots.path(target)
            checkpoint, start_batch = run.ranks.on_rank_zero(
                lambda: exp_dir.export(run.exp_dir, content, path)
            )
            if start_batch:
                flags = run.ranks.on_rank_zero(
                    lambda: run.params.start_flags(start_batch, content, run.goes_on_by_itself)
                )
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
            self._pardon(step, since=state.epoch_began_at - 1, reasons=[CutFault.UNREADABLE])
        run.emit(event)
        ledger_file.write(run)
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
        state.counts, state.suspicion = FailureCounts(), None
        run.go_silent()

    def _pardon(self, step: int, since: int, reasons: Collection[CutFault]) -> None:
        quarantine = self._run.state.quarantine
        if pardoned := quarantine.blamed_after(since, reasons):
            quarantine.release(pardoned)
            self._run.emit(events.Pardoned(step, cut_ids=pardoned))


def _diagnosis(event: str, failure: Failure, plan: Plan) -> Diagnosis:
    """The kind of a failure is the evidence that has picked its remedy."""
    cause = CAUSES[failure.cause]
    if failure.stops or failure.cause is Cause.HARMFUL_DATA:
        return Diagnosis(event, FailureKind.OTHER, cause)
    if plan.rate_is_cause:
        return Diagnosis(event, FailureKind.RUNAWAY, cause, failure.where)
    if failure.cause is Cause.PRECISION:
        return Diagnosis(event, FailureKind.RANGE, cause, failure.where)
    since_step = plan.target.step if plan.target else 0
    return Diagnosis(event, FailureKind.ACCIDENT, cause, failure.where, since_step)
