"""Make the recipe's manifests, fbank features and tokens under <work-dir>/data.

  icefall-stability prepare --work-dir work --corpus-dir /data/LibriSpeech

--corpus-dir takes Kaldi data dirs, lhotse manifests or LibriSpeech's layout. Its parts are
told apart by names that start with train, dev or test; with none, some speech is held out.

With no corpus it speaks a small synthetic one. Running it again changes nothing. A corpus with
no train part is added to a prepared work dir, for `decode` to score with that dir's model.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from ..flags import add_flag
from ..recipe.corpus import DOWNLOADS, SYNTHETIC
from ..recipe.flags import add_work_dir, needing_extra


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_work_dir(parser)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--corpus-dir", type=Path, metavar="DIR", help="speech on your disk")
    source.add_argument(
        "--corpus", choices=(SYNTHETIC, *DOWNLOADS), help="all but the first are downloaded"
    )
    parser.add_argument(
        "--layout",
        choices=("librispeech", "thchs30"),
        help="of --corpus-dir or the synthetic corpus; thchs30 is Mandarin (default: librispeech)",
    )
    parser.add_argument(
        "--vocab-size",
        type=int,
        metavar="N",
        help="at most so many BPE pieces, or 0 for characters (default: fits the corpus)",
    )
    add_flag(
        parser,
        "--speed-perturb",
        "bool",
        help="add copies at 0.9 and 1.1 (default: for real speech)",
    )
    parser.add_argument(
        "--musan-dir", type=Path, metavar="DIR", help="a folder of noise to mix into training"
    )
    add_flag(
        parser, "--allow-commands", "bool", help="run the shell commands in a wav.scp or a manifest"
    )


def run(args: argparse.Namespace) -> int:
    with needing_extra():
        from ..recipe.prepare import prepare

    prepare(
        args.work_dir,
        args.corpus_dir or args.corpus,
        layout=args.layout,
        vocab_size=args.vocab_size,
        speed_perturb=args.speed_perturb,
        musan_dir=args.musan_dir,
        allow_commands=bool(args.allow_commands),
    )
    return 0
