"""Read an audit's losses: how do the present weights compare with the best snapshot's?

Every ratio is a median over batches, so a few odd batches decide nothing.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median

from .alarms import NEGLIGIBLE

USES_INPUT = 0.05
"""Other audio changes the loss by more than this share once a model has learnt anything at all.
A dead DeepSpeech2 stays within 2%."""
UNFAMILIAR = 2.0
"""Data is unfamiliar if the best weights' loss on it is this many times that on the reference."""
HARM = 0.04
"""A rise of the loss on the reference under this share of the loss with other audio is mild."""


@dataclass(frozen=True)
class Losses:
    """One set of weights' loss per frame on each batch. It is infinite where the pass failed."""

    reference: Mapping[str, float] = field(default_factory=dict)
    """By the batch's key in the reference."""
    with_other_audio: Mapping[str, float] = field(default_factory=dict)
    """The same for some of these batches, with their audio swapped."""
    latest: Sequence[Sequence[float]] = ()
    """For each rank, on its latest batches, if they were measured."""


class Comparison:
    """
    >>> best = Losses({"1": 0.44, "2": 0.44}, with_other_audio={"1": 1.57})
    >>> dead = Losses({"1": 0.52, "2": 0.52}, with_other_audio={"1": 0.53})
    >>> round(Comparison(dead, best, highest_loss=0.6).ratio, 1)  # a low loss is not health
    3.4
    """

    def __init__(self, present: Losses, best: Losses, highest_loss: float) -> None:
        self.present = present
        self.best = best
        # A batch on which the best weights fail says nothing.
        keys = [k for k in present.reference if math.isfinite(best.reference.get(k, math.inf))]
        self.is_measured = bool(keys)
        self.covers_most_batches = 2 * len(keys) > len(present.reference)
        self._own = _median(present.reference[key] for key in keys)
        self._usual = _median(best.reference[key] for key in keys)
        # What there was to learn. One wild batch can have spoilt the run's highest loss.
        with_other_audio = filter(math.isfinite, best.with_other_audio.values())
        self._scale = abs(_median(with_other_audio, default=highest_loss))
        self._needs_no_input = abs(self._own) <= NEGLIGIBLE * highest_loss
        self._negligible = NEGLIGIBLE * self._scale

        ratios = (self._ratio(present.reference[key], best.reference[key]) for key in keys)
        self.ratio = _median(ratios, default=1.0)
        """The present loss on the reference, divided by the best's."""
        if self.ignores_input or self.has_gone_deaf:
            # However low their loss, such weights are worse by the gain that they have lost.
            gain, best_gain = self._gain_from_input(present), self._gain_from_input(best)
            if gain and best_gain:
                is_cut_off = gain == 1 != best_gain
                self.ratio = math.inf if is_cut_off else max(self.ratio, best_gain / max(gain, 1))

    @property
    def ignores_input(self) -> bool:
        """Whether the present weights know no more than how often each token comes."""
        gain = self._gain_from_input(self.present)
        return gain is not None and abs(gain - 1) < USES_INPUT and not self._needs_no_input

    @property
    def best_has_learnt(self) -> bool:
        """Whether the best weights have learnt anything of the reference, as far as is known."""
        gain = self._gain_from_input(self.best)
        return gain is None or gain > 1 + USES_INPUT

    @property
    def has_gone_deaf(self) -> bool:
        """Whether the best weights use the audio, and the present ones are nearer to ignoring it.

        A ruined model goes on training, and soon gains a few percent from its audio again.
        """
        gain, best_gain = self._gain_from_input(self.present), self._gain_from_input(self.best)
        if gain is None or self._needs_no_input or not self.best_has_learnt:
            return False
        return self.ignores_input or gain < math.sqrt(best_gain or 1)

    @property
    def is_mild(self) -> bool:
        """Whether little has been forgotten, beside all that there was to learn."""
        is_deaf = self.ignores_input or self.has_gone_deaf
        return self._own - self._usual < HARM * self._scale and not is_deaf

    def is_unfamiliar(self, loss: float) -> bool:
        """Whether this loss of the best weights is far worse than usual."""
        return self._ratio(loss, self._usual) > UNFAMILIAR

    def unfamiliar_ranks(self) -> list[int]:
        """The ranks whose latest batches are mostly unfamiliar."""
        levels = [_median(losses, default=self._usual) for losses in self.best.latest]
        return [n for n, level in enumerate(levels) if self.is_unfamiliar(level)]

    def fits_latest_better(self) -> bool:
        """Whether the present weights beat the best on the unfamiliar batches, or else on all."""
        ranks = self.unfamiliar_ranks() or range(len(self.best.latest))
        pairs = (p for n in ranks for p in zip(self.present.latest[n], self.best.latest[n]))
        return _median((self._ratio(ours, theirs) for ours, theirs in pairs), default=1.0) < 1

    def screening_limit(self) -> float:
        """The loss that is halfway from the usual data to the unfamiliar."""
        level = _median(loss for n in self.unfamiliar_ranks() for loss in self.best.latest[n])
        return (self._usual + level) / 2

    def _gain_from_input(self, losses: Losses) -> float | None:
        """The loss with other audio, divided by that with the right audio."""
        pairs = [(other, losses.reference[key]) for key, other in losses.with_other_audio.items()]
        gains = [self._ratio(other, own) for other, own in pairs if math.isfinite(other + own)]
        return median(gains) if gains else None

    def _ratio(self, loss: float, other: float) -> float:
        """``loss / other``, also where they are negative, near zero or infinite."""
        if not math.isfinite(other):
            return 1.0
        return 1 + (loss - other) / (abs(other) + self._negligible or 1.0)


def _median(values: Iterable[float], default: float = 0.0) -> float:
    return median(list(values) or [default])
