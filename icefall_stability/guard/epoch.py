"""One epoch: the loader's own pass, further passes that make up lost steps, and the verdict."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from .. import events
from ..events import Cause
from .compute.agreement import Agreement
from .compute.schedule import Schedule
from .compute.scorer import Scorer
from .feed import Feed
from .process.job import Job
from .recovery import exp_dir
from .recovery.audit import Auditor
from .recovery.restore import Restorer
from .recovery.rollback import Recovery
from .recovery.start import Start
from .recovery.verdict import Verdict
from .rules.evidence import Failure, Obstacle
from .run import Run


class Epochs:
    """All ranks must call each method together."""

    def __init__(
        self,
        *,
        run: Run,
        job: Job,
        start: Start,
        feed: Feed,
        agreement: Agreement,
        schedule: Schedule,
        restorer: Restorer,
        scorer: Scorer,
        auditor: Auditor,
        verdict: Verdict,
        recovery: Recovery,
    ) -> None:
        self._run = run
        self._job = job
        self._start = start
        self._feed = feed
        self._agreement = agreement
        self._schedule = schedule
        self._restorer = restorer
        self._scorer = scorer
        self._auditor = auditor
        self._verdict = verdict
        self._recovery = recovery
        self._is_first = True
        self.steps_taken = 0
        """Calls of ``Guard.step`` in this process."""
        self.only_wants_loss_fn = False
        """The present batch is not to be trained on."""

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        run, feed, steps_before = self._run, self._feed, self.steps_taken
        resumed = self._is_first and not self.steps_taken and run.state.progress.step > 0
        self._is_first = False
        goes_on = self._begin(resumed)
        yield from self._with_epoch_files(feed.own_pass(loader, goes_on))
        if feed.drawn and self.steps_taken == steps_before and not resumed:
            return  # this was no training loop
        self._start.begin()
        if resumed and self._needs_loss_fn():
            yield from self._batch_for_the_audit(loader)

        has_more = True
        while True:
            self._agreement.end_of_data()
            if feed.drawn and not resumed:
                feed.warn_of_unknown_cuts()
            with self._job.auditing():
                failure = self._auditor.check_weights()
                if not (failure or feed.drawn or resumed):
                    failure = Failure(Cause.NO_BATCH, stops=True)
                makes_up = not failure and has_more and self._begin_further_pass()
                if not (failure or makes_up):
                    failure = self._end()
                rolled_back = failure and self._recovery.recover(failure, is_end=self._is_last())
            if makes_up:
                steps_before = self.steps_taken
                run.publish_state()
                yield from self._with_epoch_files(feed.further_pass(loader))
                has_more = self.steps_taken > steps_before
            elif rolled_back:
                self._write_epochs_regained()
            else:
                if failure and self._is_last():  # a dry run has only reported it
                    self._job.finished()
                self._auditor.may_have_saved = True
                return

    def finish(self, problem: str | None) -> None:
        """Give the verdict. There is no data left, so weights that fail end the run."""
        if self._start.is_finished and not problem:
            return self._job.finished()
        self._start.begin()
        with self._job.auditing():
            failure = Failure(Cause.REJECTED, problem, stops=True) if problem else None
            failure = failure or self._verdict.give(epoch_file=None)
            if failure:
                self._recovery.recover(
                    failure._replace(obstacle=Obstacle.NO_DATA_LEFT), is_end=True
                )
        self._job.finished()

    def _begin(self, resumed: bool) -> bool:
        """Returns whether this is the epoch in which a resumed run was cut off."""
        state, epoch = self._run.state, self._run.params.epoch
        make_up = state.make_up
        goes_on = resumed and make_up.epoch == epoch
        if not goes_on:
            state.epoch_began_at = state.progress.step
            make_up.epoch, make_up.passes, make_up.drawn = epoch, 0, 0
        self._learn_first_epoch(epoch)
        self._start.named_files.put_back()
        self._run.emit(events.Running(state.progress.step))
        self._write_epochs_regained()
        return goes_on

    def _begin_further_pass(self) -> bool:
        """Returns whether there are steps to make up."""
        state, make_up = self._run.state, self._run.state.make_up
        if not (make_up.owed and self._run.config.make_up):
            return False
        if not make_up.passes:
            self._run.emit(events.MakingUp(state.progress.step, steps=make_up.owed))
        make_up.passes, make_up.drawn = make_up.passes + 1, 0
        return True

    def _end(self) -> Failure | None:
        run = self._run
        run.state.make_up.passes = run.state.make_up.drawn = 0
        if not self._is_last():
            return None
        failure = self._verdict.give(run.exp_dir / f"epoch-{run.params.epoch}.pt")
        if not failure:
            self._start.named_files.release()
            self._job.finished()
        return failure

    def _is_last(self) -> bool:
        """A script that may count its epochs from 0 gets a verdict in both of its last two."""
        left = self._run.params.epochs_left()
        return left is not None and left <= (0 if self._run.state.first_epoch == 1 else 1)

    def _learn_first_epoch(self, epoch: int | None) -> None:
        run, state = self._run, self._run.state
        if epoch == 0:
            state.first_epoch = 0
        elif state.first_epoch is None and epoch == 1 and not state.progress.step:
            state.first_epoch = 1
        elif state.first_epoch is None and epoch is not None:
            paths = [run.exp_dir / f"epoch-{n}.pt" for n in (0, 1)]
            saved = run.ranks.on_rank_zero(lambda: list(map(os.path.exists, paths)))
            state.first_epoch = saved.index(True) if any(saved) else None

    def _needs_loss_fn(self) -> bool:
        """Whether the run was resumed with no step left, and its weights are yet to be audited."""
        run = self._run
        may_be_last = self._is_last() or run.params.epochs_left() is None
        is_checked = run.state.verdict_at == run.state.progress.step
        return self._scorer.loss_fn is None and may_be_last and not is_checked

    def _batch_for_the_audit(self, loader: Iterable[Any]) -> Iterator[Any]:
        """Only a step brings the loss function. So the script gets one that changes nothing."""
        self.only_wants_loss_fn = True
        try:
            yield from self._feed.spare_batch(loader)
        finally:
            self.only_wants_loss_fn = False

    def _with_epoch_files(self, batches: Iterator[Any]) -> Iterator[Any]:
        try:
            for batch in batches:
                yield batch
                if self._run.state.make_up.epochs_ahead:
                    self._write_epochs_regained()
        finally:
            batches.close()  # type: ignore[attr-defined]

    def _write_epochs_regained(self) -> None:
        """Write each set-aside ``epoch-N.pt`` whose step the run has reached again."""
        run, state, make_up = self._run, self._run.state, self._run.state.make_up
        while make_up.epochs_ahead and make_up.epochs_ahead[0][1] <= state.progress.step:
            epoch = make_up.epochs_ahead[0][0]
            make_up.epochs_ahead = make_up.epochs_ahead[1:]
            run.emit(events.EpochRewritten(state.progress.step, epoch=epoch))
            if run.ranks.rank == 0:
                # Whoever starts from that file goes through the later epochs, and owes nothing.
                repaid = replace(make_up, epoch=epoch, owed=0, epochs_ahead=(), passes=0, drawn=0)
                content = self._restorer.collect(replace(state, make_up=repaid, epoch_is_over=True))
                content.update(cur_epoch=epoch, is_made_up=True)
                exp_dir.save(content, run.exp_dir / f"epoch-{epoch}.pt")
        now_in = make_up.epochs_ahead[0][0] if make_up.epochs_ahead else None
        self._schedule.follow(run.params.epoch, now_in)
        run.publish_state()
