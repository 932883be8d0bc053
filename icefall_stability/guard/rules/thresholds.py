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
    search_passes: int = 80
    """Passes in the search of one batch: enough for four bad cuts among 600."""
    search_seconds: float = 120.0
    """Seconds for that search. The other ranks wait, and NCCL gives up after 600."""
    load_tries: int = 6
    """Loads in a row that must fail before a cut is blamed. An augmentation that fails on one cut
    in ten does that to one in a million."""
    control_cuts: int = 8
    """Cuts that have loaded before. If none of them does now, the storage is away."""
    first_wait: float = 0.25
    """Seconds before storage is tried again. Each wait is twice the last."""
    storage_wait: float = 60.0
    """Seconds in all for storage that is away: a remount, and well within NCCL's timeout."""
    file_wait: float = 7.75
    """Seconds in all, five waits, for an I/O error on one file while others can be read."""

    small_scale: float = 1 / 16
    """Gradient scale: icefall starts at 1, so an overflow down here is looked into."""
    least_outage: int = 40
    """Steps to wait for a failing device. A young run has little to lose by stopping."""
    most_outage: int = 200
    """Steps: the wait grows with the run up to this, some minutes on a GPU."""

    # Signals that ask for an audit

    least_memory: int = 20
    """Batches in the running means at first. They grow to a tenth of the run."""
    most_memory: int = 100
    """Batches: enough to average over icefall's 30 buckets."""
    outlier: float = 3.0
    """Ratio at which one batch's pull on a running mean is cut off."""
    jump_batches: int = 3
    """Batches in a row that make a jump: fewer are just hard batches."""
    loss_jump: float = 2.0
    """Ratio to the running mean, which the buckets of one corpus do not reach."""
    loss_creep: float = 1.2
    """Ratio of the running mean, or of the validation loss, to its lowest since the last audit."""
    creep_noise: float = 3.0
    """Standard errors that are taken off the running mean first."""
    norm_growth: float = 2.0
    """Ratio of the gradient norm to its lowest. A runaway reaches it hundreds of steps before it
    overflows; so do some healthy runs, so it counts only together with a worse audit."""
    norm_settles_after: int = 50
    """Batches: the first gradients depend on the initialisation."""
    buffer_jump: float = 2.0
    """Ratio of the running statistics' norm from one step to the next."""
    deaf_batches: int = 10
    """Batches in a row with no gradient at the first parameter, which chance does not give."""
    negligible_loss: float = 0.01
    """A frame: in nats, a model that is all but certain."""
    negligible_share: float = 0.01
    """Of the run's highest loss. It stands in for the former where a loss has smaller units."""

    # Audits

    audit_every: int = 1600
    """Updates without a signal. An audit costs 2 to 6 steps, which stays under 0.5%."""
    audit_every_if_growing: int = 100
    """Updates, until the gradient norm falls or the weights are as good as the best."""
    recheck_every: int = 25
    """Updates between audits while the weights are suspect."""
    audit_cuts: int = 64
    """Cuts on each rank that an audit uses, within the next two."""
    least_audit_batches: int = 3
    """Batches: the worst is left out, and two must remain."""
    most_audit_batches: int = 8
    """Batches, which are held in memory."""
    as_good: float = 1.05
    """Ratio to the best's loss that is just noise."""
    suspect_ratio: float = 1.4
    """Ratio to the best's loss from which weights are suspect. Real decay can stop at 1.7."""
    wait_at_double: float = 300.0
    """Updates for which twice the best's loss is borne; half as many at four times, and so on.
    A healthy run's spikes heal sooner."""
    ruined: float = 100.0
    """Ratio to the best's loss that is not borne at all."""
    ruined_if_sudden: float = 10.0
    """The same after a sudden jump. Such a model may seem to heal, and yet learns worse for it."""
    warn_at: float = 0.5
    """Share of that wait after which the user is warned."""
    unsound_at_the_end: float = 1.5
    """Ratio to the best's loss that final weights may not have."""
    never_regained: float = 1.2
    """The same, if the weights have been suspect and the best is from the run's first half."""
    sudden_jump: float = 1.5
    """Ratio of the last losses to their running mean which shows that a fault came at once."""
    noise_power: float = 0.5
    """Of the ratio of the rate to the best snapshot's, by which those limits are raised."""
    most_allowance: float = 3.0
    """The largest such factor."""
    most_final_allowance: float = 2.0
    """The same at the end, when the noise will never be annealed away."""
    deaf_loss_share: float = 0.05
    """Of the loss of weights that use their input. Under it, the task just needs no input."""
    trained_hearing: float = 0.05
    """Share by which other audio changes the loss of a model that has learnt anything at all.
    A dead DeepSpeech2 stays within 2%."""
    time_to_hear: int = 300
    """Updates after which an unsteady run, or a finished one, must have begun to use its audio."""
    plateau_share: float = 0.7
    """Of the run's highest loss. Above it, a model that ignores its audio has barely been trained;
    under it, it has settled on the tokens' frequencies."""
    worse_than_untrained: float = 1.1
    """Ratio to the untrained model's loss that final weights may not have."""
    compares_well: float = 2.0
    """The largest ratio to the best's loss of a snapshot that a rollback goes to."""

    # The rate, and the range of fp16

    worse_if_growing: float = 1.15
    """Ratio to the best's loss that is suspect while the gradient norm grows."""
    wait_if_growing: float = 50.0
    """Updates for which that is borne: a runaway is ruined within a few hundred."""
    curable_in_place: float = 2.0
    """Ratio to the best's loss up to which a lower rate heals a runaway with no rollback."""
    overflows_that_recur: int = 3
    """Batches that need fp32 within the next, after which the precision is changed."""
    overflow_window: int = 100
    """Steps: a rarer batch is cheaper to redo."""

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
    above_highest_norm: float = 4.0
    """Ratio to the run's highest mean norm. Hard data gives a gradient like an early model's."""
    spikes_that_recur: int = 2
    """Earlier batches with such a norm, in the later half of the run, that make it data."""
    like_norm: float = 3.0
    """Ratio within which a norm is such a norm."""
    surge: float = 100.0
    """Ratio to the mean norm that no single hard batch explains. To the run's highest mean norm,
    no data does, however often it comes."""
    surge_updates: int = 100
    """Updates after which a higher level of norms has proved lasting."""
    early_margin: float = 10.0
    """Factor on the limit in the first steps, when little is known."""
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
    same_point: int = 10
    """Updates past an earlier failure within which a sudden one is the same failure again."""
    most_accidents: int = 4
    """Blow-ups at one rate that can be accidents. The next one is held against the rate."""
    far_lower_rate: float = 0.5
    """Share of a rate that has worked. If it fails where that one did not, no rate is to blame.
    icefall's steps of 0.005 are too small to show this."""
    stand_ins: int = 3
    """Checkpoints that are tried in place of lost snapshots."""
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

    silent_after_remedy: int = 1000
    """Steps that ``watch_only`` leaves unjudged after a remedy that it has only reported."""

    # Resuming

    lr_jump: float = 1.5
    """Ratio between the rates of two updates in a row, which no smooth schedule reaches."""


LIMITS = Thresholds()
