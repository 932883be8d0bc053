"""What an augmented cut was made of: the manifest's cuts, noises and impulse responses."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from lhotse import Recording
from lhotse.cut import MixedCut, PaddingCut
from lhotse.utils import fastcopy

_RANDOM_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
"""What lhotse calls a cut that it has mixed, padded or truncated."""
_SUFFIX = re.compile(r"_((sp|tp|vp|rs|cl|ln)-?[\d.]+|rvb|wpe|nb_[a-z0-9]+)$")
"""What each of its other augmentations adds to the IDs of a cut and of its parts."""


class Source(NamedTuple):
    name: str
    """A cut's ID in the manifest, or that of a noise's recording."""
    data: Any
    """The track's cut, or the recording of an impulse response."""
    is_noise: bool = False

    def is_in(self, names: Container[str]) -> bool:
        return self.name in names or self.data.id in names

    def read(self) -> np.ndarray:
        """Its features if it has any, or else its audio."""
        stored = getattr(self.data, "has_features", False)
        return np.asarray(self.data.load_features() if stored else self.data.load_audio())


def sources_of(cut: Any, origins: Mapping[str, str]) -> list[Source]:
    """The speech and the noise in a cut. ``origins`` is from :func:`trace`."""
    found = [Source(rir.id, rir, True) for rir in map(_rir, _transforms(cut)) if rir]
    if not isinstance(cut, MixedCut):
        return [Source(origins.get(cut.id, cut.id), cut), *found]
    tracks = [track for track in cut.tracks if not isinstance(track.cut, PaddingCut)]
    transcribed = any(track.cut.supervisions for track in tracks)
    for track in tracks:
        added = not track.cut.supervisions and (transcribed or track.snr is not None)
        for part in sources_of(track.cut, origins):
            if part.is_noise or part.data.id in origins:
                found.append(part)
            elif added:
                found.append(Source(_noise_name(part.data), part.data, True))
            elif not _RANDOM_ID.match(cut.id):
                found.append(part._replace(name=cut.id))
            elif _RANDOM_ID.match(part.name):  # a lazy mix without preserve_id has lost the ID
                found.append(part._replace(name=_labels(part.data)[1][1]))
            else:
                found.append(part)
    return found


def speech_in(cut: Any, origins: Mapping[str, str]) -> list[str]:
    """The manifest's cuts that this one holds."""
    if not isinstance(cut, MixedCut):
        return [origins.get(cut.id, cut.id)] if hasattr(cut, "id") else []
    return list(dict.fromkeys(s.name for s in sources_of(cut, origins) if not s.is_noise))


def trace(made: Iterable[Any], sampled: Iterable[Any]) -> dict[str, str]:
    """The manifest's ID for each piece of speech in ``made``, by the ID that it has now."""
    sampled = list(sampled)
    plain = {cut.id for cut in sampled}
    changed = [cut for cut in made if isinstance(cut, MixedCut) or cut.id not in plain]
    if not changed:
        return {}
    speech = [s for cut in sampled for s in sources_of(cut, {}) if not s.is_noise]
    known = {label: s.name for s in speech for label in _labels(s.data)}
    origins = {}
    for source in (s for cut in changed for s in sources_of(cut, {}) if not s.is_noise):
        labels = ((kind, n) for kind, name in _labels(source.data) for n in _earlier_names(name))
        if match := next((label for label in labels if label in known), None):
            origins[source.data.id] = known[match]
    return origins


def without_noise(cut: Any, names: Container[str]) -> Any:
    """The cut with these noises and impulse responses taken out of it."""
    gone = {id(s.data) for s in sources_of(cut, {}) if s.is_noise and s.is_in(names)}
    return _without(cut, gone, names) if gone else cut


def _without(cut: Any, gone: Container[int], names: Container[str]) -> Any:
    kept = [t for t in _transforms(cut) if not ((rir := _rir(t)) and rir.id in names)]
    if not isinstance(cut, MixedCut):
        if len(kept) == len(_transforms(cut)):
            return cut
        return fastcopy(cut, recording=fastcopy(cut.recording, transforms=kept or None))
    tracks = [
        fastcopy(track, cut=_without(track.cut, gone, names))
        for track in cut.tracks
        if id(track.cut) not in gone
    ]
    tracks = [t for t in tracks if not isinstance(t.cut, MixedCut) or t.cut.tracks]
    if len(tracks) == 1 and not (tracks[0].offset or kept):
        only = tracks[0].cut
        if not _RANDOM_ID.match(cut.id):
            return only.with_id(cut.id)
        return only.with_id(_labels(only)[1][1]) if _RANDOM_ID.match(only.id) else only
    return fastcopy(cut, tracks=tracks, transforms=kept or None)


def _labels(cut: Any) -> list[tuple[str, str]]:
    """What a cut can be known by, the most telling first."""
    spoken = [("supervision", s.id) for s in getattr(cut, "supervisions", ())]
    return [("cut", cut.id), *spoken, ("recording", getattr(cut, "recording_id", None) or cut.id)]


def _earlier_names(name: str) -> Iterator[str]:
    yield name
    while suffix := _SUFFIX.search(name):
        name = name[: suffix.start()]
        yield name


def _noise_name(cut: Any) -> str:
    return list(_earlier_names(_labels(cut)[-1][1]))[-1]


def _transforms(cut: Any) -> list[Any]:
    owner = cut if isinstance(cut, MixedCut) else getattr(cut, "recording", None)
    return getattr(owner, "transforms", None) or []


def _rir(transform: Any) -> Recording | None:
    """lhotse keeps a transform as an object, or as a dict."""
    fields = transform.get("kwargs", {}) if isinstance(transform, dict) else vars(transform)
    rir = fields.get("rir")
    if isinstance(rir, dict):
        return Recording.from_dict(dict(rir)) if "sources" in rir else None
    return rir if isinstance(rir, Recording) else None
