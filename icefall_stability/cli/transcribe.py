"""Print a line for each audio file: its path, a tab, and its text.

  icefall-stability transcribe model.pt talk.wav calls/*.flac

Audio can have any rate, channels and length. A file that cannot be read is named on standard
error, the others are still transcribed, and the exit status is 1.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..recipe.flags import needing_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, metavar="MODEL", help="from `export`, or a work dir")
    parser.add_argument("audio", nargs="+", metavar="AUDIO", help="WAV, FLAC, MP3, Ogg and more")


def run(args: argparse.Namespace) -> int:
    with needing_extra():
        from ..recipe.audio import BadAudio
        from ..recipe.transcribe import load_recognizer, transcribe

    recognizer, status = load_recognizer(args.model), 0
    for name in args.audio:
        try:
            text = transcribe(recognizer, Path(name))
        except BadAudio as error:
            print(f"icefall-stability transcribe: {error}", file=sys.stderr)
            status = 1
        else:
            print(f"{name if name.isprintable() else repr(name)}\t{text}", flush=True)
    return status
