"""Save a run that a signal has asked to leave."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ... import events
from ..reporting.advice import command_to_go_on
from ..run import Run
from . import exp_dir
from .restore import Restorer


def save_to_leave(
    run: Run, restorer: Restorer, signal: str, position: Mapping[str, Any] | None, has_trained: bool
) -> None:
    """Write ``checkpoint-N.pt`` as icefall does, and say how to go on. All ranks must call.

    Args:
      position: The sampler's state.
      has_trained: Whether this process has taken any step that is worth saving.
    """
    state = run.state

    def save() -> str | None:
        content = {**restorer.collect(state, dict), "sampler": position}
        return exp_dir.save_numbered(run.exp_dir, content)

    checkpoint = run.ranks.on_rank_zero(save) if has_trained else None
    by_itself = run.goes_on_by_itself
    by_flag = checkpoint and not by_itself and "start_batch" in run.params.values
    flags = {"--start-batch": str(state.progress.step)} if by_flag else {}
    command = command_to_go_on(run.params, flags)
    run.emit(
        events.Preempted(state.progress.step, signal=signal, checkpoint=checkpoint, command=command)
    )
