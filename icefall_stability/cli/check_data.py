"""Name the cuts in lhotse manifests that would hurt a run, each with its remedy.

  icefall-stability check-data data/fbank/cuts_train.jsonl.gz --bpe-model data/lang/bpe.model

Exits with 0 if there are at most warnings, 1 if there are errors, and 2 on unusable input.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..doctor.alignment import DEFAULT_FRAME_SHIFT, LOSSES, Alignable
from ..doctor.data.manifest import open_manifests
from ..doctor.data.report import as_json, as_text
from ..doctor.terminal import show
from ..err import InputError

if TYPE_CHECKING:
    from ..doctor.data.check import Checked


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "cuts", nargs="+", metavar="CUTS", help="cut manifests (.jsonl, .json, .gz) or Shar folders"
    )
    add("--no-text", action="store_true", help="for noise and other data without transcripts")
    add("--on-the-fly-feats", action="store_true", help="training loads audio, not stored features")
    add("--bpe-model", metavar="M", help="a SentencePiece model (default: tokens are characters)")
    add("--loss", choices=LOSSES, default="ctc", help="use ctc if you train both (default: ctc)")
    add(
        "--subsampling",
        default="zipformer",
        metavar="{zipformer,conformer,N}",
        help="the encoder's; a factor N means ceil(frames / N) (default: zipformer)",
    )
    add(
        "--frame-shift",
        type=float,
        default=DEFAULT_FRAME_SHIFT,
        metavar="SECONDS",
        help="for cuts that have no features yet (default: %(default)s)",
    )
    add("--read-data", action="store_true", help="load each cut's features or audio")
    add(
        "--num-jobs",
        type=int,
        default=min(8, os.cpu_count() or 1),
        metavar="N",
        help="worker processes (default: one a core, up to 8)",
    )
    add(
        "--write-clean",
        action="store_true",
        help="write NAME.clean.jsonl.gz beside each NAME.jsonl.gz, without the cuts with errors",
    )
    add("--json", action="store_true", help="print every problem as JSON")


def run(args: argparse.Namespace) -> int:
    if args.num_jobs < 1:
        raise InputError(f"--num-jobs is {args.num_jobs}; give 1 or more.")
    rule = Alignable(
        args.bpe_model, loss=args.loss, subsampling=args.subsampling, frame_shift=args.frame_shift
    )
    manifests = open_manifests(args.cuts)
    if args.write_clean and (shard := next((m.path for m in manifests if m.shar), None)):
        raise InputError(
            f"{shard} is a Shar shard, whose lines must stay in step with its tars. Leave out"
            " --write-clean, and filter the cuts that --json names."
        )
    # Only now, so that unusable input is refused without the seconds and memory that torch takes.
    from ..doctor.data.check import check_loading, check_manifests

    text_rule = None if args.no_text else rule
    results = check_manifests(manifests, text_rule, args.on_the_fly_feats, args.num_jobs)
    if args.read_data:
        check_loading(results, args.num_jobs, with_text=not args.no_text)
    for manifest in manifests:
        if not manifest.lhotse_opens_it():
            print(
                f"Note: {manifest.path} has blank lines, is not plain UTF-8 or is not what its"
                " extension says, so lhotse will refuse it. It reads the copy that"
                " --write-clean makes.",
                file=sys.stderr,
            )
    assumed = {key: getattr(args, key) for key in ("bpe_model", "loss", "read_data", "no_text")}
    try:
        if args.write_clean:
            _write_clean(results)
    finally:  # a copy that cannot be written must not cost the report
        report = as_json(results, {**assumed, "subsampling": rule.subsampling})
        show(json.dumps(report, indent=2) if args.json else as_text(report))
    return 1 if report["errors"] else 0


def _write_clean(results: list[Checked]) -> None:
    taken = {Path(result.manifest.path).resolve() for result in results}
    for result in results:
        path, target = result.manifest.path, result.manifest.clean_path
        if target.resolve() in taken:
            raise InputError(f"the copy of {path} would replace {target}; check {path} alone.")
        if len(result.dropped_durations()) == result.num_cuts:
            raise InputError(f"every cut in {path} has an error, so no copy was written.")
        taken.add(target.resolve())
    for result in results:
        result.manifest.write_clean(result.dropped())
        result.cleaned = result.manifest.clean_path
