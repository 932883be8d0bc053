"""Faults that show in one cut's manifest: those that lhotse raises on, and those that it passes."""

from __future__ import annotations

from collections.abc import Container
from typing import Any, NamedTuple

from lhotse import CutSet, validate
from lhotse.audio import get_audio_duration_mismatch_tolerance
from lhotse.cut import Cut, MixedCut, PaddingCut
from lhotse.dataset.speech_recognition import validate_for_asr
from lhotse.serialization import deserialize_item

from .layouts import Layout
from .manifest import parse_fields
from .outliers import Measures, is_duration
from .problems import ERROR, Fault, describe
from .transcripts import TextCheck

_FEATURES_START_SLACK = 1e-3  # seconds, as in lhotse's Features.load
_FEATURES_END_SLACK = 3  # frames: lhotse repeats one, and each end may be rounded by one
_NO_TAR = Fault("unreadable", ERROR, "it is a Shar cut, and its tar is not beside the manifest")


class Inspected(NamedTuple):
    """What one line of a manifest shows by itself."""

    cut_id: str | None
    faults: list[Fault]
    is_cut: bool = False
    measures: Measures | None = None
    """None if its duration is not known."""
    layout: Layout | None = None
    """None if lhotse would not go on to load it."""
    source_faults: dict[str, Fault] = {}


def inspect_line(text: str, check: TextCheck | None, tars: Container[str]) -> Inspected:
    """Without a check, transcripts are not looked at. ``tars`` are a Shar shard's fields."""
    fields = {}
    try:
        fields = parse_fields(text)
        cut = build_cut(fields)
    except Exception as error:
        reason = f"lhotse cannot read it ({describe(error)})" if fields else str(error)
        cut_id = str(fields["id"]) if "id" in fields else None
        return Inspected(cut_id, [Fault("broken_line", ERROR, reason)])
    try:
        if not (refused := _refusal(cut, with_text=check is not None)):
            texts, faults = check.inspect(cut) if check else ([], [])
            measures = Measures.of(cut, texts)
            return Inspected(
                str(cut.id), faults, True, measures, Layout.of(cut), _source_faults(cut, tars)
            )
    except Exception as error:  # lhotse's assertions, and whatever a field of the wrong type raises
        refused = Fault("invalid_cut", ERROR, describe(error))
    return Inspected(str(cut.id), [refused], True, Measures.of(cut))


def build_cut(fields: dict[str, Any]) -> Any:
    """The cut as training gets it. lhotse raises errors of many types."""
    cut = deserialize_item(fields)
    if not isinstance(cut, Cut):
        raise ValueError(f"lhotse reads this as a {type(cut).__name__}")
    return cut


def _refusal(cut: Any, with_text: bool) -> Fault | None:
    """Why lhotse's dataset would refuse the cut unread. Raises lhotse's error for other reasons."""
    for whose, span in [("its", cut), *(("its supervision's", s) for s in cut.supervisions)]:
        if not is_duration(span.duration):
            return Fault("bad_duration", ERROR, f"{whose} duration is {span.duration!r:.50}")
        if not isinstance(span.start, (int, float)):
            return Fault("invalid_cut", ERROR, f"{whose} start is {span.start!r:.50}")
    if not (cut.has_features or cut.has_recording):
        return Fault("no_data", ERROR, "it has neither features nor a recording")
    check: Any = validate_for_asr if with_text else validate
    try:
        check(CutSet([cut]))
    except AssertionError as error:
        validate(cut)  # all that the ASR dataset adds to this is the supervisions' bounds
        return Fault("supervision_outside_cut", ERROR, describe(error))
    return None


def _source_faults(cut: Any, tars: Container[str]) -> dict[str, Fault]:
    """Why its ``features``, or its ``audio``, cannot be loaded. Training needs only one of them."""
    found = {}
    for part in [track.cut for track in cut.tracks] if isinstance(cut, MixedCut) else [cut]:
        features, recording = getattr(part, "features", None), getattr(part, "recording", None)
        end = part.start + part.duration
        if features is None and part is not cut and not isinstance(part, PaddingCut):
            found["features"] = Fault(
                "feature_mismatch", ERROR, f"its track {part.id} has no features"
            )
        if features is not None and (
            part.start < features.start - _FEATURES_START_SLACK
            or end - features.start - features.duration > _FEATURES_END_SLACK * features.frame_shift
        ):
            found["features"] = _outside(part, "features", features.start, features.end)
        if features is not None and not isinstance(features.num_features, int):  # 80.0, say
            message = f"its num_features is {features.num_features!r:.50}, not an integer"
            found["features"] = Fault("invalid_cut", ERROR, message)
        if features is not None and features.storage_type == "shar" and "features" not in tars:
            found["features"] = _NO_TAR
        if recording is None:
            continue
        over = end - recording.duration
        if over > 0 and (over > part.duration or over > get_audio_duration_mismatch_tolerance()):
            found["audio"] = _outside(part, "audio", 0, recording.duration)
        if isinstance(part.channel, float):
            found["audio"] = Fault(
                "invalid_cut", ERROR, f"its channel {part.channel} is no integer"
            )
        for audio in recording.sources:
            if audio.type == "shar" and "recording" not in tars:
                found["audio"] = _NO_TAR
            elif not isinstance(audio.source, str):  # a number would be read as a file descriptor
                found["audio"] = Fault("invalid_cut", ERROR, f"its source is {audio.source!r:.50}")
    return found


def _outside(cut: Any, name: str, start: float, end: float) -> Fault:
    message = f"it spans {cut.start:g} to {cut.end:g} s, and its {name} {start:g} to {end:g} s"
    return Fault("cut_outside_data", ERROR, message)
