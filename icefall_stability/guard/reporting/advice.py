"""The report with which the guard gives up."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...err import describe_run
from ...events import CAUSES, Aborted, Cause, CutFault, printable
from ..config import GuardConfig
from ..data.quarantine import FILENAME
from ..params import IcefallParams
from ..rules.evidence import Failure, Obstacle
from ..rules.ledger import Rollback
from ..rules.rate import QUICK, WARM_UP, Plan
from ..state import State

_CHECK_DATA = "`icefall-stability check-data --read-data` on the training manifest"
_ON_DEVICE = (
    "The learning rate is not the cause, and neither is the data.",
    "Go on on another device or host. If it fails there too, the loss itself has changed: look "
    "for what in it depends on the step or the epoch.",
)
_ON_DEAF = (
    "It has learnt only how often each token comes. If the run was short, train for longer. "
    "Otherwise train anew at a lower rate, and check that the transcripts belong to the audio."
)
_ON_NO_BATCH = (
    "Check that the manifest has cuts, that the filters keep some, and that drop_last does not "
    "drop them all. A generator can be iterated only once."
)
_ON_HOST = (
    "The learning rate is not the cause, since no finite update makes a weight non-finite. Go on on"
    " another host, and look for code that writes to the weights."
)
_ON_START = (
    "Check that the features, tokens and model flags match the checkpoint that you start from, and"
    f" run {_CHECK_DATA}."
)
_ON_HARMFUL_DATA = (
    "The data is the cause, not the learning rate. Check the transcripts, the tokens and the"
    " features of the cuts that the harmful_data incident names. If the run is meant to move to"
    " that data, give --guard-reject-harmful-data 0."
)
_ON_UNCHECKED = (
    "Either the snapshots are lost, or the loss function does not run on earlier batches, or this"
    " process has had no step. Decode the checkpoint below before you trust it."
)
_ADVICE = {
    Cause.NO_BATCH: _ON_NO_BATCH,
    Cause.DEAF: _ON_DEAF,
    Cause.UNCHECKED: _ON_UNCHECKED,
    Cause.UNSAVED: "Free some disk space, or make the exp dir writable.",
}
"""For a run that stops as it is."""
_OBSTACLES = {
    None: "",
    Obstacle.NO_EARLIER_WEIGHTS: "There are no earlier weights to return to.",
    Obstacle.BUDGET_SPENT: "All {config.max_rollbacks} rollbacks are spent.",
    Obstacle.AT_FLOOR: "base_lr is at its floor of {base_lr:g}.",
    Obstacle.NO_SNAPSHOT: "There is no snapshot to return to.",
    Obstacle.TOO_FAR: "The last good point is over {config.max_rollback_steps} steps back.",
    Obstacle.NO_DATA_LEFT: "The final weights are not sound.",
    Obstacle.TOO_MUCH_DATA: "Over {config.max_bad_share:.0%} of the run's batches are such data.",
    Obstacle.CANNOT_READ: "The storage does not hand over the snapshot to return to.",
    Obstacle.CANNOT_WRITE: "The exp dir cannot be written, so a rollback is not safe.",
}


def aborted(
    *,
    step: int,
    failure: Failure,
    plan: Plan,
    state: State,
    config: GuardConfig,
    params: IcefallParams,
    folder: Path,
    checkpoint: str | None,
    start_flags: Mapping[str, str],
    explanation: str,
) -> Aborted:
    """What went wrong, what to change, and the command to go on with.

    Args:
      start_flags: Those by which the script goes on from ``checkpoint``. There are none if that
        is where the run started.
    """
    cause, module, ledger = failure.cause, failure.where, state.ledger
    record, rate_is_cause = plan.record, plan.rate_is_cause
    flags, next_lr = dict(start_flags), None
    if cause is Cause.DEVICE:
        advice, module = [f"It fails on {module}.", *_ON_DEVICE], None
    elif cause is Cause.REJECTED:
        advice, module = [str(module)], None
    elif plan.obstacle in (Obstacle.CANNOT_READ, Obstacle.CANNOT_WRITE):
        advice = ["Mend the storage, and go on."]
    elif record is None and cause in _ADVICE:
        advice = [_ADVICE[cause]]
    elif record is None:
        advice = _on_data(cause, state, config, folder / FILENAME)
    else:
        advice = _on_rate([*ledger.tries, record], rate_is_cause)
        next_lr = float(f"{ledger.base_lr * config.back_off:.3g}") if rate_is_cause else None
    if next_lr:
        flags["--" + (params.lr_key or "base_lr").replace("_", "-")] = f"{next_lr:g}"
    why = _OBSTACLES[plan.obstacle].format(config=config, base_lr=ledger.base_lr)
    remark = ""
    if checkpoint and cause is Cause.DEAF and failure.stops:
        remark = " (only to go on from: these weights ignore the audio)"
    elif checkpoint and not start_flags:
        remark = " (the weights that this run started from)"
    has_steps_left = cause not in (Cause.REJECTED, Cause.UNCHECKED)
    lines = [
        f"Training stopped at step {step}. {CAUSES[cause]}. {why}".strip(),
        *([f"First non-finite module: {module}"] if module else []),
        *filter(None, [explanation]),
        *advice,
        f"Last good checkpoint: {checkpoint or 'none'}{remark}",
        *([f"To go on: {command_to_go_on(params, flags)}"] if has_steps_left else []),
        "When you ask for help, paste this:",
        *describe_run(params.values),
    ]
    sentences = [line.removesuffix(" The latest:") for line in advice if line[0] != " "]
    return Aborted(
        step,
        cause=cause,
        module=module,
        last_good_checkpoint=checkpoint,
        advice=sentences,
        next_base_lr=next_lr,
        report="\n".join(lines),
    )


def command_to_go_on(params: IcefallParams, flags: Mapping[str, str]) -> str:
    """This process's command with these flags, and without the one that makes it start anew."""
    return command_with(params.command(), {"--guard-auto-resume": None, **flags})


