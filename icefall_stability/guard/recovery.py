"""Snapshots, rollback and giving up. All ranks must call each method together."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any, NoReturn

import torch

from ..checkpoint.io import PARTS, collect
from ..err import TrainingAborted
from ..lr.backoff import LADDER_FLOOR, LADDER_TOP, is_scaled_adam, lowered, on_ladder
from . import plan, report
from .history import Comparison
from .passes import LossFn
from .policy import Tally
from .rows import Rows
from .run import Run
from .state import Progress
from .tensors import first_non_finite, total_norm

_REWOUND_PARAMS = ("best_train_loss", "best_train_epoch", "best_valid_loss", "best_valid_epoch")
_PLAIN = (bool, int, float, str, PurePath, type(None))


class Recovery:
    """Acts on divergence."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._ledger_unsaved = False

    def bad_weight(self) -> str | None:
        """The name of a weight or buffer that is not finite on some rank."""
        run = self._run
        buffers = run.passes.rewind.watched()
        tensors = [*run.updater.parameters, *(t for _, t in buffers)]
        norm = total_norm(tensors, run.ranks.device)
        if run.ranks.world_size == 1 and not norm.is_cuda:
            finite = math.isfinite(norm.numpy())
        else:
            finite = all(math.isfinite(n) for (n,) in run.ranks.exchange(norm[None], ())[0])
        if finite:
            return None
        own = first_non_finite([*run.model.named_parameters(), *buffers])
        return next(filter(None, run.ranks.gather(own)), "the weights")

    def ensure_snapshot(self) -> None:
        """Take a first snapshot, or put the present point in the place of a newest that is gone.

        The list stays as it was, so that a replay after a restart makes the same choices.
        """
        run, state = self._run, self._run.state
        if run.ranks.from_leader(run.snapshot_is_gone) and self.bad_weight() is None:
            state.snapshots = state.snapshots or (state.progress.updates,)
            self._write_newest(needed=True)

    def snapshot(self) -> None:
        """Save the present point, which has been checked, and thin out the older ones."""
        run, state = self._run, self._run.state
        before, progress = state.snapshots, state.progress
        taken = [*(n for n in before if n < progress.updates), progress.updates]
        kept = plan.thinned(taken, progress.trend.good_until, run.config.max_snapshots)
        state.snapshots = tuple(kept)
        if not self._write_newest(needed=False):
            state.snapshots = before

    def _write_newest(self, needed: bool) -> bool:
        run, state = self._run, self._run.state

        def write() -> str | None:
            params: dict[str, Any] = {
                k: v for k, v in run.params.items() if isinstance(v, _PLAIN) and k not in PARTS
            }
            params["batch_idx_train"] = state.progress.step
            params["stability"] = run.publish()
            files = run.store.exp_dir.glob("*.pt")
            params["files_then"] = {path.name: path.lstat().st_mtime_ns for path in files}
            parts = (run.rates.optimizer, run.rates.scheduler, run.scaler, None)
            content = collect(run.model, run.model_avg, params, *parts)
            failure = run.store.save(self._paths()[-1], content, needed=needed)
            if failure is None:
                run.store.keep_only(self._paths())
            return failure

        failure = run.ranks.from_leader(write)
        if failure is not None:
            outcome = "It is kept in memory" if needed else "The older ones stay"
            run.record("snapshot_failed", f"{failure}. {outcome}; free some disk space.")
        return failure is None

    def save_ledger(self) -> None:
        """Write the last rollback's ledger. This waits for the next step, so that a loop which
        saves a checkpoint right after a rollback replays exactly if it is killed before that."""
        if self._ledger_unsaved and self._run.ranks.rank == 0:
            self._run.store.write_ledger(self._run.state.ledger)
        self._ledger_unsaved = False

    def compare(self, batch: Rows, rows: Sequence[int], loss_fn: LossFn) -> Comparison | None:
        """Run this very batch on the present weights, and on the last good snapshot's."""
        run, passes = self._run, self._run.passes
        found = self._fetch(self._target(), keys=("model", "stability"))
        if found is None:
            return None

        def loss() -> float:
            with torch.no_grad():
                result = passes.run(batch, rows, loss_fn, backward=False)
            passes.undo(backward=False)
            return 0.0 if result.loss is None else float(result.loss)

        passes.rewind.mark()
        now = loss()
        present = {
            name: p.detach().to("cpu", copy=True) for name, p in run.model.named_parameters()
        }
        try:
            run.model.load_state_dict(found[1]["model"])
            then = loss()
        finally:
            run.model.load_state_dict(present, strict=False)
            passes.undo(backward=False)
        now, then = map(sum, zip(*run.ranks.gather((now, then))))
        levels = found[1]["stability"]["progress"]["trend"]["recent"][-5:]
        usual = statistics.median(levels) if levels else run.state.progress.trend.start
        return Comparison(now, then, usual)

    def diverged(self, cause: str, module: str | None) -> None:
        """Roll back and back off, or stop if that cannot help."""
        run, state, config = self._run, self._run.state, self._run.config
        ledger, updates = state.ledger, state.progress.updates
        last = ledger.setbacks[-1] if ledger.setbacks else None
        target = self._target()
        setback = plan.Setback(updates, target, state.since_rollback, cause, ledger.base_lr)

        optimizer = run.rates.optimizer
        quick = state.since_rollback <= plan.QUICK or plan.recurs(updates, last)
        floor = config.min_base_lr or (
            LADDER_FLOOR if on_ladder(ledger.first_lr, optimizer) else ledger.first_lr / 1000
        )
        new_lr = lowered(ledger.base_lr, optimizer, config.back_off ** (1 + quick))
        if is_scaled_adam(optimizer):  # its rate is relative, so the top rung suits any model
            new_lr = min(new_lr, LADDER_TOP)
        new_lr = max(new_lr, floor)

        if target == updates and cause != "weights":
            self.stop(cause, module, setback, "There are no earlier weights to return to.")
        if len(ledger.setbacks) - ledger.forgiven >= config.max_rollbacks:
            self.stop(cause, module, setback, f"All {config.max_rollbacks} rollbacks are spent.")
        if new_lr >= ledger.base_lr:
            self.stop(cause, module, setback, f"base_lr is at its floor of {floor:g}.")
        found = self._fetch(target)
        if found is None:
            self.stop(cause, module, setback, "There is no snapshot to return to.")

        failed_step, old_lr = state.progress.step, ledger.base_lr
        moved = self._restore(found[1], new_lr)
        ledger.setbacks += (setback._replace(returned_to=found[0]),)
        state.warm_up = plan.warm_up_length(updates)
        self._ledger_unsaved = True
        run.record(
            "rollback",
            f"{report.CAUSES[cause]}{report.first_seen(module)}. Back to step "
            f"{state.progress.step}, base_lr {old_lr:g} -> {new_lr:g}, with a warm-up of "
            f"{state.warm_up} updates." + (f" Set aside: {', '.join(moved)}." if moved else ""),
            step=failed_step,
            to_step=state.progress.step,
            base_lr_before=old_lr,
            base_lr=new_lr,
            cause=cause,
            module=module,
        )
        self._pardon(failed_step, after_step=state.progress.step)

    def stop(
        self, cause: str, module: str | None, setback: plan.Setback | None, why: str
    ) -> NoReturn:
        """Leave the model at its last good point, and raise with a report.

        ``setback`` is None where the data is at fault and the model is sound.
        """
        run, state = self._run, self._run.state
        failed_step = state.progress.step
        summary = report.summary(run, cause, module, setback, why)
        if setback is None:
            # Once the storage is mended, these cuts are fine.
            self._pardon(failed_step, after_step=failed_step - 200, unreadable=True)
            if state.snapshots[-1:] != (state.progress.updates,) and self.bad_weight() is None:
                self.snapshot()
        found = self._fetch(setback.returned_to if setback else state.progress.updates)
        good: Path | None = None
        if found is not None:
            if setback is not None:
                self._restore(found[1], state.ledger.base_lr)
                self._pardon(failed_step, after_step=state.progress.step)
            path = run.store.path(state.ledger.run, found[0])
            good = run.ranks.from_leader(lambda: run.store.last_good_checkpoint(found[1], path))
        text = summary + report.way_on(run, good, setback)
        self._ledger_unsaved = True
        self.save_ledger()
        run.publish()
        checkpoint = None if good is None else str(good)
        details = {"cause": cause, "module": module, "last_good_checkpoint": checkpoint}
        run.record("abort", text, step=failed_step, **details)
        raise TrainingAborted(text, checkpoint)

    def _paths(self) -> list[Path]:
        state = self._run.state
        return [self._run.store.path(state.ledger.run, n) for n in state.snapshots]

    def _target(self) -> int:
        state = self._run.state
        last = state.ledger.setbacks[-1] if state.ledger.setbacks else None
        good_until, updates = state.progress.trend.good_until, state.progress.updates
        return plan.target(state.snapshots or [0], good_until, last, updates)

    def _fetch(self, target: int, keys: Sequence[str] = ()) -> tuple[int, dict[str, Any]] | None:
        """That snapshot from rank 0; failing that, an older one; failing that, a newer one."""
        run, state = self._run, self._run.state

        def load() -> tuple[int, dict[str, Any]] | None:
            for n in sorted(state.snapshots, key=lambda n: (n > target, abs(n - target))):
                snapshot = run.store.load(run.store.path(state.ledger.run, n))
                if snapshot is not None:
                    return n, {key: snapshot[key] for key in keys or snapshot}
            return None

        return run.ranks.from_leader(load)

    def _restore(self, snapshot: Mapping[str, Any], base_lr: float) -> list[str]:
        """Return to a snapshot at this rate. Returns the checkpoints that were set aside."""
        run, state = self._run, self._run.state
        label = f"step-{state.progress.step}"
        run.updater.drop_held()
        run.updater.zero_grad()
        run.model.load_state_dict(snapshot["model"])
        if run.model_avg is not None and "model_avg" in snapshot:
            run.model_avg.load_state_dict(snapshot["model_avg"])
        if run.updater.scaling and snapshot["grad_scaler"]:
            run.scaler.load_state_dict(snapshot["grad_scaler"])
        saved = snapshot["stability"]
        then = saved["ledger"]["base_lr"]
        run.rates.restore(snapshot, now=state.ledger.base_lr, then=then, new=base_lr)
        state.ledger.base_lr = base_lr
        state.progress = Progress.load(saved["progress"])
        state.snapshots = tuple(n for n in state.snapshots if n <= state.progress.updates)
        state.tally = Tally()
        state.since_rollback = 0
        if run.params.get("batch_idx_train"):
            run.last_counter = run.params["batch_idx_train"] = state.progress.step
        for key in _REWOUND_PARAMS:
            if key in run.params and key in snapshot:
                run.params[key] = snapshot[key]
        run.note_rates()
        return run.ranks.from_leader(lambda: run.store.set_aside(snapshot, label))

    def _pardon(self, step: int, **which: Any) -> None:
        freed = self._run.quarantine.release(**which)
        if freed:
            message = f"{report.name_cuts(freed)} will be tried again."
            self._run.record("pardon", message, step=step, cuts=freed)
