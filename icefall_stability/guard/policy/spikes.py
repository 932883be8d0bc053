"""When a finite gradient is too unusual to apply."""

from __future__ import annotations

import math

from .observations import Gradient
from .state import Progress, Setup
from .thresholds import LIMITS


def limit(seen: Gradient, progress: Progress, setup: Setup) -> float:
    """The norm above which this batch is a spike; infinite while too little is known.

    It must stand out from batches of like duration: from their median, and from their
    upper tail, so that harder data that keeps coming is not a spike.
    """
    if not seen.cuts or not math.isfinite(seen.norm):
        return math.inf
    length, like = seen.frames / seen.cuts, LIMITS.like_duration
    alike = [n for n in progress.norms if length <= like * n[2] and n[2] <= like * length]
    known = len(alike) >= LIMITS.least_alike
    # A sum over more frames has a larger gradient; one over fewer is noisier, not smaller.
    norms = sorted(
        value * max(1.0, seen.frames / frames, 1.0 if known else length / per_cut)
        for value, frames, per_cut in (alike if known else progress.norms)[-LIMITS.most_alike :]
    )
    if len(norms) < LIMITS.least_alike:
        return math.inf
    ratio = setup.config.spike_ratio * (LIMITS.clipped_margin if setup.clips else 1)
    found = ratio * max(norms[len(norms) // 2], 0.7 * norms[-1 - len(norms) // 12])
    floor = 4 * progress.usual_norms.get(_octave(seen), (0, 0.0))[1] * seen.frames
    return max((found if known else LIMITS.unlike_margin * found) or math.inf, floor)


def learn(seen: Gradient, progress: Progress, setup: Setup, new_normal: bool) -> Progress:
    """With one more batch's norm. When spikes have not stopped, they are the new normal."""
    kept = setup.config.patience if new_normal else LIMITS.norms_kept - 1
    count, mean = progress.usual_norms.get(_octave(seen), (0, 0.0))
    count, value = min(count + 1, 1000), seen.norm / seen.frames
    value = min(value, 10 * mean) if mean else value
    return progress._replace(
        norms=(*progress.norms[-kept:], (seen.norm, seen.frames, seen.frames / seen.cuts)),
        usual_norms={**progress.usual_norms, _octave(seen): (count, mean + (value - mean) / count)},
    )


def _octave(seen: Gradient) -> str:
    return str(int(seen.frames / seen.cuts).bit_length())
