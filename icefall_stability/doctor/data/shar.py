"""Find the files of lhotse's Shar format, where a cut's data lies in tars beside its manifest."""

from __future__ import annotations

import glob
import re
from pathlib import Path

_SHARD = re.compile(r"cuts((?:\.[^.]+)?)\.jsonl(?:\.gz)?")


def shards_in(folder: str) -> list[str]:
    """The manifests of a Shar folder. Empty for any other folder."""
    return [
        str(path) for path in sorted(Path(folder).glob("cuts.*")) if _SHARD.fullmatch(path.name)
    ]


def shar_fields(manifest: str) -> dict[str, list[str]]:
    """One shard as ``CutSet.from_shar`` takes it. Empty if no tar belongs to the manifest."""
    path = Path(manifest)
    shard = _SHARD.fullmatch(path.name)
    if not shard:
        return {}
    number = shard[1]
    # A manifest without a number may lie in any folder: only Shar's own names count beside it.
    patterns = (
        ("*{}.tar", "*{}.jsonl", "*{}.jsonl.gz") if number else ("recording.tar", "features.tar")
    )
    files = [f for p in patterns for f in path.parent.glob(p.format(glob.escape(number)))]
    if not any(file.suffix == ".tar" for file in files):
        return {}
    fields = {file.name.partition(".")[0]: [str(file)] for file in files if file.name[0] != "."}
    return {**fields, "cuts": [manifest]}
