"""The words of the report with which the guard gives up."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..checkpoint.folder import NUMBERED
from ..err import describe_run
from . import plan
from .run import Run

CAUSES = {
    "weights": "The weights are not finite",
    "scale": "grad_scale is too small (under 1e-05): gradients keep overflowing",
    "non_finite": "The loss or its gradient keeps being non-finite",
    "precision": "Activations overflow in half precision, and are finite in fp32",
    "loss": "The loss stays far above its best, and above where it started",
    "cuts": "Too many cuts are bad",
    "idle": "No cut was left to train on, step after step",
}


def first_seen(module: str | None) -> str:
    return f" (first non-finite: {module})" if module else ""


def name_cuts(cut_ids: Sequence[str | None], most: int = 5) -> str:
    """The cuts' names, for a log line.

    >>> name_cuts(["a", "b", "c"], most=2)
    '3 cuts (a, b, ...)'
    """
    names = [cut_id for cut_id in cut_ids if cut_id is not None]
    shown = ", ".join(names[:most] + ["..."] * (len(names) > most))
    count = f"{len(cut_ids)} cut{'s' * (len(cut_ids) != 1)}"
    return f"{count} ({shown or 'unnamed: make the dataset with return_cuts=True'})"


def lost_audio(run: Run) -> str:
    seconds = run.quarantine.seconds()
    return f"{len(run.quarantine.ids)} in all, {seconds:.1f} s ({seconds / 3600:.2f} hours)"


def summary(
    run: Run, cause: str, module: str | None, setback: plan.Setback | None, why: str
) -> str:
    """What went wrong, and what to change."""
    state = run.state
    lines = [f"Training stopped at step {state.progress.step}. {CAUSES[cause]}. {why}".strip()]
    if module:
        lines.append(f"First non-finite module: {module}")
    check_data = "`icefall-stability check-data --read-data` on the training manifest"
    if setback is None:
        tally = state.tally
        if cause == "cuts":
            lines.append(
                f"{tally.bad_cuts / tally.seen_cuts:.0%} of the recent cuts were bad; the limit is "
                f"{run.config.max_bad_share:.0%} (GuardConfig.max_bad_share)."
            )
        lines.append(f"In quarantine: {lost_audio(run)}. The latest:")
        lines += [f"  {k}: {v}" for k, v in list(run.quarantine.notes.items())[-3:]]
        lines.append(f"The data is the cause, not the learning rate: run {check_data}.")
        lines.append(f"Take mended cuts out of {run.store.folder / 'quarantine.txt'}.")
        return "\n".join(lines) + "\n"

    tries = [*state.ledger.setbacks[state.ledger.forgiven :], setback]
    lasted = (f"{s.base_lr:g} ({s.lasted} updates)" for s in tries)
    lines.append(f"base_lr tried, and how long each lasted: {', '.join(lasted)}.")
    if plan.rate_is_innocent(tries):
        lines.append(
            "The learning rate is not the cause: it fails as soon at any rate. Check that the "
            "features, tokens and model flags match the checkpoint that you start from, and run "
            f"{check_data}."
        )
    else:
        lines.append("Try a lower rate, a longer warm-up, or larger batches (accumulate).")
    if any(s.cause in ("precision", "scale") for s in tries):
        lines.append("Values leave the range of fp16: train in bf16 (--use-bf16 1) or in fp32.")
    return "\n".join(lines) + "\n"


def way_on(run: Run, good: Path | None, setback: plan.Setback | None) -> str:
    """The last good checkpoint, the command to go on from it, and the facts of the run."""
    flags: dict[str, str] = {}
    numbered = NUMBERED.fullmatch(good.name) if good else None
    if numbered:
        flags["--start-batch"] = numbered[2]
    if setback is not None:
        rate = f"{run.state.ledger.base_lr * run.config.back_off:.3g}"
        flags["--" + (run.rate_key or "base_lr").replace("_", "-")] = rate
    start = "" if numbered or good is None else " (the weights that this run started from)"
    return "\n".join(
        [
            f"Last good checkpoint: {good or 'none'}{start}",
            f"To go on: {command_with(_command(), flags)}",
            "When you ask for help, paste this:",
            *describe_run(run.params),
        ]
    )


def command_with(words: Sequence[str], flags: Mapping[str, str]) -> str:
    """A shell command in which these flags replace those of the same names.

    >>> command_with(["./train.py", "--base-lr=5", "--exp-dir", "my exp"], {"--base-lr": "0.02"})
    "./train.py --exp-dir 'my exp' --base-lr 0.02"
    """
    kept = [
        word
        for before, word in zip(["", *words], words)
        if before not in flags and word.partition("=")[0] not in flags
    ]
    return shlex.join([*kept, *(word for pair in flags.items() for word in pair)])


def _command() -> list[str]:
    script = Path(sys.argv[0])
    if script.name == "__main__.py":
        return ["python", "-m", script.parent.name, *sys.argv[1:]]
    return ["python", *sys.argv] if script.suffix == ".py" else sys.argv
