"""The second half of a step: decide on what was agreed, and act."""

from __future__ import annotations

import math
from typing import Any

from ..err import TrainingAborted
from . import notices, plan, resume
from .agreement import Agreed
from .history import NORMS_KEPT, remembered, spike_floor, spike_limit
from .passes import LossFn
from .policy import Action, Evidence, decide
from .recovery import Recovery
from .rows import Rows
from .run import Run
from .step import NoInfo, Step

_UPDATE_NORMS_KEPT = 100
_MARGIN_IF_CLIPPED = 10  # a clipper makes lesser spikes harmless, and healthy runs have them
_MOST_DOUBTS = 3
_SETTLED_AFTER = 100  # updates


class Actor:
    """All ranks must call each public method together."""

    def __init__(self, run: Run, recovery: Recovery) -> None:
        self._run = run
        self._recovery = recovery
        self.just_loaded = False
        self.batch_idx_train: int | None = None
        """What to tell Eden, if the script counts."""

    def act(self, agreed: Agreed, batch: Rows, loss_fn: LossFn) -> Step:
        """Apply, skip, roll back or stop."""
        run, state = self._run, self._run.state
        evidence, limit = self._weigh(agreed)
        verdict, state.tally = decide(
            evidence,
            state.tally,
            run.config,
            started=bool(state.progress.trend.recent or state.ledger.setbacks)
            or any(f.out_of_memory for f in agreed.findings),
            moved=state.since_rollback > 0 or len(state.snapshots) > 1,
        )
        module = next((f.module for f in agreed.findings if f.module), None)
        notices.tell(run, agreed, verdict, limit, module, batch)
        if verdict.reason in (None, "spike"):
            self._learn(agreed, new_level=evidence.spike and verdict.action is Action.ACCEPT)
        info = NoInfo() if agreed.own.loss is None else agreed.own.info

        if verdict.action is Action.ACCEPT:
            run.ranks.copy_from_leader(run.passes.rewind.buffers())
            run.updater.hold(agreed.used, agreed.scale)
            if run.updater.held < run.config.accumulate:
                return Step(counted=True, loss=agreed.loss, info=info)
            norm = self.update(agreed.norm)
            if norm is None or self._loss_diverged(agreed, batch, loss_fn):
                return Step(rolled_back=True, reason="divergence")
            if plan.snapshot_due(state.progress.updates, run.config.snapshot_every):
                self._recovery.snapshot()
            elif any(f.snapshot_gone for f in agreed.findings):
                self._recovery.ensure_snapshot()
            return Step(applied=True, counted=True, loss=agreed.loss, info=info, _norm=norm)

        if verdict.action is Action.OVERFLOW:  # exactly what the stock loop does
            run.ranks.copy_from_leader(run.passes.rewind.buffers())
            run.rates.before_update(self.batch_idx_train)
            run.updater.shrink_scale()
            run.updater.zero_grad()
            if run.config.accumulate == 1:
                run.rates.after_update()
            if not self.weights_are_sound():
                return Step(rolled_back=True, reason="divergence")
            return Step(reason=verdict.reason, loss=agreed.loss, info=info)

        if verdict.reason == "scale":
            own = run.updater.first_bad_gradient(run.model)
            module = next(filter(None, run.ranks.gather(own)), None)
        run.updater.zero_grad()
        run.passes.rewind.restore_buffers()
        reason = verdict.reason or ""
        if verdict.action is Action.RAISE:
            raise agreed.own.error or self._error_elsewhere(agreed)
        if verdict.action is Action.STOP:
            self._recovery.stop(reason, None, None, "")
        if verdict.action is Action.DIVERGED:
            self._recovery.diverged(reason, module)
        elif self.weights_are_sound():
            return Step(reason=reason)
        return Step(rolled_back=True, reason="divergence")

    def update(self, norm: float) -> Any:
        """Apply what is held. Returns its norm, or None if that ended in a rollback."""
        run, state = self._run, self._run.state
        progress = state.progress
        run.rates.before_update(self.batch_idx_train)
        if self.just_loaded:
            self.just_loaded = False
            resume.check_first_update(run)
        warm = min((state.since_rollback + 1) / (state.warm_up + 1), 1)
        progress.updates += 1
        state.since_rollback += 1
        try:
            measured = run.updater.apply(norm, progress.update_norms, warm)
        except RuntimeError as error:
            if "not finite" not in str(error):  # ScaledAdam's own test
                raise
            self._recovery.diverged("non_finite", None)
            return None
        run.rates.after_update()
        run.note_rates()
        if run.config.clip_running:
            kept = progress.update_norms[1 - _UPDATE_NORMS_KEPT :]
            progress.update_norms = (*kept, float(measured))
        return measured if not self._check_is_due() or self.weights_are_sound() else None

    def weights_are_sound(self) -> bool:
        """Check them, and roll back if they are not."""
        name = self._recovery.bad_weight()
        if name is not None:
            self._recovery.diverged("weights", name)
        return name is None

    def end_epoch(self) -> None:
        """The recipe saves ``epoch-N.pt`` next, and may then finish."""
        if self.weights_are_sound() and self._run.state.progress.trend.just_blew_up():
            self._run.record(
                "drift",
                "The epoch ends with a loss above where the run started, too soon to tell if it "
                "will last. If this was the last epoch, use an earlier checkpoint.",
            )

    def _check_is_due(self) -> bool:
        """Looking at the new weights makes a GPU wait, so there it is done only when the recipe
        may save or average them next, or while the run is young or in trouble."""
        run, state = self._run, self._run.state
        periods = (run.params.get(key) for key in ("save_every_n", "average_period"))
        return (
            run.ranks.device.type == "cpu"
            or state.since_rollback <= _SETTLED_AFTER
            or any(state.tally.failures)
            or state.progress.trend.is_wild(state.progress.trend.recent[-1])
            or plan.snapshot_due(state.progress.updates, run.config.snapshot_every)
            or any(period and state.progress.step % period == 0 for period in periods)
        )

    def _weigh(self, agreed: Agreed) -> tuple[Evidence, float]:
        run, progress, findings = self._run, self._run.state.progress, agreed.findings
        overflow = not math.isfinite(agreed.norm)
        limit = math.inf
        if agreed.cuts and not overflow:
            ratio = run.config.spike_ratio * (_MARGIN_IF_CLIPPED if run.updater.clips else 1)
            limit = spike_limit(agreed.sample(), progress.norms, ratio)
            limit = max(limit, spike_floor(progress.usual_norms, agreed.sample()))
        fine_ranks = sum(f.clean > 0 and not f.suspects for f in findings)
        evidence = Evidence(
            clean=agreed.cuts,
            certain=sum(len(f.certain) for f in findings),
            suspects=sum(len(f.suspects) for f in findings),
            witnessed=all(f.witnessed for f in findings if f.suspects),
            ranks_fine=len(findings) > 1 and 2 * fine_ranks >= len(findings),
            raised=sum(f.raised for f in findings),
            unstable=any(f.unstable for f in findings),
            imprecise=any(f.imprecise for f in findings),
            dead=any(f.dead for f in findings),
            overflow=overflow,
            next_scale=agreed.scale * (run.scaler.get_backoff_factor() if overflow else 1.0),
            spike=agreed.norm > limit,
            wild=agreed.cuts > 0 and progress.trend.is_wild(agreed.level / 2),
        )
        return evidence, limit

    def _learn(self, agreed: Agreed, new_level: bool) -> None:
        progress = self._run.state.progress
        # When spikes have not stopped, they are the new normal.
        kept = self._run.config.patience if new_level else NORMS_KEPT - 1
        progress.norms = (*progress.norms[-kept:], tuple(agreed.sample()))
        progress.usual_norms = remembered(progress.usual_norms, agreed.sample())
        progress.trend = progress.trend.after(agreed.level, progress.updates)

    def _loss_diverged(self, agreed: Agreed, batch: Rows, loss_fn: LossFn) -> bool:
        """Follow up a rising loss: roll back, warn, or accept the new level."""
        run, progress = self._run, self._run.state.progress
        trend = progress.trend
        blown_up = trend.blown_up()
        if not (blown_up or trend.drifting(progress.updates)):
            return False
        ratio = 1.5 if blown_up else 1.1
        seen = self._recovery.compare(batch, agreed.own.rows, loss_fn)
        worse = seen is not None and seen.model_got_worse(ratio)
        changed = not worse and (seen is None or seen.task_changed(agreed.level, ratio))
        if blown_up and not changed:
            if worse or trend.doubts >= _MOST_DOUBTS:
                self._recovery.diverged("loss", None)
                return True
            progress.trend = trend.doubted()
            return False
        creeping = worse or not trend.rose_suddenly()
        if creeping and not trend.warned:
            updates = plan.target(run.state.snapshots, trend.good_until, None, 0)
            path = run.store.path(run.state.ledger.run, updates)
            advice = "look at the data and the loss" if changed else "consider a lower rate"
            run.record(
                "drift",
                f"The loss has been rising for {progress.updates - trend.good_until} updates, from "
                f"{trend.best:.4g} to {trend.slow:.4g} an input frame. Training goes on; {advice}. "
                f"The last good snapshot is {path}",
                snapshot=str(path),
            )
        stays = creeping and not blown_up
        progress.trend = trend._replace(warned=True) if stays else trend.rebased(progress.updates)
        return False

    def _error_elsewhere(self, agreed: Agreed) -> TrainingAborted:
        rank, found = next((r, f) for r, f in enumerate(agreed.findings) if f.raised)
        return TrainingAborted(f"The loss raised on every cut of rank {rank}: {found.error}")
