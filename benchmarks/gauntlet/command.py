"""Runs drawn from seeds, each judged against its unfaulted twin. Results are kept, so it resumes.

The guard's thresholds were tuned on seeds under 20,000. Report on others.
"""

import argparse
import functools
import json
import logging
import os
import runpy
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from .verdicts import is_as_good, is_cut_wrongly, is_silently_bad, is_touched, went_too_far

UNGUARDED = ["twin", "reordered", "stock"]


@functools.cache
def materials(work_dir):
    from .. import an4

    optim = Path(os.environ["ICEFALL_ROOT"], "egs/librispeech/ASR/zipformer/optim.py")
    return an4.load(work_dir), runpy.run_path(str(optim))["ScaledAdam"]


def use(checkout):
    """In a worker, before it imports the package."""
    sys.path[:0] = [checkout] if checkout else []


def run(work_dir, loop, seed):
    from .trial import Trial

    trial = Trial(seed, *materials(work_dir))
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    if loop in ("stock", "reordered") and not trial.fault:
        return None
    result = trial.run(
        guarded=loop not in UNGUARDED,
        faulty=loop not in ("twin", "reordered"),
        reordered=loop == "reordered",
    )
    return {**trial.describe(), **result}


def read(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return {row["seed"]: row for row in map(json.loads, lines)}


def report(folder, seeds, verbose):
    twins = read(folder / "twin.jsonl")
    endings = "As good as the twin | Stopped | Silently bad | Rate cut wrongly | Too far back"
    print(f"| Loop | Faults | {endings} | Healthy | Touched |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|--:|")
    for path in sorted(set(folder.glob("*.jsonl")) - {folder / "twin.jsonl"}):
        pairs = [
            (row, twins[seed])
            for seed, row in read(path).items()
            if seed in seeds and seed in twins
        ]
        faulty = [pair for pair in pairs if pair[0]["fault"]]
        healthy = [pair for pair in pairs if not pair[0]["fault"]]
        counts = [
            len(faulty),
            sum(is_as_good(*pair) for pair in faulty),
            sum(row["stopped"] for row, _ in faulty),
            sum(is_silently_bad(*pair) for pair in pairs),
            sum(is_cut_wrongly(row) for row, _ in pairs),
            sum(went_too_far(row) for row, _ in faulty),
            len(healthy),
            sum(is_touched(*pair) for pair in healthy),
        ]
        print(f"| {path.stem} | {' | '.join(map(str, counts))} |")
        for row, twin in pairs if path.stem == verbose else ():
            touched = not row["fault"] and is_touched(row, twin)
            if touched or is_cut_wrongly(row) or went_too_far(row) or not is_as_good(row, twin):
                shown = (f"{v:.3g}" if isinstance(v, float) else str(v) for v in row.values())
                print("   ", *shown, f"twin {twin['error']:.3g}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("an4", type=Path, help="AN4 in LibriSpeech's layout")
    parser.add_argument(
        "loops", nargs="*", default=[*UNGUARDED, "guard"], help="any other name is a guard too"
    )
    parser.add_argument("--seeds", type=int, nargs=2, default=[20300, 20600], help="from, until")
    parser.add_argument("--checkout", help="run the guard of another checkout")
    parser.add_argument("--work-dir", type=Path, default=Path("build/an4"), help="for features")
    parser.add_argument("--results", type=Path, default=Path("build/gauntlet"))
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--misses-of", help="list the runs of this loop that fall short")
    args = parser.parse_args()
    if "ICEFALL_ROOT" not in os.environ:
        parser.error("set ICEFALL_ROOT to a checkout of k2-fsa/icefall, for its ScaledAdam")
    from icefall_stability.recipe.prepare import prepare

    prepare(args.work_dir, args.an4, vocab_size=0, speed_perturb=False)
    args.results.mkdir(parents=True, exist_ok=True)
    seeds = range(*args.seeds)
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), use, (args.checkout,)) as pool:
        for loop in args.loops:
            path = args.results / f"{loop}.jsonl"
            left = sorted(set(seeds).difference(read(path)))
            for row in filter(None, pool.map(functools.partial(run, args.work_dir, loop), left)):
                with path.open("a") as file:
                    print(json.dumps(row), file=file)
    report(args.results, seeds, args.misses_of)
