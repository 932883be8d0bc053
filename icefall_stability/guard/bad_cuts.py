"""Keep bad cuts out of a step, put them in quarantine, and report what each rank has found."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import groupby

from .. import events
from ..events import CutFault, one_line
from .compute.bisect import works_again
from .compute.forward import Forward, LossFn
from .compute.scorer import Scorer
from .data.batch import CutBatch, Sample
from .data.quarantine import Entry
from .data.screen import Screen
from .rules.evidence import BadCut, Gradient, RankReport
from .run import Run


class BadCuts:
    def __init__(self, run: Run, forward: Forward, scorer: Scorer) -> None:
        self._run = run
        self._forward = forward
        self._scorer = scorer
        self.screen = Screen()

    def usable_rows(self, batch: CutBatch, loss_fn: LossFn, report: RankReport) -> list[int]:
        """This rank's rows to train on. What is wrong with the others goes into ``report``."""
        rows: Sequence[int] = range(len(batch))
        state = self._run.state
        if state.quarantine.entries:
            rows = self._not_in_quarantine(batch, loss_fn, report)
        usable, bad_input = self.screen(batch, rows)
        report.bad_data += bad_input
        if (
            usable
            and state.screening.is_on(state.progress.updates)
            and self._is_harmful(batch, usable)
        ):
            report.harmful += [batch.blame(row, CutFault.HARMFUL) for row in usable]
            return []
        return usable

    def release_working(self, found: Gradient) -> None:
        """Let out the cuts on probation that have worked again on any rank."""
        state = self._run.state
        working = {cut_id for report in found.reports for cut_id in report.working}
        if released := sorted(working.intersection(state.quarantine.entries)):
            state.quarantine.release(released)
            self._run.emit(events.Released(state.progress.step, cut_ids=released))

    def record(self, found: Gradient, blames_cuts: bool) -> None:
        """Quarantine the cuts that are to blame, and say what else went wrong on each rank."""
        step, emit = self._run.state.progress.step, self._run.emit
        for rank, report in enumerate(found.reports):
            failing, shape = report.failing_cuts, report.shape
            blamed = report.bad_data + report.harmful + (failing if blames_cuts else [])
            self.quarantine(blamed, rank, shape)
            if report.finite_in_fp32:
                redone = report.clean > 0
                emit(
                    events.FiniteInFp32(
                        step, module=found.module, rank=rank, batch=shape, redone=redone
                    )
                )
            elif report.raised:
                emit(
                    events.LossRaised(
                        step, cut_ids=report.raised_on, error=report.error, rank=rank, batch=shape
                    )
                )
            elif failing and not blames_cuts:
                emit(
                    events.CutsFailed(
                        step,
                        cut_ids=[cut.cut_id for cut in failing],
                        reason=failing[0].reason,
                        module=found.module,
                        rank=rank,
                        batch=shape,
                    )
                )

    def quarantine(self, cuts: Sequence[BadCut], rank: int, shape: Mapping[str, int]) -> None:
        """Add the cuts that are new, with one incident for each reason."""
        step, quarantine = self._run.state.progress.step, self._run.state.quarantine
        new = [cut for cut in cuts if cut.cut_id not in quarantine.entries]
        for reason, same in groupby(sorted(new, key=_reason), key=_reason):
            group = list(same)
            if not self._run.config.watch_only:
                quarantine.add({c.cut_id: _entry(c, step) for c in group if c.cut_id is not None})
            self._run.emit(
                events.Quarantined(
                    step,
                    cut_ids=[cut.cut_id for cut in group],
                    reason=reason,
                    detail=group[0].detail,
                    seconds=round(sum(cut.seconds for cut in group), 3),
                    rank=rank,
                    batch=shape,
                    in_all=str(quarantine),
                )
            )

    def _not_in_quarantine(self, batch: CutBatch, loss_fn: LossFn, report: RankReport) -> list[int]:
        """The rows with no cut in quarantine, and those on probation that work again."""
        entries, epoch_began_at = self._run.state.quarantine.entries, self._run.state.epoch_began_at
        held = batch.among(entries)
        rows = [row for row in range(len(batch)) if row not in held]
        if not held:
            return rows
        sane = self.screen(batch, range(len(batch)))[0]
        company = [row for row in sane if row not in held][-1:]
        for row, names in held.items():
            names = [name for name in names if name not in report.working]
            if not all(entries[name].on_probation(epoch_began_at) for name in names):
                continue
            was_harmful = any(entries[name].reason == CutFault.HARMFUL for name in names)
            if was_harmful and self._is_harmful(batch, [row]):
                continue
            if not names or (
                row in sane and works_again(self._forward, batch, row, company, loss_fn)
            ):
                report.working += names
                rows.append(row)
            else:
                report.still_bad += len(names)
        return sorted(rows)

    def _is_harmful(self, batch: CutBatch, rows: Sequence[int]) -> bool:
        limit = self._run.state.screening.limit
        if limit is None:
            return False
        with self._scorer.leaving_no_trace():
            (loss,) = self._scorer.losses([Sample(batch, rows)])
        return limit < loss < math.inf  # a pass that fails is left to the search for bad cuts


def _reason(cut: BadCut) -> CutFault:
    return cut.reason


def _entry(cut: BadCut, step: int) -> Entry:
    seconds, detail = round(float(cut.seconds), 2), one_line(cut.detail)
    return Entry(reason=cut.reason.value, step=step, seconds=seconds, detail=detail)
