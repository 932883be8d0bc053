"""The recipe's process group."""

import subprocess
import sys

from .helpers import ENV

JOB = """
import psutil, torch
from icefall_stability.recipe import ranks

def work():
    torch.optim.Adam(torch.nn.Linear(1, 1).parameters())
    print(psutil.Process().num_threads())

print(psutil.Process().num_threads())
ranks._run_in_group(work, torch.distributed.HashStore(), 0, 1)
print(psutil.Process().num_threads())
"""


def test_no_thread_of_the_group_is_left_to_abort_the_exit():
    env = {**ENV, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, "-c", JOB], env=env, timeout=120)
    before, during, after = map(int, output.split())
    assert before == after < during
