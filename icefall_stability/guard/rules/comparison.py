"""Read an audit's losses: how do the present weights compare with the best snapshot's?

Every ratio is a median over batches, so a few odd batches decide nothing. The *gain* of some
weights is their loss with other audio, divided by that with the right audio. It is 1 for a model
that knows no more than how often each token comes, whatever its loss.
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
    latest_with_other_audio: Sequence[Sequence[float]] = ()
    """The same with their audio swapped, where it can be."""

    def on_reference(self) -> Losses:
        """The part that still holds once the run has moved on."""
        return Losses(reference=self.reference, with_other_audio=self.with_other_audio)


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
        needs_no_input = abs(self._own) <= NEGLIGIBLE * highest_loss
        self._negligible = NEGLIGIBLE * self._scale
        self.gain = None if needs_no_input else self._gain_on_reference(present)
        """That of the present weights, if it can be measured and says anything."""
        self._best_gain = self._gain_on_reference(best)

        ratios = (self._ratio(present.reference[key], best.reference[key]) for key in keys)
        self.ratio = _median(ratios, default=1.0)
        """The present loss on the reference, divided by the best's."""
        if self.gain and self._best_gain:
            if self.gain == 1 != self._best_gain:  # no audio reaches the output any more
                self.ratio = math.inf
            elif self.has_gone_deaf:  # however low their loss, they are worse by the gain they lost
                self.ratio = max(self.ratio, self._best_gain / max(self.gain, 1))

    @property
    def ignores_input(self) -> bool:
        """Whether the present weights know no more than how often each token comes."""
        return self.gain is not None and abs(self.gain - 1) < USES_INPUT

    @property
    def best_has_learnt(self) -> bool:
        """Whether the best weights have learnt anything of the reference, as far as is known."""
        return self._best_gain is None or self._best_gain > 1 + USES_INPUT

    @property
    def has_gone_deaf(self) -> bool:
        """Whether the best weights use the audio, and the present ones are nearer to ignoring it.

        A ruined model goes on training, and soon gains a few percent from its audio again.
        """
        is_deaf = self.ignores_input or _is_far_less(self.gain, self._best_gain)
        return is_deaf and self.best_has_learnt

    @property
    def has_outgrown_best(self) -> bool:
        """Whether the present weights have learnt far more of the latest batches than the best
        ever had of the reference."""
        return _is_far_less(self._best_gain, self._gain_on_latest(self.present))

    @property
    def latest_is_foreign(self) -> bool:
        """Whether what the best weights have learnt is of little use on the latest batches. It is
        so with shifted transcripts or other features, and not with data that is only harder."""
        gain = self._gain_on_latest(self.best)
        return gain is None or _is_far_less(gain, self._best_gain)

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
        """Whether the present weights beat the best on the latest batches."""
        pairs = self._in_question(self.present.latest, self.best.latest)
        return _median((self._ratio(ours, theirs) for ours, theirs in pairs), default=1.0) < 1

    def screening_limit(self) -> float:
        """The loss that is halfway from the usual data to the unfamiliar."""
        level = _median(loss for n in self.unfamiliar_ranks() for loss in self.best.latest[n])
        return (self._usual + level) / 2

    def _in_question(
        self, first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]
    ) -> list[tuple[float, float]]:
        """Two losses of each latest batch: of the unfamiliar ranks, or else of all."""
        unfamiliar = self.unfamiliar_ranks()
        pairs: list[tuple[float, float]] = []
        for rank, losses in enumerate(zip(first, second)):
            if rank in unfamiliar or not unfamiliar:
                pairs += zip(*losses)
        return pairs

    def _gain_on_reference(self, losses: Losses) -> float | None:
        swapped = losses.with_other_audio
        return self._median_gain((swapped[key], losses.reference[key]) for key in swapped)

    def _gain_on_latest(self, losses: Losses) -> float | None:
        return self._median_gain(self._in_question(losses.latest_with_other_audio, losses.latest))

    def _median_gain(self, pairs: Iterable[tuple[float, float]]) -> float | None:
        gains = [self._ratio(other, own) for other, own in pairs if math.isfinite(other + own)]
        return median(gains) if gains else None

    def _ratio(self, loss: float, other: float) -> float:
        """``loss / other``, also where they are negative, near zero or infinite."""
        if not math.isfinite(other):
            return 1.0
        return 1 + (loss - other) / (abs(other) + self._negligible or 1.0)


def _is_far_less(gain: float | None, other: float | None) -> bool:
    """Whether a gain is nearer to none at all than to the other, on a log scale."""
    return gain is not None and other is not None and other > 1 and gain < math.sqrt(other)


def _median(values: Iterable[float], default: float = 0.0) -> float:
    return median(list(values) or [default])
