"""Read a cut manifest as plain JSON, which is faster than building lhotse's objects."""

from __future__ import annotations

import gzip
import json
import os
from collections.abc import Container, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

from ...err import InputError
from ...files import CutOff, atomic_write, read_lines


class Speech(NamedTuple):
    """One supervision, with its start counted from the start of the cut."""

    start: float
    duration: float
    text: str | None
    speaker: Any


class CutFacts(NamedTuple):
    """What the checks need from a cut of any type."""

    id: str
    duration: float
    speech: list[Speech]
    features: dict[str, Any] | None
    has_data: bool


class Manifest:
    """One ``.jsonl`` or ``.json`` file of cuts, compressed or not."""

    def __init__(self, path: str) -> None:
        if path == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            raise InputError(f"{path} is not a file; name manifests, such as cuts_train.jsonl.gz.")
        self.path = path
        self.has_blank_lines = False
        self.damage: str | None = None
        """Why the file ended early, if it did."""

    def lines(self) -> Iterator[tuple[int, str]]:
        """Yield each cut's number and JSON. In a JSON array the number is the cut's place."""
        lines, first = read_lines(self.path, "surrogateescape"), True
        try:
            for number, line in enumerate(lines, 1):
                line = line.strip(" \t\ufeff")  # concatenated files have a BOM in mid-file
                if not line:
                    self.has_blank_lines = True
                elif first and line.startswith("["):
                    yield from self._array("\n" * (number - 1) + "\n".join([line, *lines]))
                else:
                    first = False
                    yield number, line
        except CutOff as error:
            self.damage = str(error)

    def lhotse_opens_it(self) -> bool:
        """lhotse takes plain UTF-8 without blank lines, compressed only as the name says."""
        from lhotse.serialization import open_best

        try:
            with open_best(self.path) as file:
                return file.read(1) in "{[ " and not self.has_blank_lines
        except (OSError, EOFError, ValueError):
            return False

    def _array(self, text: str) -> Iterator[tuple[int, str]]:
        try:
            cuts = json.loads(text)
        except json.JSONDecodeError as error:
            raise InputError(f"{self.path}:{error.lineno}: not valid JSON: {error.msg}.") from None
        for number, cut in enumerate(cuts, 1):
            yield number, json.dumps(cut, ensure_ascii=False)

    @property
    def clean_path(self) -> Path:
        """Where the cleaned copy goes.

        >>> Manifest("data/cuts_sp0.9.jsonl.gz").clean_path.name
        'cuts_sp0.9.clean.jsonl.gz'
        """
        path = Path(self.path)
        stem = path.name.removesuffix(".gz").removesuffix(".jsonl").removesuffix(".json")
        return path.with_name(f"{stem}.clean.jsonl{'.gz' if path.suffix == '.gz' else ''}")

    def write_clean(self, dropped: Container[int]) -> None:
        """Copy all lines but those numbered in ``dropped``. It appears whole or not at all."""
        target = self.clean_path
        try:
            with atomic_write(target) as file:
                packed = target.suffix == ".gz"
                with gzip.GzipFile("", "wb", 4, file) if packed else nullcontext(file) as out:
                    for number, line in self.lines():
                        if number not in dropped:
                            out.write(line.encode(errors="backslashreplace") + b"\n")
        except OSError as error:
            raise InputError(f"cannot write {target}: {error.strerror}.") from None


def parse_cut(line: str) -> CutFacts:
    """Raises ValueError, with the reason, if the line is not a cut.

    >>> parse_cut('{"id": "a", "sources": []}')
    Traceback (most recent call last):
    ValueError: this is a recording, not a cut; `lhotse cut simple` makes cuts
    """
    try:
        if not line.isascii():
            line.encode()
        cut = json.loads(line)
    except UnicodeEncodeError:
        raise ValueError("not UTF-8 text; convert the file with iconv") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON at column {error.colno} ({error.msg})") from None
    if not isinstance(cut, dict):
        raise ValueError("not a JSON object")
    for key, name in (("sources", "recording"), ("recording_id", "supervision or features")):
        if key in cut:
            raise ValueError(f"this is a {name}, not a cut; `lhotse cut simple` makes cuts")
    try:
        return _facts(cut, cut["type"], 0.0)
    except KeyError as error:
        raise ValueError(f"not a whole cut: the field {error} is missing") from None
    except (TypeError, AttributeError) as error:
        raise ValueError(f"a field has the wrong type ({error})") from None


def _facts(cut: dict[str, Any], kind: str, offset: float) -> CutFacts:
    if kind == "MixedCut":
        offsets = [track.get("offset", 0.0) for track in cut["tracks"]]
        tracks = [
            _facts(track["cut"], track.get("type") or track["cut"]["type"], offset + start)
            for track, start in zip(cut["tracks"], offsets)
        ]
        return CutFacts(
            str(cut["id"]),
            max((start + track.duration for start, track in zip(offsets, tracks)), default=0.0),
            [speech for track in tracks for speech in track.speech],
            next((track.features for track in tracks if track.features), None),
            all(track.has_data for track in tracks),
        )
    if kind not in ("MonoCut", "MultiCut", "PaddingCut", "Cut"):
        raise ValueError(f"the type {kind!r} is not one of lhotse's cuts")
    speech = []
    for s in cut.get("supervisions") or ():
        text = s.get("text")
        if not (text is None or isinstance(text, str)):
            raise TypeError(f"the text is {text!r}")
        speaker = s.get("speaker") or s["recording_id"]
        speech.append(Speech(s["start"] + offset, s["duration"] + 0.0, text, str(speaker)))
    features = cut.get("features")
    if features and not features["frame_shift"] > 0 < features["num_features"]:
        raise ValueError("its features have no frame_shift or no dimension")
    has_data = bool(features or cut.get("recording") or kind == "PaddingCut")
    return CutFacts(str(cut["id"]), cut["duration"] + 0.0, speech, features, has_data)
