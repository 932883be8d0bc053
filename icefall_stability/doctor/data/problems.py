"""What can be wrong with a cut, and the remedy for each kind."""

from __future__ import annotations

from typing import NamedTuple

ERROR, WARNING = "error", "warning"

REMEDIES = {
    "broken_line": "Write the manifest again, or delete the line: lhotse raises when it gets here.",
    "bad_duration": "Drop the cut, and look at the step that made it.",
    "no_data": "Attach a recording or compute features.",
    "no_supervision": "Drop it: cuts.filter(lambda c: len(c.supervisions) > 0).",
    "several_supervisions": (
        "Make one cut of each: cuts.trim_to_supervisions(keep_overlapping=False)."
    ),
    "supervision_outside_cut": (
        "Trim it before making cuts (lhotse.fix_manifests), or cut again with"
        " keep_excessive_supervisions=False."
    ),
    "unalignable": (
        "Its loss is infinite. Correct the transcript, or drop it:"
        " cuts.filter(icefall_stability.Alignable(...))."
    ),
    "empty_text": "Drop it unless it is meant to be silence: k2 asserts on a batch of only these.",
    "duplicate_id": "Drop the copy or rename it: lhotse asserts when both fall in one batch.",
    "feature_mismatch": "Compute all features with one extractor: these cannot share a batch.",
    "unreadable": (
        "Restore the file or compute the features again. Relative paths count from the folder"
        " that you run in."
    ),
    "non_finite": "Compute it again or drop it: one such cut turns the weights to NaN.",
    "silent": "Check the channel and the offset, or drop it.",
    "speaking_rate": "Listen to it: the transcript may belong to other audio, or be incomplete.",
    "duration_outlier": "Split long cuts and drop tiny ones, or filter by duration in train.py.",
    "unshuffled": (
        "For training, shuffle it once, as lhotse shuffles only within a buffer:"
        " gunzip -c IN | shuf | gzip > OUT. A dev or test set can stay as it is."
    ),
}


class Problem(NamedTuple):
    """One fault. An error breaks or poisons a run; a warning is worth a look."""

    cut_id: str | None
    """None for a fault of the file."""
    kind: str
    severity: str
    message: str
    file: str
    line: int | None
