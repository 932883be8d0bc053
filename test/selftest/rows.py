"""Rows that misbehave. Child processes import them from here."""

import os
import signal
import time

from icefall_stability.selftest.bench import expect


def fine(bench):
    return f"on {bench.device}"


def crashes(bench):
    os.write(2, b"last words\n")
    os.kill(os.getpid(), signal.SIGKILL)


def fails_on_rank_one(bench):
    if bench.ranks.rank == 0:
        time.sleep(600)
    expect(False, "It went wrong.")


def hangs(bench):
    time.sleep(600)
