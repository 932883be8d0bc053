"""The steps that a run owes, and the epochs that it has to pass again."""

from __future__ import annotations

from collections.abc import Sequence

from .state import MakeUp, Setup


def after_loss(
    make_up: MakeUp, steps: int, epochs: Sequence[tuple[int, int]], setup: Setup
) -> MakeUp:
    """With more lost steps, and the (epoch, step) of the files that were set aside."""
    ahead = {**dict(make_up.epochs_ahead), **dict(epochs)} if setup.config.make_up else {}
    return make_up._replace(
        lost=make_up.lost + steps,
        owed=make_up.owed + steps,
        epochs_ahead=tuple(sorted(ahead.items())),
    )


def after_step(make_up: MakeUp, steps: int) -> MakeUp:
    """Only the steps of a further pass repay anything: the others were planned anyway."""
    return make_up._replace(owed=max(make_up.owed - max(steps, 0), 0), drawn=make_up.drawn + 1)
