"""``watch_only``: the same decisions, told in place of being carried out."""

from __future__ import annotations

import logging
from typing import Any

from ... import events
from ...events import CAUSES, Cause, Event
from . import actions as do
from . import observations as seen
from .decide import decide
from .quarantine import Quarantine
from .state import FailureCounts, MakeUp, Precision, Setup, State
from .thresholds import LIMITS

_ONLY_LOOK = (do.CheckWeights, do.Audit, do.TryWeights, do.SaveSnapshot)
_TRUE_AS_THEY_ARE = (events.Drifting, events.SnapshotFailed, events.PartsMissing)


def decide_watching(observation: Any, state: State, setup: Setup) -> do.Decision:
    """What :func:`decide` says, less all that would change the run."""
    if isinstance(observation, seen.Unwatched):
        return do.Decision(state.with_progress(step=observation.step), (do.Done(),))
    if isinstance(observation, (seen.DataEnded, seen.Finishing)):
        left = getattr(observation, "epochs_left", 0)
        state = state._replace(is_ending=left is not None and left <= state.counts_from_zero)
    new, actions, told = decide(observation, state, setup)
    if isinstance(actions[-1], do.LocateOverflow):  # the gradient has been used up
        new, actions, _ = decide(seen.Failed(do.Failure(Cause.SCALE)), new, setup)
    precision = new.precision._replace(bf16=False, fp32_blocks=())
    new = new._replace(quarantine=Quarantine(), make_up=MakeUp(), precision=precision)
    told = [_as_would(event) for event in told]
    remedy = next(filter(None, (_remedy(action, new) for action in actions)), None)
    if any(isinstance(event, events.Would) for event in told):
        new = new._replace(let_through_at=new.progress.step)
    if remedy is None:
        kept = (action for action in map(_harmless, actions) if action is not None)
        return do.Decision(new, list(kept), told)
    # From here a guarded run would be another run, and this one would fail again at each step.
    new = state._replace(
        progress=new.progress._replace(surge=()),
        counts=FailureCounts(),
        suspicion=None,
        precision=Precision(),
        silent_until=new.progress.step + LIMITS.silent_after_remedy,
    )
    return do.Decision(new, (do.Done(),), (*told, remedy))


def _harmless(action: Any) -> Any:
    if isinstance(action, do.Update):
        return do.LookAtUpdate()
    if isinstance(action, do.Done):
        return do.Done()
    return action if isinstance(action, _ONLY_LOOK) else None


def _as_would(event: Event) -> Event:
    if event.level < logging.WARNING or isinstance(event, _TRUE_AS_THEY_ARE):
        return event
    return events.Would(event.step, getattr(event, "cut_ids", ()), event.kind, str(event))


def _remedy(action: Any, state: State) -> Event | None:
    if isinstance(action, do.Explain):
        return _as_would(action.event)
    if not isinstance(action, (do.RollBack, do.Stop)):
        return None
    kind, words = "abort", "The run is stopped."
    if isinstance(action, do.RollBack):
        kind = "rollback"
        words = f"Back to step {action.target.step}, with base_lr {action.base_lr:g}."
    failure = action.failure
    cause = f"{CAUSES[failure.cause]}{f' ({failure.where})' if failure.where else ''}"
    if state.let_through_at is not None:
        words += (
            f" This may have come of what was let through at step {state.let_through_at}, which a"
            " guarded run would have been spared."
        )
    told = events.WouldAtTheEnd if state.is_ending else events.Would
    return told(state.progress.step, (), kind, f"{cause}. {words}")
