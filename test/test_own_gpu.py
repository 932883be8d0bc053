"""The choice of a GPU for NCCL, with torch's answers about the machine made up."""

import pytest
import torch
import torch.distributed as dist

from icefall_stability.distributed import own_gpu


@pytest.mark.parametrize(
    ("local_rank", "current", "visible", "expected"),
    [("3", 0, 8, 3), ("3", 5, 8, 5), ("3", 0, 1, 0), (None, 2, 8, 2)],
    ids=["no set_device", "set_device wins", "one GPU a task", "mp.spawn"],
)
def test_own_gpu(monkeypatch, local_rank, current, visible, expected):
    assert own_gpu() is None
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    monkeypatch.setattr(torch.cuda, "current_device", lambda: current)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    if local_rank:
        monkeypatch.setenv("LOCAL_RANK", local_rank)
    assert own_gpu() == torch.device("cuda", expected)
