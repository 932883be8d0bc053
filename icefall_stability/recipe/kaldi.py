"""Read a Kaldi data dir: ``wav.scp`` and ``text``, and ``segments`` and ``utt2spk`` if present.

lhotse's ``load_kaldi_data_dir`` takes every file to be mono and at one given rate, drops the audio
of a command that fails, and stops at a byte order mark or a blank line with no file name.
"""

from __future__ import annotations

import math
from pathlib import Path

from lhotse import MonoCut, Recording
from tqdm import tqdm

from .. import InputError
from .audio import read_recording
from .sources import Commands, find_audio
from .utterances import read_transcript, utterance


def read_kaldi(folder: Path, commands: Commands) -> list[MonoCut]:
    """One cut for each utterance."""
    wav_scp, text, segments = (folder / name for name in ("wav.scp", "text", "segments"))
    sources, texts = _table(wav_scp), _table(text)
    speakers = _table(folder / "utt2spk") if (folder / "utt2spk").exists() else {}
    if segments.exists():
        spans = {name: _span(name, value, segments) for name, value in _table(segments).items()}
        _require([source for source, _, _ in spans.values()], segments, sources, wav_scp)
    else:
        segments, spans = wav_scp, {name: (name, 0.0, -1.0) for name in sources}
    _require(list(texts), text, spans, segments)
    _require(list(spans), segments, texts, text)

    recordings: dict[str, Recording] = {}
    cuts = []
    for name in tqdm(sorted(spans), desc=f"Reading {folder.name}", disable=None):
        source, start, end = spans[name]
        if source not in recordings:
            recordings[source] = read_recording(_audio(sources[source], wav_scp, commands), source)
        recording = recordings[source]
        end = recording.duration if end == -1 else end
        cuts.append(utterance(name, recording, texts[name], speakers.get(name), start, end))
    return cuts


def _table(path: Path) -> dict[str, str]:
    """Each line's first word, and the rest of the line."""
    table: dict[str, str] = {}
    for number, line in enumerate(read_transcript(path).splitlines(), start=1):
        if line.strip():
            name, *rest = line.strip().split(maxsplit=1)
            if name in table:
                raise InputError(f"{path}, line {number}: {name} is listed twice. Keep one line.")
            table[name] = "".join(rest)
    if not table:
        raise InputError(f"{path} is empty. It needs a line for each entry, with the ID first.")
    return table


def _span(name: str, value: str, segments: Path) -> tuple[str, float, float]:
    """The recording, the start and the end, which is -1 for the recording's own."""
    try:
        recording, start, end = value.split()
        if math.isfinite(float(start) + float(end)):
            return recording, float(start), float(end)
    except ValueError:
        pass
    raise InputError(
        f"{segments}: {name} is followed by {value!r}. Give the recording's ID, then the start"
        " and the end in seconds."
    )


def _require(names: list[str], listed_in: Path, table: dict, path: Path) -> None:
    missing = [name for name in names if name not in table]
    if missing:
        raise InputError(
            f"{path} has no line for {len(missing)} of the IDs in {listed_in}, such as"
            f" {missing[0]}. Add the lines, or remove the IDs as Kaldi's fix_data_dir.sh does."
        )


def _audio(entry: str, wav_scp: Path, commands: Commands) -> Path:
    if entry.endswith("|"):
        return commands.run(entry[:-1].strip(), wav_scp)
    return find_audio(entry, wav_scp)
