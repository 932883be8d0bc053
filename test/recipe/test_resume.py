"""SIGKILL, then the same command again, ends with the weights of a run that was left alone."""

import socket
import subprocess
import sys
import time

import pytest

from icefall_stability import StabilityError
from icefall_stability.checkpoint.folder import newest_first
from icefall_stability.recipe.train import train
from icefall_stability.testing import Kill, NanInput, NanWeight

from .helpers import COMMAND, ENV, QUICK, Interrupt, as_flags, log_of, same_weights

RUN = {**QUICK, "num_epochs": 3, "save_every_n": 4, "log_interval": 1, "base_lr": 0.1}
RUN.update(valid_interval=2, patience=1, return_to_best=True)

ON_SEPARATE_DISKS = """
import os, sys
from pathlib import Path
from icefall_stability.recipe.train import train
from icefall_stability.testing import Kill

work_dir, root = map(Path, sys.argv[1:])
kill = Kill(step=10, rank=1, marker=root / "killed")
train(work_dir, root / os.environ["RANK"], faults=[kill], **{settings})
"""


def kill_at(command, text):
    """SIGKILL the command alone, and not its children, once its log has shown the text."""
    with subprocess.Popen(command, env=ENV, stderr=subprocess.PIPE, text=True) as process:
        seen = any(text in line for line in process.stderr)
        process.kill()
    assert seen


def test_kills_in_a_step_and_in_a_save_with_workers_and_augmentation(work_dir, tmp_path):
    settings = {**RUN, "accumulate": 3}
    train(work_dir, tmp_path / "whole", **settings)
    assert "Returning to the weights" in log_of(tmp_path / "whole")

    flags = as_flags(
        {**settings, "num_workers": 2, "work_dir": work_dir, "exp_dir": tmp_path / "cut"}
    )
    for moment in ("Epoch 1, batch 7,", "epoch-2.pt"):
        kill_at([*COMMAND, "train", *flags], moment)
    assert not (tmp_path / "cut" / "epoch-3.pt").exists()
    subprocess.run([*COMMAND, "train", *flags], env=ENV, check=True, timeout=600)

    assert same_weights(tmp_path / "whole" / "epoch-3.pt", tmp_path / "cut" / "epoch-3.pt")
    assert log_of(tmp_path / "cut").count("Epoch 1, batch 0,") == 1


def test_stops_around_a_quarantine_and_a_rollback_and_a_damaged_checkpoint(work_dir, tmp_path):
    faults = [NanInput(cut_id="1-7-0005"), NanWeight(step=15)]
    train(work_dir, tmp_path / "whole", faults=faults, **RUN)
    for step in (3, 7, 11, 13, 15, 16, 18, 27):
        with pytest.raises(KeyboardInterrupt):
            train(work_dir, tmp_path / "cut", faults=[Interrupt(step), *faults], **RUN)
    _, newest = newest_first(tmp_path / "cut")[0]
    newest.write_bytes(newest.read_bytes()[:5000])
    train(work_dir, tmp_path / "cut", faults=faults, **RUN)
    assert same_weights(tmp_path / "whole" / "epoch-3.pt", tmp_path / "cut" / "epoch-3.pt")


def test_a_rank_killed_while_lost_steps_are_made_up(work_dir, tmp_path):
    settings = {**QUICK, "num_epochs": 3, "save_every_n": 2, "world_size": 2}
    fault, kill = NanWeight(step=9, rank=0), Kill(step=15, rank=1, marker=tmp_path / "killed")
    train(work_dir, tmp_path / "whole", faults=[fault], **settings)
    with pytest.raises(StabilityError, match="A rank died"):
        train(work_dir, tmp_path / "cut", faults=[fault, kill], **settings)
    assert "make up" in log_of(tmp_path / "cut") and not (tmp_path / "cut" / "epoch-2.pt").exists()
    train(work_dir, tmp_path / "cut", faults=[fault, kill], **settings)
    for name in ("epoch-1.pt", "epoch-2.pt", "epoch-3.pt"):
        assert same_weights(tmp_path / "whole" / name, tmp_path / "cut" / name)


def test_sigterm_to_the_parent_of_two_ranks_loses_no_step(work_dir, tmp_path):
    settings = {**RUN, "world_size": 2, "save_every_n": 1000}
    train(work_dir, tmp_path / "whole", **settings)
    flags = as_flags({**settings, "work_dir": work_dir, "exp_dir": tmp_path / "cut"})
    command = [*COMMAND, "train", *flags]
    with subprocess.Popen(command, env=ENV, stderr=subprocess.PIPE, text=True) as process:
        assert any("Epoch 2, batch 1," in line for line in process.stderr)
        process.terminate()
        assert "was stopped by SIGTERM" in process.stderr.read() and process.wait() == 143
    train(work_dir, tmp_path / "cut", **settings)
    assert same_weights(tmp_path / "whole" / "epoch-3.pt", tmp_path / "cut" / "epoch-3.pt")
    assert log_of(tmp_path / "cut").count("Epoch 2, batch 1,") == 2  # once on each rank


def test_a_run_that_is_extended_equals_a_long_one(work_dir, tmp_path):
    train(work_dir, tmp_path / "whole", **QUICK, num_epochs=2)
    for epochs in (1, 2):
        train(work_dir, tmp_path / "cut", **QUICK, num_epochs=epochs)
    assert same_weights(tmp_path / "whole" / "epoch-2.pt", tmp_path / "cut" / "epoch-2.pt")


def test_two_ranks_agree_under_spawn_and_torchrun_whatever_is_killed(work_dir, tmp_path):
    flags = as_flags({**RUN, "world_size": 2, "work_dir": work_dir, "exp_dir": tmp_path / "spawn"})
    kill_at([*COMMAND, "train", *flags], "Epoch 1, batch 5,")
    time.sleep(1)
    assert not (tmp_path / "spawn" / "epoch-3.pt").exists(), "orphaned ranks trained on"
    subprocess.run([*COMMAND, "train", *flags], env=ENV, check=True, timeout=600)

    script = tmp_path / "train.py"
    script.write_text(ON_SEPARATE_DISKS.format(settings=RUN))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--max-restarts=1", "--monitor-interval=0.1", f"--master-port={free_port()}"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [*torchrun, "--master-addr=127.0.0.1", script, work_dir, tmp_path]
    subprocess.run(command, env={**ENV, **loopback}, check=True, timeout=600)

    assert (tmp_path / "killed").exists()
    assert same_weights(tmp_path / "spawn" / "epoch-3.pt", tmp_path / "0" / "epoch-3.pt")
    assert not list((tmp_path / "1").rglob("*.pt"))
    assert log_of(tmp_path / "1").count("Epoch 1, batch 0,") == 1


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
