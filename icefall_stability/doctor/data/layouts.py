"""The odd cut in rate, channels or features, which cannot share a batch with the others."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from .problems import ERROR, WARNING, Fault


class Layout(NamedTuple):
    """The form of a cut's data. What concerns features is None if it has none."""

    has_audio: bool
    sampling_rate: int
    channels: int
    num_features: int | None
    frame_shift: float | None

    @classmethod
    def of(cls, cut: Any) -> Layout:
        features = (cut.num_features, cut.frame_shift) if cut.has_features else (None, None)
        layout = cls(cut.has_recording, cut.sampling_rate, cut.num_channels, *features)
        for name, value in layout._asdict().items():
            if not (value is None or isinstance(value, (int, float))):
                raise TypeError(f"its {name} is {value!r:.50}, not a number")
        return layout


class UsualLayout:
    """What most cuts of a corpus have, and so what training loads.

    Args:
      on_the_fly: Training computes features from the audio, even where some are stored.
      mono: The dataset takes one channel only, as lhotse's ASR dataset does.
    """

    def __init__(self, counts: Counter[Layout], on_the_fly: bool, mono: bool) -> None:
        stored = sum(n for layout, n in counts.items() if layout.num_features)
        use_features = not on_the_fly and stored and 2 * stored >= sum(counts.values())
        self.source = "features" if use_features else "audio"
        usable = Counter({k: n for k, n in counts.items() if self._has_source(k)})
        self._rate = _commonest(usable, "sampling_rate")
        self._channels = 1 if mono else _commonest(usable, "channels")
        self._features = _commonest(usable, "num_features"), _commonest(usable, "frame_shift")

    def _has_source(self, layout: Layout) -> bool:
        return bool(layout.num_features) if self.source == "features" else layout.has_audio

    def fault(self, layout: Layout) -> Fault | None:
        stored = self.source == "features"
        kind = "feature_mismatch" if stored else "audio_mismatch"
        features = layout.num_features, layout.frame_shift
        if not self._has_source(layout):
            return Fault(kind, ERROR, f"it has no {self.source}, which training loads")
        if layout.channels != self._channels:
            return Fault(
                "audio_mismatch", ERROR, f"{layout.channels} channels, not {self._channels}"
            )
        if stored and features != self._features:
            message = "{} features every {} s; most cuts have {} every {} s"
            return Fault(kind, ERROR, message.format(*features, *self._features))
        if layout.sampling_rate != self._rate:
            # Stored features of any rate fit one batch, but lhotse will not mix noise into them.
            message = f"sampled at {layout.sampling_rate} Hz; most cuts at {self._rate} Hz"
            return Fault("audio_mismatch", WARNING if stored else ERROR, message)
        return None


def _commonest(counts: Counter[Layout], field: str) -> Any:
    values: Counter[Any] = Counter()
    for layout, number in counts.items():
        values[getattr(layout, field)] += number
    return max(values, key=values.__getitem__, default=None)
