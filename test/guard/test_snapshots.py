"""Snapshots that a thread writes, and an exp dir that comes and goes."""

import errno
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from icefall_stability import TrainingAborted
from icefall_stability.guard.recovery import snapshots
from icefall_stability.testing import NanWeight

from .rig import Eden, fingerprint


@pytest.fixture
def disk(monkeypatch):
    """Every snapshot counts as large. While this is cleared, none is written."""
    ready, write = threading.Event(), snapshots.write

    def when_ready(*args, **options):
        assert ready.wait(60)
        write(*args, **options)

    monkeypatch.setattr(snapshots, "_BACKGROUND_BYTES", 0)
    monkeypatch.setattr(snapshots, "write", when_ready)
    ready.set()
    yield ready
    ready.set()


def wait_for_the_writer():
    snapshots.Snapshots.wait(None)


def saved(exp_dir):
    files = exp_dir.glob("stability/snapshots/*.pt")
    return sorted(int(path.stem.split("-")[-1]) for path in files)


def test_training_goes_on_and_a_rollback_waits_for_the_file(rig, disk):
    run = rig(snapshot_every=5, max_snapshots=3, model_avg=True)
    run.train(14), wait_for_the_writer()
    disk.clear()
    run.step()
    then = run.fingerprint(), fingerprint(run.model_avg)
    run.model_avg.hidden.weight.data += 1
    assert all(step.applied for step in run.train(3))
    assert saved(run.exp_dir) == [0, 5, 10]  # none has made room yet

    threading.Timer(0.2, disk.set).start()
    assert run.step(faults=[NanWeight()]).rolled_back
    assert (run.fingerprint(), fingerprint(run.model_avg)) == then
    assert len(saved(run.exp_dir)) == 3 and saved(run.exp_dir)[-1] == 15


def test_a_write_that_fails_behind_the_step_is_told_and_not_lost(rig, disk, full_disk):
    told = []
    run = rig(snapshot_every=5, listeners=[told.append])
    run.train(4), wait_for_the_writer()
    with full_disk(bytes_left=100):
        run.step()
        wait_for_the_writer()
        run.step()
        then = run.fingerprint()
        assert [event.step for event in told if event.kind == "snapshot_failed"] == [6]
        run.train(2)
        assert run.step(faults=[NanWeight()]).rolled_back and run.fingerprint() == then
    assert saved(run.exp_dir) == [0] and not list(run.exp_dir.rglob("*.partial"))
    run.train(9), wait_for_the_writer()
    assert saved(run.exp_dir) == [0, 10, 15]


IN_MID_WRITE = """
import os, pathlib, sys, time, torch
from icefall_stability.guard.recovery import snapshots
from test.guard.rig import Rig

def slowly(content, file):
    file.write(b"")
    time.sleep(0.5 if content["batch_idx_train"] == 10 else 0)
    save(content, file)

snapshots._BACKGROUND_BYTES, save = 0, torch.save
torch.optim.SGD([torch.zeros(1)], 1)  # its slow imports, once for both
name = "exit" if (child := os.fork()) else "kill"
child and print(os.waitpid(child, 0)[1])
run = Rig(pathlib.Path(sys.argv[1], name), snapshot_every=5)
torch.save = slowly
run.train(10)
save(run.checkpoint(), run.exp_dir / "last")
child or os.kill(os.getpid(), 9)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_an_exit_waits_for_the_file_and_a_kill_leaves_the_older_ones(rig, tmp_path):
    command = [sys.executable, "-c", IN_MID_WRITE, str(tmp_path)]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.strip() == str(int(signal.SIGKILL)), done.stderr
    assert (saved(tmp_path / "exit"), saved(tmp_path / "kill")) == ([0, 5, 10], [0, 5])
    for name in ("exit", "kill"):
        checkpoint = torch.load(tmp_path / name / "last", weights_only=False)
        run = rig(tmp_path / name, snapshot_every=5, checkpoint=checkpoint)
        then = run.fingerprint()
        run.train(2)
        assert run.step(faults=[NanWeight()]).rolled_back and run.fingerprint() == then


def test_an_ordinary_step_does_not_look_at_the_disk(run, monkeypatch):
    run.train(51)
    looks, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **k: looks.append(str(path)) or stat(path, **k))
    run.train(30)
    assert not [path for path in looks if str(run.exp_dir) in path and "reference" not in path]


def test_snapshots_that_stay_unreadable_are_not_given_up(rig, monkeypatch):
    run = rig(snapshot_every=5)
    run.train(12)

    def evicted(*args, **options):
        raise OSError(errno.ESHUTDOWN, os.strerror(errno.ESHUTDOWN))

    monkeypatch.setattr(torch, "load", evicted)
    monkeypatch.setattr("icefall_stability.files.STORAGE_WAIT", 0.3)
    with pytest.raises(TrainingAborted, match="storage does not hand over"):
        run.step(faults=[NanWeight()])
    assert saved(run.exp_dir) == [0, 5, 10]


def test_a_finished_run_keeps_one_snapshot_and_never_goes_behind_it(rig):
    first = rig(scheduler=Eden)
    first.train_epochs(2, 40)
    assert saved(first.exp_dir) == [80]
    final = (first.exp_dir / "epoch-2.pt").read_bytes()
    second = rig(first.exp_dir, lr=100.0, scheduler=Eden, checkpoint=first.checkpoint())
    second.params["cur_epoch"] = 3
    second.train_epochs(3, 40)
    assert min(i["to_step"] for i in second.incidents("rollback")) == 80
    assert (first.exp_dir / "epoch-2.pt").read_bytes() == final and second.dev_loss() < 0.2


@pytest.mark.parametrize("last_fault", [[], [NanWeight()]])
def test_a_checkpoint_that_stands_in_for_a_snapshot_is_audited_first(run, last_fault):
    def save():
        torch.save(run.checkpoint(), run.exp_dir / f"checkpoint-{run.count}.pt")

    run.train(110)
    save()
    run.model.out.weight.data.neg_()
    run.step()
    save()
    for path in run.exp_dir.glob("stability/snapshots/*.pt"):
        path.unlink()
    while not run.step(faults=last_fault).rolled_back:
        assert run.count < 200
    assert run.params["batch_idx_train"] == 110 and run.dev_loss() < 0.05


def test_a_stale_file_handle_costs_no_snapshot(rig, monkeypatch):
    run = rig(snapshot_every=5)
    run.train(12)
    outages = {"load": 2, "listdir": 1}

    def stale_at_first(owner, name):
        real = getattr(owner, name)

        def call(*args, **options):
            if outages[name]:
                outages[name] -= 1
                raise OSError(errno.ESTALE, "Stale file handle")
            return real(*args, **options)

        monkeypatch.setattr(owner, name, call)

    stale_at_first(torch, "load"), stale_at_first(os, "listdir")
    assert run.step(faults=[NanWeight()]).rolled_back and run.params["batch_idx_train"] == 10
    assert not any(outages.values())
    run.train(5)
    assert saved(run.exp_dir) == [0, 5, 10, 15]
