"""A run that finishes has had the training that was asked for."""

import pytest
import torch

from .rig import Eden, at, nan_weight


def files(run):
    paths = sorted(run.exp_dir.glob("epoch-*.pt"))
    saved = [torch.load(path, weights_only=False) for path in paths]
    return [(c["cur_epoch"], c["batch_idx_train"], c["scheduler"]["epoch"]) for c in saved]


def twice(run):
    return run.count + 1 in (31, 45) and nan_weight(run)


@pytest.mark.parametrize("fault", [at(31, nan_weight), at(32, nan_weight), twice])
def test_every_epoch_file_is_there_at_its_step(rig, fault):
    run, epochs = rig(scheduler=Eden), {}

    def before(run):
        fault(run)
        epochs[run.params["batch_idx_train"]] = run.scheduler.epoch

    run.train_epochs(4, 10, before)
    assert files(run) == [(n, 10 * n, n - 1) for n in (1, 2, 3, 4)]
    assert epochs == {step: step // 10 for step in range(40)}  # Eden goes through them again
    assert run.guard.state_dict()["progress"]["updates"] == 40
    assert run.status()["steps_made_up"] == run.status()["steps_lost"] >= 15


def test_a_run_that_starts_from_a_rewritten_file_owes_nothing(rig):
    first = rig(scheduler=Eden)
    first.train_epochs(4, 10, at(31, nan_weight))
    saved = torch.load(first.exp_dir / "epoch-2.pt", weights_only=False)
    second = rig(first.exp_dir, scheduler=Eden, checkpoint={**saved, "count": 0})
    second.params["cur_epoch"] = 3
    second.train_epochs(4, 10)
    assert (second.count, second.params["batch_idx_train"]) == (20, 40)


@pytest.mark.parametrize("off", [False, True])
def test_what_cannot_be_made_up_is_said_to_be_owed(rig, caplog, off):
    caplog.set_level("INFO")
    run = rig(make_up=not off)
    run.train_epochs(3, 10, at(14, nan_weight), loader=None if off else lambda: iter(range(10)))
    assert (run.count, run.status()["steps_owed"]) == (30, 6)
    assert "6 are still owed" in caplog.text
