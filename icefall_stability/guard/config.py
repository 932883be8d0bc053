"""The guard's settings."""

from __future__ import annotations

import argparse
import shlex
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from ..err import InputError, as_mapping
from ..flags import add_field

FLAG_PREFIX = "guard_"


def _setting(default: Any, help: str, flag: str | None = None) -> Any:
    return field(default=default, metadata={"help": help, "flag": flag})


def _params_key(spec: Any) -> str:
    return FLAG_PREFIX + (spec.metadata["flag"] or spec.name)


@dataclass(frozen=True)
class GuardConfig:
    """How the guard trains, judges and recovers. The defaults suit short and long runs.

    >>> import tempfile, torch
    >>> from icefall_stability import Guard
    >>> model, config = torch.nn.Linear(2, 1), GuardConfig(accumulate=2)
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> with tempfile.TemporaryDirectory() as exp_dir:
    ...     guard = Guard(model, optimizer, exp_dir=exp_dir, config=config)
    ...     [guard.step(torch.ones(2), lambda m, x: m(x).square()).applied for _ in range(4)]
    [False, True, False, True]
    """

    loss_reduction: str = _setting(
        "sum",
        '"sum" or "mean" over utterances, for accumulation. For a split batch it is measured.',
    )
    accumulate: int = _setting(1, "Batches whose gradients make one update.")
    clip_norm: float | None = _setting(
        None, "Clip the gradient to this norm. ScaledAdam clips by itself and needs none."
    )
    clip_running: float | None = _setting(
        None, "Clip the gradient to this multiple of the median norm of the last 100 updates."
    )
    spike_ratio: float = _setting(
        10.0,
        "A spike's least gradient norm, in medians of recent batches. It counts "
        "tenfold where the gradient is clipped, here or by ScaledAdam. inf turns the test off.",
    )
    patience: int = _setting(
        3,
        "Steps in a row: so many non-finite ones are divergence, and further spikes are scaled"
        " down instead of skipped.",
    )
    max_bad_share: float = _setting(
        0.1, "Share of the recent cuts that may be bad before the run stops; 1 never stops."
    )
    max_rollbacks: int = _setting(10, "Rollbacks in the whole run, restarts included.")
    back_off: float = _setting(
        0.5, "Factor on the rate where it is the cause; squared for growth or a quick failure."
    )
    min_base_lr: float | None = _setting(None, "The lowest rate to try. None: 1/1000 of the first.")
    snapshot_every: int = _setting(
        50, "Updates between snapshots at first. The gap doubles as the run grows, up to 64-fold."
    )
    max_snapshots: int = _setting(6, "Snapshots kept on disk, the best included.")
    make_up: bool = _setting(
        True, "Whether Guard.batches goes on until the steps lost to rollbacks are repaid."
    )
    max_rollback_steps: int | None = _setting(
        None, "Stop rather than go back further than this. None: as far as it takes."
    )
    change_precision: bool = _setting(
        True, "Whether a healthy model that outgrows fp16 goes on in bf16, or partly in fp32."
    )
    reject_harmful_data: bool = _setting(
        True,
        "Whether data that makes the model forget what it had learnt is rolled back and kept out."
        " Turn it off for a run that is meant to move to another domain.",
    )
    step_scheduler: bool = _setting(
        True,
        "False if your loop steps the scheduler. The guard still restores it and lowers its rate.",
    )
    watch_only: bool = _setting(
        False,
        "Train exactly as the stock loop does, and only report what the guard would have done.",
    )
    auto_resume: bool = _setting(
        True,
        "Whether Guard.resume_unfinished goes on with a run of the same command. With 0 it starts"
        " anew, and the earlier run's checkpoints are set aside.",
    )
    continue_run: bool = _setting(
        False,
        "Go on from the exp dir's latest checkpoint, also if its command had other flags.",
        flag="continue",
    )
    grace_time: float = _setting(
        25.0,
        "Seconds to finish the step after SIGTERM or SIGUSR1, and as many to save. SLURM and"
        " torchrun kill after 30. 0 leaves the signals alone.",
    )
    hang_timeout: float | None = _setting(
        None,
        "Seconds without progress that make a hang. None fits it to the run; inf turns it off.",
    )
    exit_on_hang: bool | None = _setting(
        None,
        "Exit at a hang, so that the job can be restarted. None: under SLURM or torchrun.",
    )
    alert_command: str | None = _setting(
        None,
        "A command that gets each incident and the verdict as JSON on its standard input. It is"
        " split as a shell would split it, and run without one.",
    )
    alert_all: bool = _setting(
        True, "With 0, alert_command gets only the run's end and the incidents that need a person."
    )
    replay: str | None = _setting(
        None, "A folder in stability/failures. Replay its step in fp16, bf16 and fp32, and exit."
    )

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
            "grace_time": (0 <= self.grace_time < 1e6, "a number of seconds from 0"),
            "hang_timeout": (positive(self.hang_timeout), "a positive number, or None"),
            "alert_command": (_is_command(self.alert_command), "a command, with its quotes closed"),
        }
        for name, (valid, expected) in rules.items():
            if not valid:
                raise InputError(f"GuardConfig.{name} is {getattr(self, name)!r}; give {expected}.")

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        """Add a ``--guard-*`` flag for each setting. One that is not given sets nothing.

        >>> parser = argparse.ArgumentParser()
        >>> GuardConfig.add_arguments(parser)
        >>> vars(parser.parse_args(["--guard-watch-only", "1"]))
        {'guard_watch_only': True}
        """
        group = parser.add_argument_group("stability guard")
        for spec in fields(cls):
            flag = "--" + _params_key(spec).replace("_", "-")
            add_field(group, flag, spec, check=partial(_check, spec), default=argparse.SUPPRESS)

    @classmethod
    def from_params(cls, params: Any, **settings: Any) -> GuardConfig:
        """The settings that the flags of :meth:`add_arguments` have put into ``params``.

        Args:
          params: icefall's ``params``, a dict, or what ``parse_args`` returns.
          settings: The script's own, which hold where no flag is given.

        >>> config = GuardConfig.from_params({"guard_patience": 5}, patience=4, clip_norm=5.0)
        >>> config.patience, config.clip_norm
        (5, 5.0)
        """
        given = as_mapping(params)
        flags = {_params_key(spec): spec.name for spec in fields(cls)}
        return cls(**{**settings, **{flags[key]: given[key] for key in flags if key in given}})


def _check(spec: Any, value: Any) -> None:
    GuardConfig(**{spec.name: value})


def _is_command(text: str | None) -> bool:
    try:
        return not text or bool(shlex.split(text))
    except ValueError:
        return False
