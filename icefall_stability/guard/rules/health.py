"""Cheap signals from the training steps. They only ever ask for an audit.

The training loss mixes the model's health with the data and the loss's own weights.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from .thresholds import LIMITS


class Health(NamedTuple):
    """Losses and gradient norms are a frame. A mark is the lowest value since the last audit."""

    batches: int = 0
    recent: tuple[float, ...] = ()
    """The last few losses."""
    loss: float = 0.0
    """A running mean."""
    scatter: float = 0.0
    """The mean distance of a batch's loss from it."""
    loss_mark: float = math.inf
    highest_loss: float = 0.0
    norm: float = 0.0
    """A running geometric mean."""
    norm_mark: float = math.inf
    lowest_norm: float = math.inf
    """Since the weights were last found as good as the best."""
    highest_norm: float = 0.0
    buffers: float = 0.0
    """The norm of the running statistics."""
    deaf_for: int = 0
    """Batches in a row with no gradient at the model's first parameter."""
    harmless_jump: float = 0.0
    """The largest jump of the loss that an audit has cleared."""
    alarm: bool = False
    has_fallen: bool = False
    """The loss has at some time been well under its highest, if only before a rollback."""

    def after(self, loss: float, norm: float, buffers: float, deaf: bool) -> Health:
        """With one more batch."""
        if not self.batches:
            return Health(1, (loss,), loss, 0.0, loss, abs(loss), norm, buffers=buffers)
        batches = self.batches + 1
        memory = min(batches, max(LIMITS.least_memory, batches // 10), LIMITS.most_memory)
        most = LIMITS.outlier * (abs(self.loss) + self.scatter + self.negligible())
        change = max(-most, min(loss - self.loss, most))
        mean = self.loss + change / memory
        if self.norm:
            factor = max(1 / LIMITS.outlier, min(norm / self.norm, LIMITS.outlier))
            norm = self.norm * factor ** (1 / memory)
        settled = batches > LIMITS.norm_settles_after
        new = Health(
            batches=batches,
            recent=(*self.recent[1 - LIMITS.jump_batches :], loss),
            loss=mean,
            scatter=self.scatter + (abs(change) - self.scatter) / memory,
            loss_mark=min(self.loss_mark, mean) if batches > LIMITS.jump_batches else mean,
            highest_loss=max(self.highest_loss, abs(mean)),
            norm=norm,
            norm_mark=min(self.norm_mark, norm) if settled else norm,
            lowest_norm=min(self.lowest_norm, norm) if settled else norm,
            highest_norm=max(self.highest_norm, norm),
            buffers=buffers,
            deaf_for=self.deaf_for + 1 if deaf else 0,
            harmless_jump=self.harmless_jump,
            alarm=self.alarm,
            has_fallen=self.has_fallen or mean < LIMITS.plateau_share * self.highest_loss,
        )
        noise = LIMITS.creep_noise * new.scatter / math.sqrt(memory)
        warm = batches >= LIMITS.least_memory
        if (
            new.jump() > max(LIMITS.loss_jump, LIMITS.loss_creep * self.harmless_jump)
            or (warm and new.ratio(mean - noise, new.loss_mark) > LIMITS.loss_creep)
            or (warm and buffers > LIMITS.buffer_jump * self.buffers)
            or norm > LIMITS.norm_growth * new.norm_mark
            or new.deaf_for == LIMITS.deaf_batches
        ):
            return new._replace(alarm=True)
        return new

    def audited(self, sound: bool, at_best: bool) -> Health:
        """Ask again only if things get worse still."""
        return self._replace(
            alarm=False,
            loss_mark=self.loss,
            norm_mark=self.norm,
            lowest_norm=self.norm if at_best else self.lowest_norm,
            harmless_jump=max(self.harmless_jump, self.jump() * sound),
        )

    def jump(self) -> float:
        """How far even the lowest of the last few losses is above the running mean."""
        return self.ratio(min(self.recent), self.loss) if self.recent else 1.0

    def has_just_jumped(self) -> bool:
        """For weights that an audit finds worse. It may come before a whole jump has been seen."""
        last = self.ratio(self.recent[-1], self.loss) if self.recent else 1.0
        return self.jump() > LIMITS.sudden_jump or last > LIMITS.outlier

    def is_growing(self) -> bool:
        """Whether the gradient norm has left the level at which the model was at its best."""
        return self.norm > LIMITS.norm_growth * self.lowest_norm

    def is_wild(self, loss: float) -> bool:
        """Whether a loss is far above any level that the run has had."""
        return self.batches > 0 and loss > LIMITS.loss_jump * self.highest_loss

    def negligible(self) -> float:
        """A loss a frame under which any noise would be a large ratio."""
        return min(LIMITS.negligible_loss, LIMITS.negligible_share * self.highest_loss)

    def ratio(self, loss: float, reference: float) -> float:
        """``loss / reference``, also where they are negative or near zero.

        >>> pairs = [(2, 1), (0, -1), (4e-4, 1e-4)]
        >>> [round(Health(highest_loss=3).ratio(*pair), 1) for pair in pairs]
        [2.0, 2.0, 1.0]
        """
        return 1 + (loss - reference) / (abs(reference) + self.negligible() or math.inf)
