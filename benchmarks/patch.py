"""How many of icefall's training scripts `patch` edits, and how well. Writes nothing there.

python -m benchmarks.patch ICEFALL_ROOT [--reasons]
"""

from __future__ import annotations

import argparse
import difflib
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from icefall_stability.patch.links import links_to
from icefall_stability.patch.neighbours import guard_parameters, imported_names, neighbours
from icefall_stability.patch.source import LEVELS, Patched, patch_source
from icefall_stability.patch.syntax import Refusal

BLOCK, SCALER, SAMPLER, PLAIN = GROUPS = (
    "with a grad-scale block",
    "with a scaler and no block",
    "data modules with DynamicBucketingSampler",
    "training scripts with no scaler",
)


@dataclass
class Row:
    name: str
    group: str
    before: str
    after: Patched
    refusal: str
    seconds: float

    @property
    def edited(self) -> bool:
        return self.after.code != self.before

    def has(self, level: str, words: str = "") -> bool:
        outcome = self.after.levels.get(level)
        return outcome is not None and any(words in what for what in outcome.done)


def group_of(code: str) -> str | None:
    if "cur_grad_scale < " in code:
        return BLOCK
    if "scaler.scale(" in code:
        return SCALER
    if "def train_one_epoch" in code:
        return PLAIN
    return SAMPLER if "train_sampler = DynamicBucketingSampler(" in code else None


def survey(root: Path) -> list[Row]:
    rows, edited = [], {}
    # A finetune.py may import its validation from the train.py beside it.
    for path in sorted(
        (root / "egs").rglob("*.py"), key=lambda p: (p.parent, p.stem != "train", p)
    ):
        code = "" if path.is_symlink() else path.read_text(encoding="utf-8")
        group = group_of(code)
        if not group:
            continue
        start, homes = time.process_time(), [path.resolve(), *links_to(path.resolve())]
        try:
            others = {p: edited.get(p, other) for p, other in neighbours(homes).items()}
            exported = imported_names(homes, others)
            after, refusal = patch_source(code, LEVELS, exported, guard_parameters(others)), ""
        except Refusal as reason:
            after, refusal = Patched(code, code.encode(), {}), str(reason)
        edited[path.resolve()] = after.code
        name = str(path.relative_to(root / "egs"))
        rows.append(Row(name, group, code, after, refusal, time.process_time() - start))
    return rows


def lint(code: str) -> Counter[str]:
    """Syntax errors, and undefined, unused and shadowed names, as ruff sees them."""
    command = [
        "ruff",
        "check",
        "--isolated",
        "--select",
        "F",
        "--output-format",
        "concise",
        "--quiet",
        "-",
    ]
    found = subprocess.run(
        [sys.executable, "-m", *command], input=code, text=True, capture_output=True
    )
    if found.stderr:
        raise RuntimeError(found.stderr)
    return Counter(re.sub(r"^\S+ |from line \d+", "", line) for line in found.stdout.splitlines())


def breaks_style(row: Row, tool: str) -> bool:
    """Whether black or isort, as icefall sets them up, would change the edit and not the script."""

    def formatted(code: str) -> str:
        module = import_module(tool)
        if tool == "black":
            return module.format_str(code, mode=module.Mode())
        return module.code(code, profile="black", known_first_party=["icefall"], src_paths=["egs"])

    return formatted(row.before) == row.before and formatted(row.after.code) != row.after.code


def has_new_lint(row: Row) -> bool:
    styles = (breaks_style(row, tool) for tool in ("black", "isort"))
    return bool(lint(row.after.code) - lint(row.before)) or any(styles)


def changed_lines(row: Row) -> int:
    diff = difflib.unified_diff(row.before.splitlines(), row.after.code.splitlines(), n=0)
    return sum(line[0] in "+-" for line in list(diff)[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a checkout of k2-fsa/icefall")
    parser.add_argument("--reasons", action="store_true", help="list what was left out, and why")
    args = parser.parse_args()
    rows = survey(args.root)
    print(
        "| Files | All | Edited | Helpers | Guard | Guarded validation | New lint | Median diff |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for group in GROUPS:
        members = [row for row in rows if row.group == group]
        edited = [row for row in members if row.edited]
        cells = [
            len(members),
            len(edited),
            sum(row.has("helpers") for row in edited),
            sum(row.has("guard") for row in edited),
            sum(row.has("guard", "validation") for row in edited),
            sum(map(has_new_lint, edited)),
            f"{statistics.median([changed_lines(row) for row in edited] or [0]):.0f} lines",
        ]
        print(f"| {group} | {' | '.join(map(str, cells))} |")
    seconds = [row.seconds for row in rows if row.group == BLOCK]
    print(f"\nMedian CPU time for a script with a block: {statistics.median(seconds):.2f} s")
    for row in rows if args.reasons else ():
        said = [row.refusal, *(o.left_out for o in row.after.levels.values())]
        said += [note for outcome in row.after.levels.values() for note in outcome.notes]
        for reason in filter(None, said):
            print(f"{row.group}: {row.name}: {reason.splitlines()[0]}")


if __name__ == "__main__":
    main()
