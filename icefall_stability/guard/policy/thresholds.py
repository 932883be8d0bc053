"""Every number that the rules go by, other than the user's settings."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Thresholds:
    """Each with its unit and its reason."""

    # Bad cuts, or a bad model

    few_cuts: int = 3
    """Cuts: so few may be most of a small batch and still be the ones at fault."""
    extreme_input: float = 1000.0
    """Times the usual size of the input, or of 1 if that is smaller: 60 dB, which is beyond any
    two real recordings, and under the 32,768 of samples that were not scaled."""
    data_proven_after: int = 10
    """Clean steps, after which many failing cuts at once point to the model, not the data."""
    failure_window: int = 20
    """Steps over which scattered failures are counted."""
    idle_steps: int = 50
    """Steps in a row with no usable cut: longer than any chance run of bad batches."""
    bad_share_fade: float = 0.99
    """A step: the share of bad cuts is that of the last hundred steps or so."""
    bad_share_margin: float = 2.0
    """Square roots of the count of cuts: over the share by less than this may be chance."""
    least_bad_steps: float = 2.5
    """Recent steps with bad cuts, faded: one or two bad batches never stop a run."""

    # Memory

    split_for: int = 2000
    """Steps for which a size stays too big: memory may have been short for a passing reason."""
    sizes_kept: int = 64
    """Sizes that were too big: two for each of icefall's 30 buckets."""
    like_duration: float = 1.5
    """Ratio of cut lengths within which batches are alike, in memory and in gradient norm."""
    like_size: float = 0.9
    """Share of a padded size that did not fit, from which a like batch is split at once."""

    # Spikes

    norms_kept: int = 256
    """Batches: enough to hold several of each duration."""
    least_alike: int = 8
    """Batches of like duration that give a usable median."""
    most_alike: int = 48
    """Batches of like duration: older ones are of another stage of training."""
    unlike_margin: float = 2.0
    """Factor on the limit for a duration that has rarely been seen."""
    clipped_margin: float = 10.0
    """Factor on the limit under a clipper, which makes lesser spikes harmless."""
    clipping_memory: int = 100
    """Updates whose median ``clip_running`` follows, as ScaledAdam's clipper does."""
    least_clipping_norms: int = 5
    """Updates before that median is used."""

    # Snapshots and rollbacks

    snapshots_a_doubling: int = 8
    """Snapshots before their gap doubles, which keeps it under an eighth of the run."""
    most_doublings: int = 6
    """Of that gap: 3,200 updates by default, near icefall's own ``save_every_n``."""
    quick: int = 200
    """Updates: a failure within so many of the start, or of a rollback, came quickly."""
    settled_after: int = 100
    """Updates after a start or a rollback in which the weights are always checked."""
    warm_up_share: float = 0.05
    """Share of the run so far over which a lowered rate rises again, within the next two."""
    least_warm_up: int = 50
    """Updates."""
    most_warm_up: int = 1000
    """Updates: twice Eden's own."""
    lowest_lr_share: float = 1e-3
    """Share of the first rate. Under it a run would not learn in the time that it was given."""
    storage_pardon: int = 200
    """Steps before a stop for bad data, whose unreadable cuts may be the storage's fault."""

    # Resuming

    lr_jump: float = 1.5
    """Ratio between the rates of two updates in a row, which no smooth schedule reaches."""


LIMITS = Thresholds()
