"""The end of a run: its weights are audited a last time, put on disk, and reported."""

from __future__ import annotations

import contextlib
from dataclasses import replace
from pathlib import Path

from ... import events
from ...events import Cause
from ..compute.scorer import Scorer
from ..rules import damage
from ..rules.alarms import NEGLIGIBLE
from ..rules.damage import Finding
from ..rules.evidence import Failure
from ..run import Run
from . import exp_dir
from .audit import Auditor
from .monitor import Audit, Monitor
from .restore import Restorer
from .snapshots import Snapshots


class Verdict:
    def __init__(
        self,
        *,
        run: Run,
        scorer: Scorer,
        auditor: Auditor,
        monitor: Monitor,
        restorer: Restorer,
        snapshots: Snapshots,
    ) -> None:
        self._run = run
        self._scorer = scorer
        self._auditor = auditor
        self._monitor = monitor
        self._restorer = restorer
        self._snapshots = snapshots
        self._given: events.Finished | None = None

    def give(self, epoch_file: Path | None) -> Failure | None:
        """Returns why the run may not end as it is. All ranks must call.

        Args:
          epoch_file: Where the script saves the final weights. It may fail to, or be killed first,
            so they are written there now.
        """
        run, state = self._run, self._run.state
        step, was_checked = state.progress.step, state.verdict_at == state.progress.step
        if not (step or state.ledger.rollbacks):
            return Failure(Cause.NO_BATCH, stops=True)
        if failure := self._auditor.check_weights(optimizer_too=True):
            return failure

        audit = None
        if self._scorer.loss_fn is not None:
            audit = self._monitor.examine(is_final=True)
            if failure := self._judge(audit):
                return failure
        if not (was_checked or (audit and audit.comparison.is_measured)):
            return Failure(Cause.UNCHECKED, stops=True)
        if was_checked and epoch_file is None:
            return None

        state.verdict_at, state.suspicion = step, None
        checkpoint = self._store(audit, epoch_file)
        if checkpoint is None:
            state.verdict_at = None
            return Failure(Cause.UNSAVED, stops=True)
        forgot = audit and audit.finding is Finding.MILD_FORGETTING
        self._given = events.Finished(
            step,
            ratio=audit.comparison.ratio if audit else None,
            ignores_input=bool(audit and damage.has_learnt_little(audit.comparison)),
            forgotten=state.forgotten * (audit.comparison.ratio if audit and forgot else 1),
            dev_loss=self._dev_loss_remark(),
            quarantined=str(state.quarantine),
            rollbacks=len(state.ledger.rollbacks),
            lost=state.make_up.lost,
            owed=state.make_up.owed,
            base_lr=state.ledger.base_lr,
            asked_lr=state.ledger.asked_lr,
            set_aside_bytes=run.ranks.on_rank_zero(lambda: exp_dir.bytes_set_aside(run.exp_dir)),
            checkpoint=checkpoint,
        )
        run.emit(self._given)
        return None

    def after_validation(self) -> None:
        """A script's last validation can follow the verdict and change it. Any rank may call."""
        given, remark = self._given, self._dev_loss_remark()
        if given and given.step == self._run.state.progress.step and remark != given.dev_loss:
            self._given = replace(given, dev_loss=remark)
            self._run.emit(self._given)

    def _judge(self, audit: Audit) -> Failure | None:
        if audit.finding in (Finding.DAMAGE, Finding.DAMAGE_BY_DATA):
            return self._monitor.damage_found(audit, can_wait=False)
        if damage.is_deaf(audit.comparison, self._run.state.progress.updates):
            # The run may just have been too short, so there is no evidence against the rate.
            return Failure(Cause.DEAF, stops=True)
        return None

    def _store(self, audit: Audit | None, epoch_file: Path | None) -> str | None:
        """Make the weights the run's only snapshot. Returns a file that holds them, if any does."""
        run = self._run
        if run.config.watch_only:
            return str(epoch_file or "the last one")
        self._monitor.take_snapshot(audit, is_best=True, is_final=True)

        def write() -> str | None:
            if epoch_file and exp_dir.save(self._restorer.collect(run.state, dict), epoch_file):
                return str(epoch_file)
            snapshot = run.state.snapshots[-1]
            return (
                str(self._snapshots.path(snapshot))
                if self._snapshots.is_on_disk(snapshot)
                else None
            )

        return run.ranks.on_rank_zero(write)

    def _dev_loss_remark(self) -> str:
        run = self._run
        negligible = NEGLIGIBLE * run.state.progress.alarms.loss.highest_mean
        for dev in run.state.dev_losses:
            if dev.ends_far_above_lowest(negligible):
                remark = (
                    f"the validation loss ends at {dev.last:.3g} per frame, far above its"
                    f" {dev.lowest:.3g} at step {dev.lowest_step}."
                )
                names = (
                    f"checkpoint-{dev.lowest_step}",
                    "best-valid-loss",
                    f"epoch-{dev.lowest_epoch}",
                )
                with contextlib.suppress(StopIteration, OSError):
                    paths = (run.exp_dir / f"{name}.pt" for name in names)
                    remark += f" Try {next(filter(Path.is_file, paths))}, which may be better."
                return remark
        return ""
