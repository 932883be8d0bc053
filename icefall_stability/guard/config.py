"""The guard's settings."""

from __future__ import annotations

from dataclasses import dataclass

from ..err import InputError


@dataclass(frozen=True)
class GuardConfig:
    """How the guard trains, judges and recovers. The defaults suit short and long runs.

    >>> GuardConfig(clip_running=2.0, accumulate=4).max_rollbacks
    10
    """

    loss_reduction: str = "sum"
    """``"sum"`` or ``"mean"`` over utterances: how the parts of a split batch add up."""

    accumulate: int = 1
    """Batches whose gradients make one update."""

    clip_norm: float | None = None
    """Clip the gradient to this norm. ScaledAdam clips by itself and needs none."""

    clip_running: float | None = None
    """Clip the gradient to this multiple of the median norm of the last 100 updates."""

    spike_ratio: float = 10.0
    """A spike's least gradient norm, in medians of batches of like duration. It counts tenfold
    where the gradient is clipped, here or by ScaledAdam. ``inf`` turns the test off."""

    patience: int = 3
    """Steps in a row: so many non-finite ones are divergence, and no more spikes are skipped."""

    max_bad_share: float = 0.1
    """Share of the recent cuts that may be bad before the run stops; 1 never stops."""

    max_rollbacks: int = 10
    """Rollbacks in the whole run, restarts included."""

    back_off: float = 0.5
    """Factor on the rate where it is the cause; squared for growth or a quick failure."""

    min_base_lr: float | None = None
    """The lowest rate to try. None: 1/1000 of the first, or icefall's 0.02 for ScaledAdam begun
    between that and 0.05, unless the model is seen to run away."""

    snapshot_every: int = 50
    """Updates between snapshots at first. The gap doubles as the run grows, up to 64-fold."""

    max_snapshots: int = 6
    """Snapshots kept on disk, the best included."""

    make_up: bool = True
    """Whether ``Guard.batches`` goes on until the steps lost to rollbacks are repaid."""

    max_rollback_steps: int | None = None
    """Stop rather than go back further than this. None: as far as it takes."""

    change_precision: bool = True
    """Whether a healthy model that outgrows fp16 goes on in bf16, or partly in fp32."""

    step_scheduler: bool = True
    """False if your loop steps the scheduler. The guard still restores it and lowers its rate."""

    def __post_init__(self) -> None:
        def positive(value: float | None) -> bool:
            return value is None or value > 0

        def whole(value: int, least: int) -> tuple[bool, str]:
            return isinstance(value, int) and value >= least, f"a whole number from {least}"

        rules = {
            "loss_reduction": (self.loss_reduction in ("sum", "mean"), '"sum" or "mean"'),
            "accumulate": whole(self.accumulate, 1),
            "clip_norm": (positive(self.clip_norm), "a positive number, or None"),
            "clip_running": (positive(self.clip_running), "a positive number, or None"),
            "spike_ratio": (self.spike_ratio > 1, "a number over 1"),
            "patience": whole(self.patience, 1),
            "max_bad_share": (0 <= self.max_bad_share <= 1, "a share from 0 to 1"),
            "max_rollbacks": whole(self.max_rollbacks, 0),
            "back_off": (0 < self.back_off < 1, "a number between 0 and 1"),
            "min_base_lr": (positive(self.min_base_lr), "a positive number, or None"),
            "snapshot_every": whole(self.snapshot_every, 1),
            "max_snapshots": whole(self.max_snapshots, 3),
            "max_rollback_steps": whole(self.max_rollback_steps or 0, 0),
        }
        for name, (valid, expected) in rules.items():
            if not valid:
                raise InputError(f"GuardConfig.{name} is {getattr(self, name)!r}; give {expected}.")