def command_with(words: Sequence[str], flags: Mapping[str, str | None]) -> str:
    """A shell command in which these flags replace those of the same names. None drops one.

    >>> command_with(["./train.py", "--base-lr=5", "--exp-dir", "my exp"], {"--base-lr": "0.02"})
    "./train.py --exp-dir 'my exp' --base-lr 0.02"
    """
    kept = [
        word
        for before, word in zip(["", *words], words)
        if (before not in flags or word.startswith("--")) and word.partition("=")[0] not in flags
    ]
    return shlex.join(
        [*kept, *(word for flag, value in flags.items() if value for word in (flag, value))]
    )


def _on_data(cause: Cause, state: State, config: GuardConfig, quarantine_file: Path) -> list[str]:
    latest = list(state.quarantine.entries.items())[-3:]
    is_unreadable = latest and latest[-1][1].reason == CutFault.UNREADABLE
    culprit = "The storage or the data" if is_unreadable else "The data"
    lines = []
    if cause is Cause.CUTS:
        lines.append(
            f"{state.counts.bad_cuts / state.counts.seen_cuts:.0%} of the recent cuts were bad; "
            f"the limit is {config.max_bad_share:.0%} (GuardConfig.max_bad_share)."
        )
    return [
        *lines,
        f"In quarantine: {state.quarantine}. The latest:",
        *(f"  {printable(cut_id)}: {entry}" for cut_id, entry in latest),
        f"{culprit} is the cause, not the learning rate: run {_CHECK_DATA}.",
        f"Take mended cuts out of {quarantine_file}.",
    ]


def _on_rate(tries: Sequence[Rollback], rate_is_cause: bool) -> list[str]:
    lasted = ", ".join(f"{t.base_lr:g} ({t.lasted} updates)" for t in tries)
    lines = [f"base_lr tried, and how long each lasted: {lasted}."]
    if tries[-1].cause == Cause.WEIGHTS and tries[-1].lasted:
        lines.append(_ON_HOST)
    elif tries[-1].cause == Cause.HARMFUL_DATA:
        lines.append(_ON_HARMFUL_DATA)
    elif not tries[-1].lasted:
        lines.append(f"The learning rate is not the cause: it fails before any update. {_ON_START}")
    elif _rate_is_innocent(tries):
        lines.append(
            f"The learning rate is not the cause: it fails as soon at any rate. {_ON_START}"
        )
    elif rate_is_cause:
        lines.append("Try a lower rate, a longer warm-up, or larger batches (accumulate).")
    else:
        lines.append("Nothing points to the rate so far: go on at the same one.")
    if any(t.cause in (Cause.PRECISION, Cause.SCALE) for t in tries):
        lines.append("Values leave the range of fp16: train in bf16 or in fp32.")
    return lines


def _rate_is_innocent(tries: Sequence[Rollback]) -> bool:
    """Whether lower rates failed about as soon as the first, and all of them soon."""
    lasted = [t.lasted for t in tries]
    soon = max(lasted) <= min(QUICK, 2 * lasted[0] + WARM_UP)
    return len({t.base_lr for t in tries}) > 2 and soon
