"""The doctor's verdicts along real logs, and its time and memory on a usual and a huge log.

python -m benchmarks.doctor LOGS_DIR [--gigabytes 1]
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from icefall_stability.doctor.logs.diagnosis import diagnose
from icefall_stability.doctor.logs.inputs import read_run

LINE_LOOP = "import sys\nfor line in open(sys.argv[1]): 'Epoch' in line"


def cost(*arguments):
    """CPU seconds and peak megabytes of one Python process."""
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        raise SystemExit(f"{arguments} exited with {process.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def compare(name, log):
    seconds, megabytes = cost("-m", "icefall_stability", "doctor", log)
    peer, _ = cost("-c", LINE_LOOP, log)
    print(
        f"{name}, {log.stat().st_size / 1e6:,.1f} MB: {seconds:.2f} CPU-s, {megabytes:.0f} MB;"
        f" {seconds / peer:.1f} times a bare loop over its lines"
    )


def replay(log, scratch):
    """Judge the log as it stood after each batch line, and print where the status changes."""
    lines = [line for line in log.read_text().splitlines(True) if "[scaling.py" not in line]
    changes, previous = [], None
    for end, line in enumerate(lines, 1):
        warns = "Grad scale is small" in line and not any("warns" in c for c in changes)
        if warns or ", batch " in line or end == len(lines):
            scratch.write_text("".join(lines[:end]))
            report = diagnose(read_run([str(scratch)])).as_json()
            step = (report["last_batch"] or {"step": 0})["step"]
            if report["status"] != previous:
                changes.append(f"{report['status']} from step {step:,}")
            if warns:
                changes.append(f"(icefall warns after {step:,})")
            previous = report["status"]
    print(f"{log.name}: {', '.join(changes)}")


def lengthen(log, target, size):
    """One endless run: the log's epochs again and again, numbered on."""
    text = log.read_text()
    begin, end = text.rindex("\n", 0, text.index("] Epoch ")) + 1, text.rindex("\n", 0, -1) + 1
    parts = re.split(r"(?<=Epoch )(\d+)", text[begin:end])
    epochs = [int(part) for part in parts[1::2]]
    with target.open("w") as file:
        file.write(text[:begin])
        for repeat in range(int(size / (end - begin)) + 1):
            parts[1::2] = [str(epoch + repeat * epochs[-1]) for epoch in epochs]
            file.write("".join(parts))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("logs_dir", type=Path, help="holds icefall logs named *.log")
    parser.add_argument("--gigabytes", type=float, default=1.0)
    args = parser.parse_args()
    logs = sorted(args.logs_dir.glob("*.log"))
    largest = max(logs, key=lambda log: log.stat().st_size)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder, "log")
        compare(largest.name, largest)
        lengthen(largest, scratch, args.gigabytes * 1e9)
        compare("the same, lengthened", scratch)
        for log in logs:
            replay(log, scratch)


if __name__ == "__main__":
    main()
