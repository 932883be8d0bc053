"""Add the helpers, the sampler and the guard to an icefall recipe, in place.

    icefall-stability patch zipformer/train.py zipformer/asr_datamodule.py --diff

Levels:
  helpers  check_grad_scale in place of the grad-scale block, with the script's growth rule
  sampler  StableBucketingSampler for training
  guard    the guard around the step and validation, with its state in the checkpoints

A level that does not fit a script is left out, and the edit left to do is printed.
A symlink is replaced by a patched copy, unless its target is named too.
A second run changes nothing. Exits with 1 if a script could not be edited at all.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from ..err import InputError
from ..patch.links import file_to_edit, location
from ..patch.neighbours import in_import_order
from ..patch.report import patch_file, untouched_note
from ..patch.source import LEVELS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "scripts",
        nargs="+",
        type=Path,
        metavar="SCRIPT",
        help="a training script or a data module; a folder means its train.py and *datamodule.py",
    )
    parser.add_argument("--diff", action="store_true", help="print the edit, and write nothing")
    parser.add_argument(
        "--levels",
        type=_levels,
        default=LEVELS,
        metavar="LEVEL[,LEVEL]",
        help=f"which of {', '.join(LEVELS)} to apply (default: all)",
    )


def run(args: argparse.Namespace) -> int:
    named = {location(path): path for given in args.scripts for path in _scripts(given)}
    files = {file: path for file, path in named.items() if file_to_edit(file, named) == file}
    # With --diff, standard output is the diff alone, so that it can be piped.
    out = sys.stderr if args.diff else sys.stdout
    edited, failed = dict.fromkeys(files, ""), False
    for path in in_import_order(files.values()):
        report = patch_file(path, args.levels, write=not args.diff, together_with=edited)
        edited[location(path)] = report.code
        print(report, file=sys.stderr if report.failed else out, flush=True)
        _print_bytes(report.diff)
        failed |= report.failed
    for folder in filter(Path.is_dir, args.scripts):
        if note := untouched_note(folder, files):
            print(note, file=out)
    return int(failed)


def _print_bytes(data: bytes) -> None:
    """A diff applies only with its file's own encoding and line ends. A notebook takes text."""
    if hasattr(sys.stdout, "buffer"):
        sys.stdout.buffer.write(data)
    else:
        sys.stdout.write(data.decode(errors="replace"))
    sys.stdout.flush()


def _levels(value: str) -> list[str]:
    levels = [word.strip() for word in value.split(",")]
    for level in levels:
        if level not in LEVELS:
            raise argparse.ArgumentTypeError(f"{level!r} is not one of {', '.join(LEVELS)}")
    return levels


def _scripts(path: Path) -> list[Path]:
    if path.is_dir():
        found = [*path.glob("train.py"), *sorted(path.glob("*datamodule.py"))]
        if not found:
            hint = untouched_note(path, ())
            raise InputError(
                f"{path} has no train.py or data module; name the scripts.\n{hint}".strip()
            )
        return [script for path in found for script in _scripts(path)]
    if not path.is_file():
        what = "is a symlink that leads nowhere" if path.is_symlink() else "is not a file"
        raise InputError(f"{path} {what}; give a recipe's train.py. Nothing was edited.")
    return [path]
