"""Open audio files through lhotse, with errors that name the file."""

from __future__ import annotations

import shlex
from pathlib import Path

from lhotse import Recording

from .. import InputError


class BadAudio(InputError):
    """One audio file cannot be used."""

    def __init__(self, path: Path | str, cause: object) -> None:
        reason = str(cause).strip().partition("\n")[0].removesuffix(". Details:") or repr(cause)
        super().__init__(path, reason)

    def __str__(self) -> str:
        path, reason = self.args
        return f"{path} is not usable audio ({reason}). Replace it, or leave it out."


def read_recording(path: Path, name: str | None = None) -> Recording:
    """The file's length, rate and channels. The samples are read when they are asked for."""
    check_file(path)
    try:
        recording = Recording.from_file(path, recording_id=name or path.stem)
    except Exception as error:  # each of lhotse's audio backends raises its own types
        raise BadAudio(path, error) from None
    if not recording.num_samples:
        raise BadAudio(path, "it has no samples")
    return recording


def check_file(path: Path) -> None:
    if not path.is_file():
        raise BadAudio(path, "there is no such file")
    if path.suffix.lower() == ".sph" and shlex.quote(str(path)) != str(path):
        # lhotse puts this path into a shell command for sph2pipe, unquoted.
        raise BadAudio(path, "the path of a .sph file can have no spaces or special characters")
