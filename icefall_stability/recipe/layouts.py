"""Read a folder of speech into lhotse cuts: LibriSpeech's layout, THCHS-30's, and MUSAN's."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from lhotse import MonoCut, Recording, SupervisionSegment
from lhotse.recipes.thchs_30 import text_normalize
from tqdm import tqdm

from .. import InputError, read_text

_AUDIO_SUFFIXES = (".flac", ".wav")
_ROLES = {"train": "train", "dev": "dev", "valid": "dev", "test": "test", "eval": "test"}


def role_of(part: str) -> str | None:
    """``train``, ``dev`` or ``test``, by how the part's name starts.

    >>> role_of("dev-clean-2"), role_of("books")
    ('dev', None)
    """
    return next((role for start, role in _ROLES.items() if part.lower().startswith(start)), None)


def read_librispeech(root: Path, only: tuple[str, ...] = ()) -> dict[str, list[MonoCut]]:
    """Read ``<part>/<speaker>/<chapter>/``, which holds audio files and a ``*.trans.txt``.

    lhotse's own reader knows only LibriSpeech's part names, and passes over audio that has no
    transcript in silence.
    """
    if (root / "LibriSpeech").is_dir():
        root = root / "LibriSpeech"
    folders = [folder for folder in sorted(root.iterdir()) if folder.is_dir()]
    parts = [f for f in folders if role_of(f.name) and (not only or f.name in only)]
    if not parts and role_of(root.name):
        return {root.name: _read_part(root)}
    if not parts:
        raise InputError(
            f"{root} has no folder whose name starts with train, dev or test. The layout is"
            " <part>/<speaker>/<chapter>/, with <id>.flac files and a <name>.trans.txt in it."
        )
    for folder in folders:
        if not role_of(folder.name) and any(_files(folder, _AUDIO_SUFFIXES)):
            logging.warning(f"Leaving out {folder}: a part's name starts with train, dev or test.")
    return {folder.name: _read_part(folder) for folder in parts}


def _read_part(part: Path) -> list[MonoCut]:
    audio: dict[str, Path] = {}
    for path in _files(part, _AUDIO_SUFFIXES):
        if audio.setdefault(path.stem, path).parent != path.parent:
            raise InputError(f"{path} and {audio[path.stem]} have the same name. Rename one.")
    texts: dict[str, str] = {}
    for path in _files(part, (".trans.txt",)):
        for number, line in enumerate(_transcript(path).splitlines(), start=1):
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
        raise InputError(f"{part} holds no .flac or .wav file. Fill it or remove it.")
    names = tqdm(sorted(texts), desc=f"Reading {part.name}", disable=None)
    return [_cut(_recording(audio[name]), texts[name], name.split("-")[0]) for name in names]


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
            _cut(_recording(path), _thchs30_text(base, path), path.stem.split("_")[0])
            for path in tqdm(paths, desc=f"Reading {part}", disable=None)
        ]
    return parts


def _thchs30_text(base: Path, audio: Path) -> str:
    path = base / "data" / f"{audio.name}.trn"
    if not path.is_file():
        raise InputError(f"{audio} has no transcript: {path} is missing. Restore it.")
    first_line = "".join(_transcript(path).splitlines()[:1])
    if not first_line.strip():
        raise InputError(f"The first line of {path} is empty; it must hold the characters.")
    return "".join(text_normalize(first_line).split())


def read_noise(root: Path) -> list[MonoCut]:
    """Every recording under ``root``, in windows of up to 10 s."""
    paths = list(_files(root, _AUDIO_SUFFIXES))
    cuts = []
    for index, path in enumerate(tqdm(paths, desc="Reading noise", disable=None)):
        whole = _cut(_recording(path, f"noise-{index}"), None, None)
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


def _transcript(path: Path) -> str:
    try:
        return read_text(path).replace("\ufeff", "")  # files joined by cat keep each one's BOM
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}, is not UTF-8. Save the file as UTF-8.") from None


def _recording(path: Path, name: str | None = None) -> Recording:
    try:
        recording = Recording.from_file(path, recording_id=name or path.stem)
    except Exception as error:  # each of lhotse's audio backends raises its own types
        raise broken_audio(path, error) from None
    if not recording.num_samples:
        raise broken_audio(path, "it has no samples")
    return recording


def broken_audio(path: Path | str, cause: object) -> InputError:
    reason = str(cause).strip().partition("\n")[0] or repr(cause)
    return InputError(
        f"{path} is not usable audio ({reason}). Replace it, or remove it and its transcript."
    )


def _cut(recording: Recording, text: str | None, speaker: str | None) -> MonoCut:
    """The recording's first channel, with one supervision if there is a text."""
    name, seconds = recording.id, recording.duration
    segment = SupervisionSegment(name, name, 0, seconds, text=text, speaker=speaker)
    supervisions = [] if text is None else [segment]
    return MonoCut(name, 0, seconds, channel=0, supervisions=supervisions, recording=recording)
