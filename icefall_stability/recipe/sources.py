"""Find the audio that a Kaldi data dir or a lhotse manifest refers to."""

from __future__ import annotations

import hashlib
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .. import InputError, atomic_write


@dataclass(frozen=True)
class Commands:
    """Runs the shell commands that stand for audio in a corpus, such as ``sox ... |``."""

    allowed: bool
    output_dir: Path
    """Where their audio is kept. lhotse would run a command again for each segment and speed."""

    def run(self, command: str, listed_in: Path) -> Path:
        """Returns the file with the command's output."""
        if not self.allowed:
            raise InputError(
                f"{listed_in} gets audio from shell commands, such as {command!r}. They can do"
                " anything that you can. If you trust them, give --allow-commands."
            )
        done = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode or not done.stdout:
            complaint = done.stderr.decode(errors="replace").strip()[-300:]
            raise InputError(
                f"{listed_in}: {command!r} gave no usable audio (exit status {done.returncode},"
                f" {complaint!r}). Mend the command, or remove its entry."
            )
        path = self.output_dir / f"{hashlib.sha256(command.encode()).hexdigest()[:24]}.wav"
        with atomic_write(path, sync=False) as file:
            file.write(done.stdout)
        return path


def find_audio(name: str, listed_in: Path) -> Path:
    """A relative path starts from the folder in which the list was made.

    Kaldi and lhotse take that to be the current one. It is often a folder above the list.
    """
    for folder in (Path.cwd(), *listed_in.parents):
        if (folder / name).is_file():
            return folder / name
    raise InputError(
        f"{name} is missing; {listed_in} names it. Restore the audio, or remove its entry."
    )
