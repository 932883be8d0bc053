"""The skips that each lane allows, by their reasons. Any other fails the lane."""

import os
import re
import sys

_OUTSIDE_MATERIAL = [
    "set ICEFALL_ROOT to ",
    "set ZIPVOICE_ROOT to ",
    "no real speech and logs at ",
    "needs chromium on PATH",
    "needs lhotse 2$",
]
_OF_OTHER_LANES = ["could not import 'k2'", "could not import 'zipformer'"]
"""A module that skips as a whole does so before the lane's own tests are selected."""
_NOT_LINUX = ["forks$", "RLIMIT_AS", "glibc", "by fork", "could not import 'espeakng_loader'"]

ALLOWED = {
    "main": [*_OUTSIDE_MATERIAL, *_OF_OTHER_LANES, *(_NOT_LINUX * (sys.platform != "linux"))],
    "k2": [
        *_OUTSIDE_MATERIAL,
        "could not import 'zipformer'",
        "this torch has no GradScaler for the CPU",
        "needs torch 2",
        r"torch 1\.13\S* cannot simulate a device",
    ],
    "zipformer": [*_OUTSIDE_MATERIAL, "could not import 'k2'"],
    "slurm": ["SLURM cannot run: "],
}


def unexpected(skipped_reports):
    """The reasons that the lane in ``TEST_LANE`` does not allow. Outside a lane there are none."""
    allowed = ALLOWED.get(os.environ.get("TEST_LANE"), [""])
    reasons = {report.longrepr[2] for report in skipped_reports}
    return sorted(r for r in reasons if not any(re.search(pattern, r) for pattern in allowed))
