"""Name the cuts in lhotse manifests that would hurt a run, each with its remedy.

  icefall-stability check-data data/fbank/cuts_train.jsonl.gz --bpe-model data/lang/bpe.model

Exits with 0 if there are at most warnings, 1 if there are errors, and 2 on unusable input.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from ..doctor.alignment import DEFAULT_FRAME_SHIFT, LOSSES, Alignable
from ..doctor.data.manifest import open_manifests
from ..doctor.data.report import as_json, as_text
from ..doctor.data.steps import Steps, count_steps
from ..doctor.data.transcripts import TextCheck
from ..doctor.data.vocabulary import Vocabulary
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
    add("--text-field", metavar="NAME", help="the custom field with the text, such as texts.1")
    tokens = parser.add_mutually_exclusive_group().add_argument
    tokens("--bpe-model", metavar="M", help="a SentencePiece model (default: any characters)")
    tokens("--tokens", metavar="FILE", help="a tokens.txt of characters or BPE pieces")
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
    add("--min-cut-duration", type=float, default=0.0, metavar="S", help="shorter cuts are errors")
    add("--max-cut-duration", type=float, default=math.inf, metavar="S", help="and so are longer")
    add("--json", action="store_true", help="print every problem as JSON")
    add = parser.add_argument_group("to count a run's steps, as given to train.py").add_argument
    add("--max-duration", type=float, metavar="S", help="seconds in a batch")
    add("--world-size", type=int, metavar="N", help="default: 1")
    add("--num-epochs", type=int, metavar="N", help="default: 30")


def run(args: argparse.Namespace) -> int:
    _check_numbers(args)
    text_check = _text_check(args)
    manifests = open_manifests(args.cuts)
    if args.write_clean and (shard := next((m.path for m in manifests if m.shar), None)):
        raise InputError(
            f"{shard} is a Shar shard, whose lines must stay in step with its tars. Leave out"
            " --write-clean, and filter the cuts that --json names."
        )
    # Only now, so that unusable input is refused without the seconds and memory that torch takes.
    from ..doctor.data.check import check_loading, check_manifests

    wanted = None if args.no_text else text_check
    results = check_manifests(manifests, wanted, args.on_the_fly_feats, args.num_jobs)
    for result in results:
        result.limit_durations(args.min_cut_duration, args.max_cut_duration)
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
    steps = _steps(args, results) if args.max_duration else None
    flags = ("bpe_model", "tokens", "text_field", "loss", "read_data", "no_text")
    assumed = {flag: getattr(args, flag) for flag in flags}
    try:
        if args.write_clean:
            _write_clean(results)
    finally:  # a copy that cannot be written must not cost the report
        report = as_json(results, {**assumed, "subsampling": text_check.rule.subsampling}, steps)
        show(json.dumps(report, indent=2) if args.json else as_text(report))
    return 1 if report["errors"] else 0


def _check_numbers(args: argparse.Namespace) -> None:
    for name in ("num_jobs", "max_duration", "world_size", "num_epochs"):
        value = getattr(args, name)
        if value is not None and not 0 < value < 1e9:
            raise InputError(f"--{name.replace('_', '-')} is {value}; give a usual number above 0.")
    if (args.world_size or args.num_epochs) and not args.max_duration:
        raise InputError("to count the steps, give --max-duration too.")
    if not 0 <= args.min_cut_duration < args.max_cut_duration:
        raise InputError("--min-cut-duration must be at least 0, and under --max-cut-duration.")


def _text_check(args: argparse.Namespace) -> TextCheck:
    vocabulary = tokenizer = None
    if args.bpe_model is not None:
        vocabulary = Vocabulary.from_bpe_model(args.bpe_model)
        tokenizer = vocabulary.bpe
    elif args.tokens is not None:
        vocabulary = Vocabulary.from_tokens(args.tokens)
        tokenizer = vocabulary.split
    rule = Alignable(
        tokenizer, loss=args.loss, subsampling=args.subsampling, frame_shift=args.frame_shift
    )
    return TextCheck(rule, vocabulary, args.text_field and args.text_field.removeprefix("custom."))


def _steps(args: argparse.Namespace, results: list[Checked]) -> Steps:
    """Of a run on all these manifests together. A run that is too short becomes a problem."""
    durations = (seconds for result in results for seconds in result.kept_durations())
    world_size, num_epochs = args.world_size or 1, args.num_epochs or 30
    steps = count_steps(durations, args.max_duration, world_size, num_epochs, args.subsampling)
    if fault := steps.fault():
        results[0].add(None, fault, None)
    return steps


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
