"""What can be wrong with a cut, and the remedy for each kind."""

from __future__ import annotations

import traceback
from typing import NamedTuple

ERROR, WARNING = "error", "warning"

REMEDIES = {
    "broken_line": "Write the manifest again, or delete the line: lhotse raises when it gets here.",
    "invalid_cut": "Correct the field or drop the cut: lhotse validates every batch, and raises.",
    "cut_outside_data": "Truncate the cut to its data, or compute its features again.",
    "bad_duration": "Drop the cut, and look at the step that made it.",
    "no_data": "Attach a recording or compute features.",
    "no_supervision": (
        "Drop it: cuts.filter(lambda c: len(c.supervisions) > 0). For noise and other data"
        " without transcripts, give --no-text."
    ),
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
    "empty_text": (
        "If the text is kept elsewhere, give --text-field; for data without text, --no-text."
        " Otherwise drop it, unless it is meant to be silence: k2 asserts on a batch of only these."
    ),
    "custom_text": (
        "icefall's recipes read supervision.text, so copy the text there, unless yours reads this"
        " field. --text-field chooses the field that is checked."
    ),
    "unknown_tokens": (
        "The model learns to say <unk>, and its loss looks fine. Normalize the text as the tokens'"
        " own training text was, or make the tokens again from this text."
    ),
    "duration_limit": "--write-clean leaves it out, as you have asked.",
    "short_run": (
        "Such a model often outputs nothing. More epochs, a lower --max-duration or fewer GPUs"
        " give more steps. For little data, icefall's docs advise fine-tuning a pre-trained model."
    ),
    "duplicate_id": "Drop the copy or rename it: a cut is found, mixed and quarantined by its ID.",
    "feature_mismatch": "Compute all features with one extractor: these cannot share a batch.",
    "audio_mismatch": (
        "Give all cuts audio of one rate and one channel before computing features:"
        " cuts.resample(...), cut.to_mono(...)."
    ),
    "unreadable": (
        "Restore the file or compute the features again. Relative paths count from the folder"
        " that you run in."
    ),
    "non_finite": "Compute it again or drop it: one such cut turns the weights to NaN.",
    "silent": "Check the channel and the offset, or drop it.",
    "speaking_rate": "Listen to it: the transcript may belong to other audio, or be incomplete.",
    "duration_outlier": (
        "Split long cuts and drop tiny ones. --write-clean takes --min-cut-duration and"
        " --max-cut-duration."
    ),
    "unshuffled": (
        "For training, shuffle it once, as lhotse shuffles only within a buffer:"
        " gunzip -c IN | shuf | gzip > OUT. A dev or test set can stay as it is."
    ),
}


class Fault(NamedTuple):
    """An error breaks or poisons a run; a warning is worth a look."""

    kind: str
    severity: str
    message: str


def describe(error: Exception) -> str:
    """One of lhotse's errors on one line, without the manifest that it appends."""
    reason = " ".join(str(error).partition("[extra info]")[0].split())
    frames = traceback.extract_tb(error.__traceback__)
    return f"{type(error).__name__}: {reason[:300] or frames[-1].line}"  # many asserts say nothing


class Problem(NamedTuple):
    """A fault, and where it is."""

    cut_id: str | None
    """None for a fault of the file."""
    kind: str
    severity: str
    message: str
    file: str
    line: int | None
