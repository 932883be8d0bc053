"""Read lhotse manifests: cuts, or recordings with supervisions. Stored features are not used."""

from __future__ import annotations

import json
import logging
import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

from lhotse import MonoCut, MultiCut, Recording, SupervisionSegment
from lhotse.serialization import deserialize_item, open_best
from lhotse.utils import to_list

from .. import InputError
from .audio import check_file
from .sources import Commands, find_audio
from .utterances import utterance

_FILE_NAME = re.compile(
    r"(?:(?P<before>[^.].*)[-_.])?(?P<kind>cuts|recordings|supervisions)"
    r"(?:[-_.](?P<after>.+))?\.jsonl?(?:\.gz)?"
)


def find_manifests(folder: Path) -> dict[str, dict[str, Path]]:
    """For each part, its files by kind. Both ``x_cuts_dev`` and ``dev_cuts`` are part ``dev``."""
    parts: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in sorted(folder.iterdir()):
        match = _FILE_NAME.fullmatch(path.name)
        if match and "musan" not in (match["before"], match["after"]):
            part = match["after"] or match["before"] or folder.name
            other = parts[part].setdefault(match["kind"], path)
            if other != path:
                raise InputError(f"{other} and {path} are both the part {part}. Rename one.")
    return parts


def read_manifests(files: dict[str, Path], commands: Commands) -> list[MonoCut]:
    """One cut for each supervision of a part that :func:`find_manifests` has found."""
    if "cuts" in files:
        path, audio = files["cuts"], _Audio(files["cuts"], commands)
        cuts = [each for cut in _items(path, MonoCut, MultiCut) for each in _split(cut, audio)]
    elif len(files) == 2:
        path, audio = files["supervisions"], _Audio(files["recordings"], commands)
        recordings = {each.id: each for each in _items(files["recordings"], Recording)}
        cuts = []
        for supervision in _items(path, SupervisionSegment):
            if supervision.recording_id not in recordings:
                raise InputError(
                    f"{files['recordings']} lacks {supervision.recording_id}, which {path} names."
                    " `lhotse fix` removes such supervisions."
                )
            recording = audio.located(recordings[supervision.recording_id])
            cuts.append(_utterance(supervision, recording, path))
    else:
        (path,) = files.values()
        raise InputError(f"{path} is one of a pair. Put recordings and supervisions side by side.")
    if not cuts:
        raise InputError(f"{path} has no supervision, so no text to learn or score. Remove it.")
    return cuts


class _Audio:
    """Turns the sources of one manifest's recordings into files with absolute paths."""

    def __init__(self, manifest: Path, commands: Commands) -> None:
        self.manifest, self.commands = manifest, commands
        self.outputs: dict[str, Path] = {}

    def located(self, recording: Recording) -> Recording:
        sources = [replace(s, type="file", source=str(self._file(s))) for s in recording.sources]
        return replace(recording, sources=sources)

    def _file(self, source: Any) -> Path:
        if source.type == "file":
            path = find_audio(source.source, self.manifest)
            check_file(path)
            return path
        if source.type != "command":
            raise InputError(
                f"{self.manifest} has audio of type {source.type!r}. Store it in files first,"
                " with lhotse's CutSet.save_audios."
            )
        if source.source not in self.outputs:
            self.outputs[source.source] = self.commands.run(source.source, self.manifest)
        return self.outputs[source.source]


def _split(cut: Any, audio: _Audio) -> list[MonoCut]:
    if not cut.has_recording:
        raise InputError(
            f"{audio.manifest}: the cut {cut.id} has no recording. The recipe computes its own"
            " features, so give manifests that refer to the audio."
        )
    if not cut.supervisions:
        logging.warning(f"Leaving out cut {cut.id}: it has no supervision.")
    recording = audio.located(cut.recording)
    supervisions = [supervision.with_offset(cut.start) for supervision in cut.supervisions]
    if len(supervisions) == 1:
        supervisions = [replace(supervisions[0], id=cut.id)]
    if isinstance(cut, MonoCut):
        supervisions = [replace(each, channel=cut.channel) for each in supervisions]
    return [_utterance(each, recording, audio.manifest) for each in supervisions]


def _utterance(segment: SupervisionSegment, recording: Recording, path: Path) -> MonoCut:
    if not isinstance(segment.text, str):
        raise InputError(f"{path}: {segment.id} has no `text`. Put its transcript in that field.")
    channel = to_list(segment.channel)[0]
    return utterance(
        segment.id, recording, segment.text, segment.speaker, segment.start, segment.end, channel
    )


def _items(path: Path, *types: type) -> list[Any]:
    """lhotse's ``load_manifest`` stops at a byte order mark or a blank line, and names no line."""
    items, place = [], str(path)
    try:
        with open_best(path, "rb") as file:
            by_line = ".jsonl" in path.suffixes
            for number, entry in enumerate(file if by_line else json.load(file), start=1):
                if by_line and not entry.strip():
                    continue
                place = f"{path}, {'line' if by_line else 'entry'} {number},"
                item: Any = deserialize_item(json.loads(entry) if by_line else entry)
                if type(item) not in types:
                    raise TypeError(f"it is a {type(item).__name__}")
                if not math.isfinite(item.duration + getattr(item, "start", 0)):
                    raise ValueError("its times are not finite")
                items.append(item)
    except Exception as error:  # lhotse raises whatever a wrong field happens to cause
        wanted = " or ".join(kind.__name__ for kind in types)
        raise InputError(
            f"{place} cannot be read as a lhotse {wanted} ({error}). Mend or remove it."
        ) from None
    return items
