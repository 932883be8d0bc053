"""Checkpoints are whole and finite, or not there."""

import pytest
import torch
from torch import nn

from icefall_stability import (
    StabilityError,
    average_checkpoints,
    load_latest_checkpoint,
    save_checkpoint,
)
from icefall_stability.checkpoint.metadata import read_metadata


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64))


def save(folder, model, *names, **options):
    for name in names:
        assert save_checkpoint(folder / f"{name}.pt", model, params={"name": name}, **options)


def test_icefall_keys(tmp_path, model):
    optimizer = torch.optim.Adam(model.parameters())
    save_checkpoint(tmp_path / "epoch-1.pt", model, model, {"exp_dir": tmp_path, "n": 3}, optimizer)
    keys = {"model", "model_avg", "optimizer", "scheduler", "grad_scaler", "sampler", "exp_dir"}
    assert keys < set(load_latest_checkpoint(tmp_path))
    assert read_metadata(tmp_path / "epoch-1.pt")["n"] == 3


def test_the_latest_is_the_last_written_whatever_the_times(tmp_path, model):
    save(tmp_path, model, "checkpoint-900", "epoch-3", "checkpoint-40")
    (tmp_path / "epoch-3.pt").touch()
    assert load_latest_checkpoint(tmp_path)["name"] == "checkpoint-40"


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:9000], lambda b: b[:9000] + bytes(64) + b[9064:]],
    ids=["empty", "truncated", "zeroed inside"],
)
def test_a_damaged_one_gives_way(tmp_path, model, damage, caplog):
    save(tmp_path, model, "epoch-1", "epoch-2")
    (tmp_path / "epoch-2.pt").write_bytes(damage((tmp_path / "epoch-2.pt").read_bytes()))
    assert load_latest_checkpoint(tmp_path)["name"] == "epoch-1"
    assert "epoch-2.pt is damaged" in caplog.text
    (tmp_path / "epoch-1.pt").unlink()
    with pytest.raises(ValueError, match="Move them away"):
        load_latest_checkpoint(tmp_path)


@pytest.mark.parametrize("key", ["0.weight", "1.running_var"])
def test_non_finite_weights_are_not_saved_loaded_or_averaged(tmp_path, model, key):
    save(tmp_path, model, "epoch-1")
    model.state_dict()[key][0] = torch.inf
    with pytest.raises(StabilityError, match=key):
        save(tmp_path, model, "epoch-2")
    torch.save({"model": model.state_dict(), "save_order": 9}, tmp_path / "epoch-2.pt")
    assert load_latest_checkpoint(tmp_path)["name"] == "epoch-1"
    with pytest.raises(StabilityError, match="epoch-2.pt"):
        average_checkpoints(sorted(tmp_path.glob("*.pt")))


def test_a_full_disk_keeps_the_old_file(tmp_path, model, full_disk):
    save(tmp_path, model, "epoch-1")
    with full_disk(bytes_left=5000):
        assert not save_checkpoint(tmp_path / "epoch-1.pt", model)
        assert not save_checkpoint(tmp_path / "epoch-2.pt", model, keep_last_k=1)
    assert [path.name for path in tmp_path.iterdir()] == ["epoch-1.pt"]
    assert load_latest_checkpoint(tmp_path)["name"] == "epoch-1"


def test_pruning_stays_in_the_family(tmp_path, model):
    names = ["epoch-1", "checkpoint-5", "checkpoint-10", "checkpoint-100"]
    save(tmp_path, model, *names, keep_last_k=2)
    assert {path.stem for path in tmp_path.iterdir()} == set(names) - {"checkpoint-5"}


def test_peek_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save({"trap": Trap(), "step": 7}, tmp_path / "a.pt")
    assert read_metadata(tmp_path / "a.pt")["step"] == 7 and not (tmp_path / "sprung").exists()
