"""The two functions that patched scripts call."""

import copy
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from icefall_stability import guarded_scan, reduce_metrics


def make():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    return model, torch.optim.Adam(model.parameters())


@pytest.mark.parametrize("value", [1.0, float("nan")])
def test_a_scan_that_updates_is_undone_only_if_it_went_wrong(value):
    @guarded_scan(updates=True)
    def scan(model, optimizer):
        model(value * torch.rand(3, 2)).sum().backward()
        optimizer.step()

    model, optimizer = make()
    before = copy.deepcopy(model.state_dict())
    scan(model, optimizer=optimizer)
    same = all(torch.equal(before[name], t) for name, t in model.state_dict().items())
    assert same == (not optimizer.state) == (value != 1.0)


def test_running_out_of_memory_still_ends_the_scan():
    @guarded_scan()
    def scan(model, optimizer):
        torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match="allocate"):
        scan(*make())


class Metrics(dict):
    def reduce(self, device):
        totals = torch.tensor([float(self[key]) for key in sorted(self)], device=device)
        dist.all_reduce(totals)
        self.update(zip(sorted(self), totals.tolist()))


def one_rank(rank, store):
    dist.init_process_group(
        "gloo", f"file://{store}", rank=rank, world_size=2, timeout=timedelta(seconds=60)
    )

    @guarded_scan()
    def scan(model, optimizer):
        assert rank == 0, "a bad cut"
        model(torch.rand(3, 2)).sum().backward()

    model, optimizer = make()
    scan(nn.parallel.DistributedDataParallel(model), optimizer)
    metrics = Metrics(loss=3.0, frames=2.0) if rank == 0 else Metrics()
    reduce_metrics(metrics, model)
    assert metrics == {"loss": 3.0, "frames": 2.0}
    dist.barrier()
    dist.destroy_process_group()


def test_a_rank_with_bad_cuts_holds_up_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    program = (
        "import sys, torch; from test.patch.test_script_helpers import one_rank;"
        "torch.multiprocessing.start_processes(one_rank, sys.argv[1:], 2, start_method='fork')"
    )
    command = [sys.executable, "-c", program, str(tmp_path / "store")]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("stopped early, at AssertionError: a bad cut") == 1
