"""Cut a long recording's features into pieces like the utterances that a model is trained on."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
from scipy import ndimage

# In frames of 10 ms.
_LONGEST = 3600
"""Just over LibriSpeech's longest utterance."""
_PAUSE = 30
_GAP = 10
_MARGIN = 20
"""Of a pause, kept beside the speech."""

# In natural logarithms of energy, as the features are.
_OVER_FLOOR = 1.5
"""In a pause, no band is this much, about 6.5 dB, over its lowest level nearby."""
_NO_SIGNAL = -15.9
"""Samples that are all zero give fbank's floor, which is just under this."""


def pieces(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """A short recording whole, or a long one's stretches of speech.

    Where the blocks end makes no difference, and only about one of them is held at a time.

    >>> speech, pause = np.zeros((2000, 80)), np.full((500, 80), -9.0)
    >>> [round(len(piece) / 100) for piece in pieces([speech, pause, speech])]
    [20, 20]
    """
    rest, is_long = np.zeros((0, 80), np.float32), False
    for block in blocks:
        rest = np.concatenate([rest, block])
        while len(rest) > _LONGEST:
            end = _LONGEST // 2 + _quietest(rest[_LONGEST // 2 : _LONGEST])
            yield from _between_pauses(rest[:end])
            rest, is_long = rest[end:], True
    yield from _between_pauses(rest) if is_long else [rest]


def _quietest(features: np.ndarray) -> int:
    """The middle of a pause, or in speech with no pause, of a shorter gap."""
    return int((_levels(features, _PAUSE) + _levels(features, _GAP)).mean(1).argmin())


def _between_pauses(features: np.ndarray) -> list[np.ndarray]:
    """Long pauses are left out: they skew the mean by which DeepSpeech2 normalizes its input."""
    floor = _levels(features, _PAUSE).min(0)
    is_quiet = (_levels(features, _GAP) < floor + _OVER_FLOOR).all(1)
    is_pause = ndimage.binary_opening(is_quiet, np.ones(_PAUSE))
    is_kept = ndimage.binary_dilation(~is_pause, iterations=_MARGIN)
    is_kept &= ~(is_pause & (features.mean(1) < _NO_SIGNAL))
    return [features[frames] for frames in ndimage.find_objects(ndimage.label(is_kept)[0])]


def _levels(features: np.ndarray, frames: int) -> np.ndarray:
    """The features, smoothed over so many frames and over bands of ten bins."""
    return ndimage.uniform_filter(features, (frames, 10))
