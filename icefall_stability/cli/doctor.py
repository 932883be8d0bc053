"""Say whether a run is healthy, when its trouble began, why, and how to go on.

  icefall-stability doctor zipformer/exp
  icefall-stability doctor slurm-1234.out --html report.html
  tail -n 5000 nohup.out | icefall-stability doctor -

Exits with 0 for healthy or unknown, 1 for degrading or failed, and 2 on unusable input.
"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from ..doctor.logs.diagnosis import Diagnosis, diagnose
from ..doctor.logs.inputs import read_run
from ..doctor.logs.text_report import as_text
from ..doctor.terminal import show
from ..err import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        default=["-"],
        metavar="LOG_OR_EXP_DIR",
        help="an exp dir, or the logs or console captures of one run (default: -, standard input)",
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")


def run(args: argparse.Namespace) -> int:
    diagnosis = diagnose(read_run(args.paths))
    try:
        show(json.dumps(diagnosis.as_json(), indent=2) if args.json else as_text(diagnosis))
    finally:  # `doctor --html page.html | head` must not cost the page
        if args.html:
            _write_page(diagnosis, args.html, ", ".join(args.paths))
            print(f"Wrote {args.html}", file=sys.stderr)
    return 1 if diagnosis.in_trouble else 0


def _write_page(diagnosis: Diagnosis, target: Path, source: str) -> None:
    from ..doctor.logs.html_report import as_html  # matplotlib takes a second to import

    try:
        # `doctor --html log/log-train-*` puts a log here.
        if (
            target.suffix.lower() not in (".html", ".htm")
            and target.is_file()
            and target.stat().st_size
        ):
            raise InputError(f"--html would overwrite {target}; name a file that ends in .html.")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(as_html(diagnosis, source), encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}.") from None
