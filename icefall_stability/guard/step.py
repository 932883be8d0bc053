"""One training step, from top to bottom."""

from __future__ import annotations

import math

from .. import events
from ..err import TrainingAborted
from ..events import Cause, CutFault
from .bad_cuts import BadCuts
from .compute.agreement import Agreement
from .compute.forward import Forward, LossFn, Pass
from .compute.scorer import Scorer
from .data.batch import CutBatch, Sample
from .outcome import NoInfo, Step
from .recovery.audit import Auditor
from .recovery.monitor import Monitor
from .recovery.rollback import Recovery
from .reporting.records import FailureRecords
from .rules import blame, spikes
from .rules.evidence import Failure, Gradient, Obstacle, RankReport, Rejection
from .run import Run
from .update import Updater

SPLIT_FOR = 2000
"""Steps for which a size counts as too big. Memory may have been short for a passing reason."""
SIZES_KEPT = 64
"""Sizes that are remembered as too big: two for each of icefall's 30 buckets."""


class TrainingStep:
    """All ranks must call each method together. Every decision rests on what they have agreed on,
    so they take the same path, and meet in the same collectives."""

    def __init__(
        self,
        *,
        run: Run,
        forward: Forward,
        agreement: Agreement,
        bad_cuts: BadCuts,
        updater: Updater,
        scorer: Scorer,
        auditor: Auditor,
        monitor: Monitor,
        recovery: Recovery,
        records: FailureRecords,
    ) -> None:
        self._run = run
        self._forward = forward
        self._optimizer = forward.optimizer
        self._agreement = agreement
        self._bad_cuts = bad_cuts
        self._updater = updater
        self._scorer = scorer
        self._auditor = auditor
        self._monitor = monitor
        self._recovery = recovery
        self._records = records

    def run(self, number: int, batch: CutBatch, loss_fn: LossFn, update: bool | None) -> Step:
        """Train on one batch, as step ``number``."""
        config, optimizer = self._run.config, self._optimizer
        completes_update = optimizer.held + 1 >= config.accumulate if update is None else update

        own, found = self._gradient(number, batch, loss_fn, completes_update)
        verdict = self._judge(number, found)
        if config.watch_only:
            own, found, verdict = self._overrule(verdict, own, found, batch, loss_fn)

        if verdict.bug:
            self._updater.discard()
            raise own.error or TrainingAborted(verdict.bug)
        if verdict.failure:
            rejected = self._recovery.recover(self._drop_failed_gradient(verdict.failure))
        elif verdict.rejected:
            if verdict.rejected is Rejection.SPIKE:
                self._auditor.add_batch(Sample(batch, own.rows), is_accepted=False)
            rejected = self._reject(verdict.rejected, completes_update)
        else:
            self._updater.hold(found, verdict.scale_by, completes_update)
            self._auditor.add_batch(Sample(batch, own.rows))
            rejected = self._update(found.norm * verdict.scale_by) if completes_update else None

        applied = completes_update and not rejected
        if update and optimizer.held:  # this batch was rejected, but the others still count
            flush_rejected = self._update()
            applied, rejected = not flush_rejected, flush_rejected or rejected
        if self._run.params.is_due("save_every_n", number) or rejected is Rejection.DIVERGENCE:
            self._auditor.may_have_saved = True
        return self._outcome(own, found, applied, rejected)

    def take_loss_fn(self, batch: CutBatch, loss_fn: LossFn) -> Step:
        """In place of a step, for a run that has none left but needs the loss function."""
        self._scorer.loss_fn = loss_fn
        rows = self._bad_cuts.usable_rows(batch, loss_fn, RankReport())
        self._auditor.add_batch(Sample(batch, rows))
        self._run.params.rewind(self._run.state.progress.step, {})
        return Step(reason=Rejection.AUDIT.value)

    def flush(self) -> bool:
        """Apply what is held, and return whether the weights changed."""
        return bool(self._optimizer.held) and not self._update()

    def prepare_to_save(self) -> None:
        """Leave no gradient held, and no weight that is not finite."""
        self.flush()
        if failure := self._auditor.check_weights():
            self._recovery.recover(failure)

    def _gradient(
        self, number: int, batch: CutBatch, loss_fn: LossFn, completes_update: bool
    ) -> tuple[Pass, Gradient]:
        """This rank's pass, whose gradient is left in ``.grad``, and what all ranks have found."""
        run, state, agreement = self._run, self._run.state, self._agreement
        if state.too_big:
            state.too_big = tuple(s for s in state.too_big if abs(number - s[2]) < SPLIT_FOR)
        self._forward.begin_step([size[:2] for size in state.too_big], state.precision)
        self._optimizer.begin_step(completes_update)
        self._scorer.loss_fn = loss_fn
        if number < run.silent_until:
            return agreement.unguarded_gradient(batch, loss_fn)

        with self._records.sampling(number, state):
            rows = self._bad_cuts.usable_rows(batch, loss_fn, agreement.report)
            own, found = agreement.gradient(batch, rows, loss_fn, self._auditor.last_good_batch)
        self._records.note_step(number, batch, self._forward.buffers.generators, found)
        return own, found

    def _judge(self, number: int, found: Gradient) -> blame.Verdict:
        """Ask the rules, and record what the step has shown."""
        run, state = self._run, self._run.state
        progress, counts, outage = state.progress, state.counts, state.counts.outage
        state.make_up.count_batch(steps=number - progress.step)
        progress.step = number
        if number < run.silent_until:
            return blame.Verdict()
        state.snapshot_is_due |= found.snapshot_gone
        progress.alarms.raised |= found.dev_rose
        if found.reports:
            self._note_reports(found)

        ratio = run.config.spike_ratio * (spikes.CLIPPED_MARGIN if self._optimizer.clips else 1)
        highest_mean = progress.alarms.norm.highest_mean * found.frames
        spike = spikes.find_spike(found.norm, progress.norms, highest_mean, ratio)
        context = blame.Context(
            is_spike=spike is not None,
            loss_is_wild=found.cuts > 0 and progress.alarms.is_wild(found.loss_per_frame),
            has_trained=bool(progress.norms or state.ledger.rollbacks),
            can_go_back=state.since_rollback > 0,
            may_idle=state.screening.limit is not None,
        )
        verdict = blame.judge_batch(found, counts, context, run.config)

        if found.reports and not counts.outage:  # a failing device is no cut's fault
            self._bad_cuts.record(found, verdict.blames_cuts)
        if outage and not counts.outage:  # the device works again, and its steps are owed
            self._recovery.give_back_steps(outage)
        if state.screening.steps and state.screening.is_over_cap(number, run.config.max_bad_share):
            state.screening.steps = 0.0
            return blame.Verdict(
                failure=Failure(Cause.HARMFUL_DATA, obstacle=Obstacle.TOO_MUCH_DATA)
            )
        if verdict.failure or verdict.bug or verdict.rejected not in (None, Rejection.SPIKE):
            return verdict

        progress.alarms.add(found)
        norm = spike.remembered if spike else found.norm
        progress.norms = (*progress.norms[1 - spikes.WINDOW :], norm)
        if spike and verdict.rejected:
            run.emit(
                events.SpikeSkipped(number, norm=found.norm, limit=spike.limit, batch=found.shape)
            )
        elif spike:  # they keep coming, and Adam would remember them for thousands of updates
            return verdict._replace(scale_by=spike.usual / found.norm)
        return verdict

    def _note_reports(self, found: Gradient) -> None:
        """Sizes that did not fit, passing faults, cuts that work again, overflows, harmful data."""
        state, emit = self._run.state, self._run.emit
        step = state.progress.step
        retries = [*state.retries, *[0] * (len(found.reports) - len(state.retries))]
        for rank, report in enumerate(found.reports):
            if report.too_big:
                cuts, frames = report.too_big[-1]
                emit(
                    events.BatchSplit(
                        step,
                        cuts=cuts,
                        frames=frames,
                        rank=rank,
                        batch=report.shape,
                        reduction=report.reduction,
                    )
                )
            if report.bf16_error is not None and state.precision.bf16:
                state.precision = state.precision.after_check(report)
                if not state.precision.bf16:
                    emit(events.Bf16GivenUp(step, error=report.bf16_error, rank=rank))
            # If a cut did not fit even alone, the batch's size was not the trouble.
            too_large = any(cut.reason is CutFault.TOO_LARGE for cut in report.failing_cuts)
            if not (report.raised or too_large):
                sizes = ((cuts, longest, step) for cuts, longest in report.too_big)
                state.too_big = (*state.too_big, *sizes)[-SIZES_KEPT:]
            if fault := report.passing_fault:
                retries[rank] += 1
                emit(events.Retried(step, reason=fault, count=retries[rank], rank=rank))
            for error in report.load_errors:
                emit(events.LoadFailed(step, error=error, rank=rank))
            if report.unsearched:
                passes = report.passes
                emit(events.SearchAbandoned(step, passes=passes, rank=rank, batch=report.shape))
            for event in report.events:
                emit(event)
        state.retries = tuple(retries)
        self._bad_cuts.release_working(found)
        if any(report.finite_in_fp32 and report.clean for report in found.reports):
            state.overflows.add(step, found.reports)
            state.progress.alarms.raised |= state.overflows.recur()
        if harmful := sum(bool(report.harmful) for report in found.reports):
            state.screening.steps += harmful / len(found.reports)
            state.screening.extend(state.progress.updates)

    def _overrule(
        self, verdict: blame.Verdict, own: Pass, found: Gradient, batch: CutBatch, loss_fn: LossFn
    ) -> tuple[Pass, Gradient, blame.Verdict]:
        """For ``watch_only``: report the remedy, and then do what the stock loop would."""
        if verdict.failure:
            self._recovery.recover(verdict.failure)
        if found.reports or verdict.failure:  # the gradient in place may not be the stock loop's
            own, found = self._agreement.unguarded_gradient(batch, loss_fn)
        if self._optimizer.scaling and not math.isfinite(found.norm):
            return own, found, blame.Verdict(rejected=Rejection.OVERFLOW)
        return own, found, blame.Verdict()

    def _drop_failed_gradient(self, failure: Failure) -> Failure:
        """Returns the failure with what else the gradient or the weights tell of it."""
        if failure.cause is Cause.SCALE:
            names = self._run.ranks.gather(self._forward.first_bad_gradient())
            failure = failure._replace(where=next(filter(None, names), None))
        self._updater.discard()
        if failure.cause is Cause.WEIGHTS:  # they may only be huge, which is no fault of the host
            return self._auditor.check_weights() or failure
        return failure

    def _reject(self, reason: Rejection, completes_update: bool) -> Rejection | None:
        if reason is Rejection.OVERFLOW:
            self._updater.shrink_scale(completes_update)
        else:
            self._updater.discard()
        failure = self._auditor.check_weights()
        if self._run.config.watch_only and self._run.state.progress.alarms.raised:
            failure = failure or self._monitor.after_update(is_flush=False)  # a guarded run had one
        return (failure and self._recovery.recover(failure)) or reason

    def _update(self, last_norm: float = math.nan) -> Rejection | None:
        """Apply what is held. Then check, audit and snapshot the new weights, if that is due."""
        failure = self._updater.apply(last_norm)
        failure = failure or self._monitor.after_update(is_flush=math.isnan(last_norm))
        return self._recovery.recover(failure) if failure else None

    def _outcome(
        self, own: Pass, found: Gradient, applied: bool, rejected: Rejection | None
    ) -> Step:
        has_loss = rejected in (None, Rejection.OVERFLOW)  # the stock loop logs an overflow's too
        return Step(
            applied=applied,
            counted=rejected is None,
            rolled_back=rejected is Rejection.DIVERGENCE,
            reason=rejected.value if rejected else None,
            loss=found.loss if has_loss else math.nan,
            info=own.info if has_loss and own.loss is not None else NoInfo(),
            _norm=self._optimizer.last_norm if applied else math.nan,
        )
