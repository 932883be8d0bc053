"""The batch script of docs/cluster.md, under a real SLURM."""

import json
import re
import sys
import time
from pathlib import Path

import pytest

from .conftest import wait_for
from .train import STEPS

pytestmark = pytest.mark.slurm

HERE = Path(__file__).parent
ACTIVE = ("PENDING", "RUNNING", "COMPLETING", "REQUEUED", "PREEMPTED")
BOTH = pytest.mark.parametrize("launcher", ["spawn", "torchrun"])


def batch_script(launcher):
    page = (HERE.parents[1] / "docs" / "cluster.md").read_text()
    script = re.search(r"^#!/bin/bash\n.*?(?=^```)", page, re.M | re.S)[0]
    if launcher == "torchrun":
        start = re.search(r"`(srun torchrun .*?)`", page)[1].replace("node 4", "node 2")
        script = script.replace("srun ./zipformer/train.py", start)
    script = re.sub(r'"mail .*?"', "\"sh -c 'sleep 1; cat >> alerts'\"", script)
    return re.sub(r" --gres=\S+", "", script)


class Job:
    def __init__(self, slurm, folder, launcher, fault, *flags):
        self.slurm, self.folder = slurm, folder
        train = folder / "zipformer" / "train.py"
        train.parent.mkdir()
        train.write_text(f"#!{sys.executable}\n{(HERE / 'train.py').read_text()}")
        train.chmod(0o755)
        (folder / "fault").write_text(fault)
        (folder / "job.sh").write_text(batch_script(launcher))
        self.id = slurm("sbatch", "--parsable", *flags, "job.sh", cwd=folder)

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    def steps(self):
        return list(map(int, self.lines("steps")))

    def alerts(self):
        return [json.loads(line)["kind"] for line in self.lines("alerts")]

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.slurm("scontrol", "show", "job", self.id))[1]

    def end(self):
        """Its last state, and how often it was requeued."""

        def has_ended():
            state = self.field("JobState")
            if state == "PENDING":  # SLURM holds a requeued job back for a while
                time.sleep(2)  # it refuses the credential of one that starts at once
                self.slurm(
                    "scontrol", "update", f"JobId={self.id}", "StartTime=now", "TimeLimit=60"
                )
            return state not in ACTIVE

        wait_for(has_ended, 600)
        return self.field("JobState"), int(self.field("Restarts"))


@pytest.fixture
def submit(slurm, tmp_path):
    jobs = []

    def submit(*about):
        jobs.append(Job(slurm, tmp_path, *about))
        wait_for(lambda: len(jobs[0].steps()) >= 5)
        return jobs[0]

    yield submit
    for job in jobs:
        print(*job.lines(f"slurm-{job.id}.out"), sep="\n")
        slurm("scancel", "--signal=KILL", "--full", job.id)
        slurm("scancel", job.id)
        job.end()


@BOTH
def test_the_time_limit_costs_no_step(submit, launcher):
    job = submit(launcher, "slow", "--time=6")
    job.slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=3")
    assert job.end() == ("COMPLETED", 1)
    assert job.steps() == list(range(1, STEPS + 1)) and job.alerts() == ["verdict"]


def test_pre_emption_costs_no_step(submit):
    job = submit("spawn", "slow")
    job.slurm("sbatch", "--partition=high", "--exclusive", "--output=/dev/null", "--wrap", "true")
    assert job.end() == ("COMPLETED", 1)
    assert job.steps() == list(range(1, STEPS + 1))


@BOTH
def test_a_cancelled_job_saves_and_stays_cancelled(submit, launcher):
    job = submit(launcher, "slow")
    job.slurm("scancel", job.id)
    assert job.end() == ("CANCELLED", 0)
    assert (job.folder / f"zipformer/exp/checkpoint-{job.steps()[-1]}.pt").exists()


@pytest.mark.parametrize(("launcher", "fault"), [("torchrun", "hangs"), ("spawn", "holds the GIL")])
def test_a_hang_is_told_and_requeued(submit, launcher, fault):
    job = submit(launcher, fault)
    assert job.end() == ("COMPLETED", 1)
    assert job.steps()[-1] == STEPS and job.alerts()[-1] == "verdict" and "hang" in job.alerts()


def test_a_job_that_hangs_every_time_gives_up(submit):
    job = submit("spawn", "hangs every time")
    assert job.end() == ("FAILED", 3)  # once from the start, and three times from the snapshot
    assert any("no further requeue" in line for line in job.lines(f"slurm-{job.id}.out"))


@pytest.mark.parametrize(("launcher", "fault"), [("torchrun", "stops"), ("spawn", "raises")])
def test_a_run_that_has_stopped_is_not_requeued(submit, launcher, fault):
    job = submit(launcher, fault)
    assert job.end() == ("FAILED", 0)
    assert fault == "raises" or "abort" in job.alerts()
