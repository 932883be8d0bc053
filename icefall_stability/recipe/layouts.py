"""Read a folder of speech into lhotse cuts: LibriSpeech's layout, THCHS-30's, and MUSAN's."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from lhotse import MonoCut
from lhotse.recipes.thchs_30 import text_normalize
from tqdm import tqdm

from .. import InputError
from .audio import read_recording
from .utterances import read_transcript, utterance

_AUDIO_SUFFIXES = (".flac", ".wav")


def has_transcripts(folder: Path) -> bool:
    return any(_files(folder, (".trans.txt",)))


def read_librispeech_part(part: Path) -> list[MonoCut]:
    """Read ``<speaker>/<chapter>/`` folders, which hold audio files and a ``*.trans.txt``.

    lhotse's own reader knows only LibriSpeech's part names, and passes over audio that has no
    transcript in silence.
    """
    audio: dict[str, Path] = {}
    for path in _files(part, _AUDIO_SUFFIXES):
        if audio.setdefault(path.stem, path).parent != path.parent:
            raise InputError(f"{path} and {audio[path.stem]} have the same name. Rename one.")
    texts: dict[str, str] = {}
    for path in _files(part, (".trans.txt",)):
        for number, line in enumerate(read_transcript(path).splitlines(), start=1):
            if not line.split():
                continue
            name, *words = line.split()
            if name not in audio:
                raise InputError(
                    f"{path.with_name(name + '.flac')} is missing; {path}, line {number}, names"
                    " it. Restore the audio or delete the line."
                )
            if name in texts:
                raise InputError(f"{path}, line {number}: {name} is listed twice. Keep one line.")
            texts[name] = " ".join(words)
    for name, path in audio.items():
        if name not in texts:
            usual = path.with_name(name.rpartition("-")[0] + ".trans.txt")
            raise InputError(
                f"{path} has no transcript: {usual} is missing, or has no line that starts with"
                f" {name}. Restore the transcript or remove the audio."
            )
    if not texts:
        raise InputError(
            f"{part} holds no wav.scp, no lhotse manifest, and no .flac or .wav file. Fill it or"
            " remove it."
        )
    names = tqdm(sorted(texts), desc=f"Reading {part.name}", disable=None)
    return [utterance(n, read_recording(audio[n]), texts[n], n.split("-")[0]) for n in names]


def read_thchs30(root: Path) -> dict[str, list[MonoCut]]:
    """Read ``data_thchs30/``. The text loses its spaces.

    lhotse's own reader drops audio that has no transcript, and fails without naming the file.
    """
    base = root if root.name == "data_thchs30" else root / "data_thchs30"
    parts = {}
    for part in ("train", "dev", "test"):
        paths = sorted(_files(base / part, (".wav",)), key=lambda path: path.stem)
        if not paths:
            raise InputError(
                f"{base / part} is missing or has no .wav file. THCHS-30's layout is"
                " data_thchs30/{train,dev,test}/<id>.wav and data_thchs30/data/<id>.wav.trn."
            )
        parts[part] = [
            utterance(
                path.stem, read_recording(path), _thchs30_text(base, path), path.stem.split("_")[0]
            )
            for path in tqdm(paths, desc=f"Reading {part}", disable=None)
        ]
    return parts


def _thchs30_text(base: Path, audio: Path) -> str:
    path = base / "data" / f"{audio.name}.trn"
    if not path.is_file():
        raise InputError(f"{audio} has no transcript: {path} is missing. Restore it.")
    first_line = "".join(read_transcript(path).splitlines()[:1])
    if not first_line.strip():
        raise InputError(f"The first line of {path} is empty; it must hold the characters.")
    return "".join(text_normalize(first_line).split())


def read_noise(root: Path) -> list[MonoCut]:
    """Every recording under ``root``, in windows of up to 10 s."""
    paths = list(_files(root, _AUDIO_SUFFIXES))
    cuts = []
    for index, path in enumerate(tqdm(paths, desc="Reading noise", disable=None)):
        recording = read_recording(path, f"noise-{index}")
        whole = MonoCut(recording.id, 0, recording.duration, channel=0, recording=recording)
        cuts += [cut for cut in whole.cut_into_windows(10.0) if cut.duration >= 0.5]
    if not cuts:
        raise InputError(
            f"--musan-dir {root} is missing, or holds no .wav or .flac file of 0.5 s or more."
        )
    return cuts


def _files(root: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    """Files under ``root`` in a fixed order, through links, without hidden ones (``._x.flac``)."""
    for folder, children, names in os.walk(root, followlinks=True):
        children[:] = sorted(name for name in children if not name.startswith((".", "__MACOSX")))
        for name in sorted(names):
            if name.lower().endswith(suffixes) and not name.startswith("."):
                yield Path(folder, name)
