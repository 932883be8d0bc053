"""When a finite gradient is too unusual to apply."""

from __future__ import annotations

import math
import statistics
from typing import Any

from ..config import GuardConfig
from .evidence import Gradient
from .thresholds import LIMITS


def is_spike(found: Gradient, progress: Any, config: GuardConfig, clips: bool) -> float | None:
    """The limit that this batch's norm is over, if any.

    It must stand out from all that the run has seen, and from recent batches of like duration.
    What keeps coming is data.
    """
    ratio = config.spike_ratio * (LIMITS.clipped_margin if clips else 1)
    highest = progress.health.highest_norm * found.frames
    mean = progress.health.norm * found.frames
    floor = min(LIMITS.above_highest_norm * highest, LIMITS.surge * mean)
    if not (found.cuts and progress.norms and floor < found.norm < math.inf):
        return None
    length, like = found.frames / found.cuts, LIMITS.like_duration
    alike = [n for n in progress.norms if length <= like * n[2] and n[2] <= like * length]
    known = len(alike) >= LIMITS.least_alike
    # A sum over more frames has a larger gradient; one over fewer is noisier, not smaller.
    norms = [
        value * max(1.0, found.frames / frames, 1.0 if known else length / per_cut)
        for value, frames, per_cut in (alike if known else progress.norms)
    ]
    usual = statistics.median_high(norms[-LIMITS.most_alike :])
    if len(norms) < LIMITS.least_alike:
        limit = ratio * LIMITS.early_margin * usual
    else:
        limit = ratio * usual * (1 if known else LIMITS.unlike_margin)
        # Those of the run's first half are large for other reasons.
        early = max(1 - progress.health.batches / 2 / len(progress.norms), 0)
        lately = norms[int(len(norms) * min(early, 0.5)) :]
        recurring = LIMITS.like_norm * sorted(lately)[-LIMITS.spikes_that_recur]
        limit = max(limit, min(recurring, LIMITS.surge * highest))
    return max(limit, floor) if 0 < limit < found.norm else None


def learn(found: Gradient, state: Any, config: GuardConfig, new_normal: bool) -> None:
    """With one more batch's norm. When spikes have not stopped, they are the new normal."""
    progress = state.progress
    kept = config.patience if new_normal else LIMITS.norms_kept - 1
    surge = progress.surge
    if new_normal:
        surge = (progress.updates, progress.updates + LIMITS.surge_updates)
    elif not (progress.norms or state.ledger.rollbacks):  # the first had nothing to go by
        surge = (progress.updates, progress.updates + LIMITS.least_alike)
    norm = (found.norm, found.frames, found.frames / found.cuts)
    progress.norms, progress.surge = (*progress.norms[-kept:], norm), surge


def surge_has_passed(progress: Any, config: GuardConfig) -> bool:
    """Whether norms that were taken for normal have dropped at once: they were spikes after all,
    and Adam would remember them for thousands of updates."""
    if not progress.surge or progress.updates > progress.surge[1] or config.clip_norm:
        return False
    before, *after = (
        norm / frames for norm, frames, _ in progress.norms[-1 - LIMITS.jump_batches :]
    )
    ratio = config.spike_ratio * LIMITS.early_margin
    return len(after) == LIMITS.jump_batches and before > ratio * max(after) > 0
