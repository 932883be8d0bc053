"""What every corpus is read into: cuts of one channel, each with one supervision that fills it."""

from __future__ import annotations

from pathlib import Path

from lhotse import MonoCut, Recording, SupervisionSegment

from .. import InputError, read_text

_OVERSHOOT = 0.5
"""Seconds by which a segment may pass its recording's end, as in Kaldi's extract-segments."""


def utterance(
    name: str,
    recording: Recording,
    text: str,
    speaker: str | None,
    start: float = 0.0,
    end: float | None = None,
    channel: int = 0,
) -> MonoCut:
    """The cut from ``start`` to ``end`` seconds, by default the whole recording."""
    length = recording.duration
    end = length if end is None else end
    if not 0 <= start < min(end, length) or end > length + _OVERSHOOT:
        raise InputError(
            f"The utterance {name} runs from {start:g} to {end:g} s, which is no stretch of the"
            f" {length:g} s of {recording.id}. Correct its times, or remove it."
        )
    seconds = min(end, length) - start
    supervision = SupervisionSegment(
        name, recording.id, 0, seconds, channel, text=" ".join(text.split()), speaker=speaker
    )
    return MonoCut(name, start, seconds, channel, [supervision], recording=recording)


def read_transcript(path: Path) -> str:
    try:
        return read_text(path).replace("\ufeff", "")  # files joined by cat keep each one's BOM
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None
