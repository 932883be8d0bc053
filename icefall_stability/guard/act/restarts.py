"""Save a run that is told to leave, and load one that has come back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from ...checkpoint.io import collect, first_usable
from ...distributed import RankGroup
from ...err import InputError
from ...events import one_line
from .. import state as stored
from ..policy import actions as do
from ..policy import observations as seen
from ..policy.state import State
from ..script import Script
from . import exp_dir


class Restarts:
    """All ranks must call each method together. Only rank 0 touches the disk."""

    def __init__(
        self,
        ranks: RankGroup,
        models: tuple[nn.Module, nn.Module | None],
        parts: tuple[Any, Any, Any],
        folder: Path,
        script: Script,
    ) -> None:
        self._ranks = ranks
        self._models = models
        self._parts = parts
        """The optimizer, the scheduler and the scaler."""
        self._exp_dir = folder
        self._script = script

    def save(self, action: do.SaveToLeave, state: State) -> seen.SavedToLeave:
        """Write ``checkpoint-N.pt`` as icefall does."""

        def save() -> str | None:
            ours = {"batch_idx_train": state.progress.step, "stability": stored.dump(state)}
            params = {**self._script.plain_entries(dict), **ours}
            content = collect(*self._models, params, *self._parts, sampler=None)
            return exp_dir.save_numbered(self._exp_dir, {**content, "sampler": action.position})

        path = self._ranks.on_rank_zero(save) if action.has_trained else None
        return seen.SavedToLeave(action, path, self._script.command(), self._script.params)

    def leave(self, action: do.Leave, state: State) -> None:
        self._ranks.gather(None)  # a launcher ends rank 0 as soon as another has left
        raise SystemExit(action.exit_code)

    def load(self, paths: Sequence[Path]) -> Mapping[str, Any]:
        """Do with the first usable one what icefall's scripts do for ``--start-batch``."""
        checkpoint = self._ranks.on_rank_zero(lambda: first_usable(paths))
        for model, key in zip(self._models, ("model", "model_avg")):
            if model is None or not checkpoint.get(key):
                continue
            try:  # not strictly, since some recipes leave frozen modules out of their checkpoints
                unknown = model.load_state_dict(checkpoint[key], strict=False).unexpected_keys
                problem = unknown and f"it has {unknown[0]}"
            except RuntimeError as error:
                problem = one_line(str(error))
            if problem:
                raise InputError(
                    f"{checkpoint['filename']} is of another model: {problem}. Give another "
                    "--exp-dir, or --guard-auto-resume 0 to start anew in this one."
                )
        for part, key in zip(self._parts, ("optimizer", "scheduler", "grad_scaler")):
            if part is not None and checkpoint.get(key):
                part.load_state_dict(checkpoint[key])
        self._script.go_on_from(checkpoint, Path(checkpoint["filename"]).name.startswith("epoch-"))
        return checkpoint
