"""What the recipe's commands share. It imports no torch, so that ``--help`` is quick."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from .. import InputError


def add_work_dir(parser: argparse.ArgumentParser, exp_dir: bool = False) -> None:
    parser.add_argument(
        "--work-dir",
        type=Path,
        default=Path("work"),
        metavar="DIR",
        help="holds data/ and exp/ (default: %(default)s)",
    )
    if exp_dir:
        parser.add_argument(
            "--exp-dir", type=Path, metavar="DIR", help="of this run (default: <work-dir>/exp)"
        )


@contextmanager
def needing_extra() -> Iterator[None]:
    """Around the recipe's imports: say how to install what is missing."""
    try:
        import lilcom  # noqa: F401  (lhotse would ask for it only in mid-run)

        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"The recipe needs {error.name}. Install icefall_stability with its `demo` extra; in"
            " a checkout that is `pip install '.[demo]'`."
        ) from None
