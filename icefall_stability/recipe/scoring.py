"""Error rates by kaldialign, and result files in the formats of icefall's ``decode.py``."""

from __future__ import annotations

from collections import Counter
from itertools import groupby
from pathlib import Path

import kaldialign

from .. import atomic_write

Results = dict[str, tuple[list[str], list[str]]]
"""For each cut, the reference and the hypothesis, as words or characters."""
_Pair = tuple[str, str]
"""A word of the reference and its word in the hypothesis. A missing one is empty."""


def error_rate(results: Results) -> tuple[float, str]:
    """The rate in percent, and the counts as icefall prints them.

    >>> error_rate({"a": (["GO", "ON"], ["GO"]), "b": (["NO", "NO"], ["NO", "NO"])})
    (25.0, '[1 / 4, 0 ins, 1 del, 0 sub ]')
    """
    pairs = _pairs(results)
    counts = {kind: sum(pairs[kind].values()) for kind in ("ins", "del", "sub")}
    errors, length = sum(counts.values()), sum(len(reference) for reference, _ in results.values())
    kinds = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    return round(100 * errors / max(length, 1), 2), f"[{errors} / {length}, {kinds} ]"


def write_results(folder: Path, name: str, results: Results) -> None:
    """Write ``recogs-<name>.txt``, ``errs-<name>.txt`` and ``wer-summary-<name>.txt``."""
    results, rate = dict(sorted(results.items())), error_rate(results)[0]
    files = {
        "recogs": [f"{cut}:\tref={ref}\n{cut}:\thyp={hyp}" for cut, (ref, hyp) in results.items()],
        "errs": [f"%WER = {rate:.2f}", *_error_details(results)],
        "wer-summary": ["settings\tWER", f"greedy_search\t{rate}"],
    }
    for kind, lines in files.items():
        with atomic_write(folder / f"{kind}-{name}.txt") as file:
            file.write("".join(f"{line}\n" for line in lines).encode())


def _error_details(results: Results) -> list[str]:
    pairs = _pairs(results)
    totals = {kind: sum(counts.values()) for kind, counts in pairs.items()}
    in_ref = Counter(word for reference, _ in results.values() for word in reference)
    in_hyp = Counter(word for _, hypothesis in results.values() for word in hypothesis)
    lines = [
        f"Errors: {totals['ins']} insertions, {totals['del']} deletions, {totals['sub']}"
        f" substitutions, over {sum(in_ref.values())} reference words ({totals['corr']} correct)",
        "",
        "PER-UTT DETAILS: corr or (ref->hyp)",
        *(f"{cut}:\t{_marked(*texts)}" for cut, texts in results.items()),
    ]
    for kind, heading in (
        ("sub", "SUBSTITUTIONS: count ref -> hyp"),
        ("del", "DELETIONS: count ref"),
        ("ins", "INSERTIONS: count hyp"),
    ):
        lines += ["", heading]
        for pair, count in pairs[kind].most_common():
            lines.append(f"{count}   {' -> '.join(filter(None, pair))}")

    correct = Counter({word: count for (word, _), count in pairs["corr"].items()})
    errors = Counter({w: in_ref[w] + in_hyp[w] - 2 * correct[w] for w in in_ref + in_hyp})
    lines += ["", "PER-WORD STATS: word  corr tot_errs count_in_ref count_in_hyp"]
    for word, count in errors.most_common():
        lines.append(f"{word}   {correct[word]} {count} {in_ref[word]} {in_hyp[word]}")
    return lines


def _marked(reference: list[str], hypothesis: list[str]) -> str:
    """
    >>> _marked("GO ON UP NOW".split(), "NO UP".split())
    '(GO ON->NO) UP (NOW->*)'
    """
    runs = []
    for is_correct, run in groupby(_align(reference, hypothesis), lambda pair: pair[0] == pair[1]):
        said, heard = (" ".join(filter(None, words)) or "*" for words in zip(*run))
        runs.append(said if is_correct else f"({said}->{heard})")
    return " ".join(runs)


def _pairs(results: Results) -> dict[str, Counter[_Pair]]:
    """How often each aligned pair of words occurs, by its kind."""
    pairs: dict[str, Counter[_Pair]] = {kind: Counter() for kind in ("corr", "ins", "del", "sub")}
    for reference, hypothesis in results.values():
        for said, heard in _align(reference, hypothesis):
            kind = "corr" if said == heard else "ins" if not said else "sub" if heard else "del"
            pairs[kind][said, heard] += 1
    return pairs


def _align(reference: list[str], hypothesis: list[str]) -> list[_Pair]:
    return kaldialign.align(reference, hypothesis, "")
