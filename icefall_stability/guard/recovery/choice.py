"""What a command does in a used exp dir: go on, find the run finished, start anew, or give up."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...err import InputError
from ..config import GuardConfig
from ..params import IcefallParams
from ..reporting.advice import command_with
from ..state import Launch
from . import commands, earlier_run
from .earlier_run import EarlierRun, Saved


@dataclass
class Choice:
    launch: Launch
    paths: list[Path] = field(default_factory=list)
    """Go on from the first of these that is intact. With none, the script's own start holds."""
    is_finished: bool = False
    is_same_command: bool = False
    changes: str = ""


def choose(
    exp_dir: Path,
    settings: dict[str, Any],
    *,
    params: IcefallParams,
    config: GuardConfig,
    named_step: int | None,
) -> Choice:
    """
    Args:
      named_step: The step of the checkpoint that the script has loaded, if it has loaded one.

    Raises:
      InputError: The command may not start here. Nothing has been changed.
    """
    earlier = earlier_run.look(exp_dir)
    changed = earlier_run.changes(earlier, settings)
    is_same = changed is not None and (not changed or commands.only_adds_epochs(changed))
    launch = _next_launch(earlier.launch, settings)
    if not config.auto_resume:
        return Choice(launch)

    if is_same or config.continue_run:
        files = earlier.own or (earlier.checkpoints if config.continue_run else [])
        if changed == {} and earlier.launch.settings:
            launch = earlier.launch
        choice = Choice(launch, is_same_command=is_same, changes=commands.in_words(changed or {}))
        if files and _is_finished(files[0], params):
            choice.is_finished, choice.paths = True, [saved.path for saved in files]
        elif files:
            if _is_past_the_end(files[0], params):
                raise InputError(
                    f"{files[0].path} is from epoch {files[0].entries['cur_epoch']}, which is past"
                    " this command's last. Nothing has been changed. Give more epochs, or name an"
                    " earlier start without --guard-continue."
                )
            if not (config.continue_run or files[0].step == named_step):
                _check_place_is_known(files[0], params)
            choice.paths = _with_optimizer(files, exp_dir)
        elif named_step is None and any(not saved.entries for saved in earlier.checkpoints):
            raise _refusal(exp_dir, "checkpoints that are all damaged", params, can_go_on=False)
        return choice

    if not (earlier.own or earlier.checkpoints):
        return Choice(launch)
    can_go_on = not _is_past_the_end((earlier.own or earlier.checkpoints)[0], params)
    if changed is None and named_step is None:
        raise _refusal(exp_dir, "the checkpoints of a run that had no guard", params, can_go_on)
    if named_step is None:
        what = f"a run of another command ({commands.in_words(changed or {})})"
        raise _refusal(exp_dir, what, params, can_go_on)
    if _was_superseded(earlier, settings) and any(s.step > named_step for s in earlier.own):
        what = f"a run that a later command has taken further ({commands.in_words(changed or {})})"
        raise _refusal(exp_dir, what, params, can_go_on)
    return Choice(launch)


def _next_launch(before: Launch, settings: Mapping[str, Any]) -> Launch:
    began = max(time.time(), before.began + 1)  # another host's clock may be behind
    earlier = (*before.earlier, before.settings) if before.settings else before.earlier
    return Launch(settings=settings, began=began, earlier=tuple(earlier))


def _was_superseded(earlier: EarlierRun, settings: Mapping[str, Any]) -> bool:
    return any(not commands.differences(old, settings) for old in earlier.launch.earlier)


def _is_finished(saved: Saved, params: IcefallParams) -> bool:
    """Whether it is the last epoch's file, with weights that have had their verdict."""
    if not (saved.ends_epoch and saved.state):
        return False
    is_checked = saved.state.verdict_at == saved.step or saved.entries["stability"]["version"] < 3
    return is_checked and params.is_last_epoch(
        saved.entries.get("cur_epoch"), saved.state.first_epoch
    )


def _is_past_the_end(saved: Saved, params: IcefallParams) -> bool:
    """Whether it is unfinished, and of an epoch that the command's loop would not even enter."""
    epoch = saved.entries.get("cur_epoch")
    if epoch is None or _is_finished(saved, params):
        return False
    return params.is_last_epoch(epoch - 1, saved.state.first_epoch if saved.state else None)


def _check_place_is_known(saved: Saved, params: IcefallParams) -> None:
    """The epoch would begin again, and its first batches would be trained on twice."""
    epoch = saved.entries.get("cur_epoch")
    if saved.ends_epoch or not saved.state or saved.entries["stability"]["version"] < 2:
        return
    if not saved.state.knows_place(epoch):
        raise InputError(
            f"{saved.path} is from within epoch {epoch}, and the guard does not know which batches"
            " were done. Loop over guard.batches(loader), and it will from then on. Nothing has"
            " been changed. To go on from those weights, and begin that epoch again:\n  "
            + command_with(params.command(), {"--guard-continue": "1"})
        )


def _with_optimizer(files: list[Saved], exp_dir: Path) -> list[Path]:
    """Going on without the optimizer's state is another run, so a file that lacks it is no use."""
    paths = [saved.path for saved in files if saved.entries.get("optimizer") or not saved.entries]
    if not paths:
        raise InputError(
            f"No checkpoint in {exp_dir} has the optimizer's state, so the run cannot go on as it"
            f" was. To go on from the weights alone, load {files[0].path.name} by name, as with"
            " --start-epoch or --start-batch. To start anew, add --guard-auto-resume 0."
        )
    return paths


def _refusal(exp_dir: Path, what: str, params: IcefallParams, can_go_on: bool) -> InputError:
    command = params.command()
    lines = [f"{exp_dir} holds {what}. Nothing has been changed."]
    if can_go_on:
        lines.append(
            "To go on from its latest checkpoint with this command's settings:\n  "
            + command_with(command, {"--guard-continue": "1"})
        )
    lines.append(
        "To start anew, with its checkpoints moved to stability/earlier-runs:\n  "
        + command_with(command, {"--guard-auto-resume": "0"})
    )
    return InputError("\n".join([*lines, "Or give another --exp-dir."]))
