"""The one function that decides."""

from __future__ import annotations

from typing import Any, Callable

from . import audits, epochs, leaving, remedies, resume, steps, updates
from . import observations as seen
from .actions import Decision
from .state import Setup, State

_RULES: dict[type, Callable[[Any, State, Setup], Decision]] = {
    seen.Gradient: steps.on_gradient,
    seen.Unreadable: steps.on_unreadable,
    seen.ListedCutsMet: steps.on_listed_cuts_met,
    seen.Flushed: updates.on_flushed,
    seen.Updated: updates.on_updated,
    seen.WeightsChecked: updates.on_weights_checked,
    seen.SnapshotSaved: updates.on_snapshot_saved,
    seen.Validated: audits.on_validated,
    seen.Audited: audits.on_audited,
    seen.EpochBegan: epochs.on_epoch_began,
    seen.BatchTaken: epochs.on_batch_taken,
    seen.DataEnded: epochs.on_data_ended,
    seen.Finishing: epochs.on_finishing,
    seen.Tried: remedies.on_tried,
    seen.Failed: remedies.on_failed,
    seen.Restored: remedies.on_restored,
    seen.Stopped: remedies.on_stopped,
    seen.Signalled: leaving.on_signalled,
    seen.SavedToLeave: leaving.on_saved_to_leave,
    seen.Launched: resume.on_launched,
    seen.Loaded: resume.on_loaded,
    seen.QuarantineRead: resume.on_quarantine_read,
    seen.RatesFound: resume.on_rates_found,
    seen.PartsLacking: resume.on_parts_lacking,
    seen.Began: resume.on_began,
}


def decide(observation: Any, state: State, setup: Setup) -> Decision:
    """The new state, what to do next, and what to tell.

    >>> from ..config import GuardConfig
    >>> setup = Setup(GuardConfig(), asked_lr=0.045)
    >>> step = seen.Gradient(1, cuts=8, frames=800, loss=2400.0, loss_per_frame=3.0, norm=90.0)
    >>> decide(step, resume.fresh("run", setup), setup).actions
    (Hold(...), Update(lr_factor=1, ...))
    """
    return _RULES[type(observation)](observation, state, setup)
