"""Save a run that a signal has asked to leave, and exit."""

from __future__ import annotations

import contextlib
import signal
from collections.abc import Mapping
from typing import Any, NoReturn

from .. import events
from .compute.agreement import Agreement, RankLeaves
from .feed import Feed
from .process.job import Job
from .process.signals import exit_code
from .recovery import exp_dir
from .recovery.restore import Restorer
from .recovery.start import Start
from .reporting.advice import command_to_go_on
from .run import Run
from .step import TrainingStep


class Leaving:
    def __init__(
        self,
        *,
        run: Run,
        job: Job,
        start: Start,
        feed: Feed,
        agreement: Agreement,
        step: TrainingStep,
        restorer: Restorer,
    ) -> None:
        self._run = run
        self._job = job
        self._start = start
        self._feed = feed
        self._agreement = agreement
        self._step = step
        self._restorer = restorer

    def save_and_exit(self, between_steps: bool) -> NoReturn:
        """All ranks must call.

        A rank that got the signal comes here in place of its next step, and fetches the others
        from theirs. So only that rank knows the sampler's place.
        """
        run, job, mine = self._run, self._job, None
        if between_steps:
            mine = (job.signal, self._feed.position() if self._feed.is_open else None)
            with contextlib.suppress(RankLeaves):
                self._agreement.end_of_data(leaves=True)
        signalled = [(rank, *got) for rank, got in enumerate(run.ranks.gather(mine)) if got]
        rank, number, position = signalled[0]
        assert number is not None
        job.about_to_save(number)
        self._step.prepare_to_save()
        try:
            step, name = run.state.progress.step, signal.Signals(number).name
            run.publish_state()
            run.emit(events.Signalled(step, signal=name, rank=rank))
            self._start.named_files.put_back()
            has_trained = step != self._start.began_at
            path = run.ranks.on_rank_zero(lambda: self._save(position)) if has_trained else None
            command = command_to_go_on(run.params, self._flags_to_go_on(has_saved=bool(path)))
            run.emit(events.Preempted(step, signal=name, checkpoint=path, command=command))
            job.saved_after_signal()
            run.ranks.gather(None)  # a launcher ends rank 0 as soon as another has left
        finally:
            job.answered_signal()
        raise SystemExit(exit_code(number))  # which no ``except Exception`` takes for a crash

    def _save(self, position: Mapping[str, Any] | None) -> str | None:
        """Write ``checkpoint-N.pt`` as icefall does, with that state of the sampler."""
        content = {**self._restorer.collect(self._run.state, dict), "sampler": position}
        return exp_dir.save_numbered(self._run.exp_dir, content)

    def _flags_to_go_on(self, has_saved: bool) -> dict[str, str]:
        run = self._run
        if run.goes_on_by_itself:
            return {} if run.state.knows_place(run.params.epoch) else {"--guard-continue": "1"}
        if has_saved and "start_batch" in run.params.values:
            return {"--start-batch": str(run.state.progress.step)}
        return {}
