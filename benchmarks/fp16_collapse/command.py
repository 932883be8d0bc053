"""icefall's own Zipformer collapses in half precision: stock, by icefall's advice, and guarded."""

import argparse
import json
import logging
import time
import warnings
from pathlib import Path

import torch

from . import report, speech
from .runs import CASES, Run, guarded, stock_then_advice

LOOPS = {"guarded": guarded, "stock": stock_then_advice}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.fp16_collapse", description=__doc__)
    parser.add_argument("an4", type=Path, help="AN4 in LibriSpeech's layout")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--loops", nargs="+", choices=LOOPS, default=list(LOOPS), help="stock includes the advice"
    )
    parser.add_argument(
        "--results",
        type=Path,
        default=Path("build/fp16_collapse/results.jsonl"),
        help="each run is added to this file, and those that it holds are not run again",
    )
    parser.add_argument("--chart", type=Path, default=Path("build/fp16_collapse/chart.png"))
    args = parser.parse_args()
    torch.set_num_threads(1)
    logging.basicConfig(level=logging.INFO, handlers=[logging.NullHandler()])
    warnings.simplefilter("ignore")

    train, test = speech.train_and_test(args.an4)
    args.results.parent.mkdir(parents=True, exist_ok=True)
    args.results.touch()

    def log_of(case, seed, loop="stock"):
        return args.results.with_name(f"{case}-{loop}-{seed}.log")

    done = {(row["loop"], row["seed"], row["case"]) for row in _read(args.results)}
    for loop in args.loops:
        for seed in args.seeds:
            for case in args.cases:
                if (loop, seed, case) not in done:
                    began = time.process_time()
                    results = LOOPS[loop](
                        Run(CASES[case], seed, train, test), log_of(case, seed, loop)
                    )
                    _append(args.results, case, seed, results)
                    spent = time.process_time() - began
                    print(f"{case}, {loop}, seed {seed}: {spent:.0f} s of CPU", flush=True)

    runs = report.by_case_and_loop(_read(args.results))
    report.print_table(runs)
    report.print_targets(runs)
    report.print_diagnoses(runs, log_of)
    report.draw(runs, args.chart)


def _read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def _append(path, case, seed, results):
    rows = [{"case": case, "loop": loop, "seed": seed, **found} for loop, found in results.items()]
    with path.open("a") as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows))
