"""Pre-emption, hangs, dead devices and a guard that only watches."""

import json
import math

import pytest

from .logs import decaying, kinds, learning, make_log

SLURM = "slurmstepd: error: *** JOB 7 CANCELLED AT 2024 DUE TO PREEMPTION ***\n"
TORCHRUN = "Traceback (most recent call last):\nSignalException: Process 7 got signal: 15\n"


def told(kind, step, steps=900, **more):
    said = {step: f"Stability guard: {kind} at step {step}: something."}
    return make_log(steps=steps, done=False, after=said, **more)


@pytest.mark.parametrize("console", ["", SLURM, TORCHRUN, "Killed\n"])
def test_a_preempted_run_has_not_failed(doctor, console):
    report = doctor(told("preempted", 899) + console)
    assert (report["status"], report["preempted"], report["finished"]) == ("healthy", True, False)
    assert "preempted" in kinds(report) and not report["flags"]


def test_the_status_file_alone_tells_of_a_preemption(doctor, tmp_path):
    (tmp_path / "slurm.out").write_text(make_log(steps=900, done=False) + SLURM)
    assert doctor(tmp_path)["status"] == "failed"
    (tmp_path / "stability").mkdir()
    status = {"version": 1, "state": "preempted", "step": 900, "verdict": "Told to stop."}
    (tmp_path / "stability" / "status.json").write_text(json.dumps(status))
    assert doctor(tmp_path)["status"] == "healthy"


def test_a_preemption_excuses_nothing_else(doctor):
    full = "OSError: [Errno 28] No space left on device\n"
    assert kinds(doctor(told("preempted", 899) + full))[0] == "disk_full"
    assert doctor(told("preempted", 10_999, 11_000, loss=decaying))["status"] == "degrading"
    again = make_log(steps=1500, first_step=900, start_batch=900, day=2, done=False)
    report = doctor(told("preempted", 899) + SLURM + again + "Killed\n")
    assert "earlier_failure" not in kinds(report)
    assert (report["status"], report["preempted"]) == ("failed", False)


@pytest.mark.parametrize("kind", ["hang", "dead_device"])
def test_it_fails_the_run_only_if_no_training_follows(doctor, kind):
    report = doctor(told(kind, 899) + "Killed\n")
    assert (report["status"], kinds(report)) == ("failed", [kind])
    assert "--base-lr" not in report["flags"]
    again = make_log(steps=1500, first_step=900, start_batch=900, day=2)
    report = doctor(told(kind, 899) + again)
    assert (report["status"], kinds(report)) == ("healthy", [kind, "earlier_failure"])


@pytest.mark.parametrize("kind", ["hang", "fatal_batch", "would"])
def test_warnings(doctor, kind):
    report = doctor(told(kind, 400))
    assert (report["status"], kinds(report)) == ("healthy", [kind])


def test_a_guard_that_only_watches_leaves_a_dead_model_dead(doctor):
    log = told("would", 500, loss=lambda step: learning(step) if step < 500 else math.nan)
    assert kinds(doctor(log)) == ["dead_model", "would"]
