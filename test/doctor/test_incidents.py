"""Pre-emption, hangs, dead devices and a guard that only watches."""

import json
import math
import subprocess
import sys

import pytest

from ..recipe.helpers import ENV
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


@pytest.mark.parametrize("kind, expected", [("signal", []), ("skip", ["non_finite_validation"])])
def test_a_validation_that_a_signal_cut_short_is_no_bad_cut(doctor, tmp_path, kind, expected):
    cut_short = {899: "Epoch 1, validation: loss=nan, over nan frames. "}
    log = make_log(steps=900, done=False, rank=0, valid=learning, after=cut_short)
    (tmp_path / "log-train-0").write_text(log)
    (tmp_path / "log-train-1").write_text(told(kind, 899, rank=1))
    assert [kind for kind in kinds(doctor(tmp_path)) if kind != "incidents"] == expected


def test_the_rate_that_the_guard_has_settled_on_is_advised(doctor, tmp_path):
    (tmp_path / "log-train").write_text(make_log(steps=900))
    (tmp_path / "stability").mkdir()
    every = {"version": 1, "kind": "rate_cut", "time": "2100-01-01 00:00:00"}
    cuts = [
        {**every, "step": step, "base_lr_before": lr, "base_lr": lr / 4}
        for step, lr in ((200, 0.04), (400, 0.01))
    ]
    (tmp_path / "stability" / "incidents.jsonl").write_text("\n".join(map(json.dumps, cuts)))
    (finding,) = (f for f in doctor(tmp_path)["findings"] if f["kind"] == "rate_cut")
    assert "from 0.04 to 0.0025" in finding["message"] and "0.0025" in finding["advice"]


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


@pytest.mark.parametrize("kind", ["hang", "fatal_batch", "harmful_data", "would"])
def test_warnings(doctor, kind):
    report = doctor(told(kind, 400))
    assert (report["status"], kinds(report)) == ("healthy", [kind])


def test_a_guard_that_only_watches_leaves_a_dead_model_dead(doctor):
    log = told("would", 500, loss=lambda step: learning(step) if step < 500 else math.nan)
    assert kinds(doctor(log)) == ["dead_model", "would"]


def test_a_hang_of_a_rank_that_logs_no_batches_can_pass(doctor, tmp_path):
    (tmp_path / "log-train-0").write_text(make_log(steps=900, done=False, rank=0))
    for time, status in [("00:05:00", "healthy"), ("00:20:00", "failed")]:
        said = f"2024-01-01 {time},000 WARNING [log.py:1] (1/2) Stability guard: hang at step 9: ."
        (tmp_path / "log-train-1").write_text(make_log(steps=0, done=False, rank=1) + said)
        assert doctor(tmp_path)["status"] == status


def test_a_dead_device_is_not_taken_for_an_abort(doctor, tmp_path):
    (tmp_path / "stability").mkdir()
    incident = {"version": 1, "time": "2024-01-01 00:00:00", "kind": "dead_device", "step": 9}
    (tmp_path / "stability" / "incidents.jsonl").write_text(json.dumps({**incident, "message": ""}))
    (tmp_path / "stability" / "status.json").write_text('{"version": 1, "state": "stopped"}')
    assert kinds(doctor(tmp_path)) == ["dead_device"]


SCRIPT = """
import logging, signal, sys, time, torch
from icefall_stability import Guard, GuardConfig
from test.guard.rig import Net, ctc, make_batch

exp_dir, start = sys.argv[1:]
form = "%(asctime)s %(levelname)s [train.py:%(lineno)d] %(message)s"
logging.basicConfig(filename=f"{exp_dir}/log-train-{start}", format=form, level=logging.INFO)
params = dict(base_lr=0.01, batch_idx_train=0, start_batch=0, start_epoch=1, num_epochs=1)
logging.info("Training started")
logging.info(params)
model = Net()
optimizer, config = torch.optim.Adam(model.parameters(), 0.01), GuardConfig(hang_timeout=0.5)
guard = Guard(model, optimizer, exp_dir=exp_dir, params=params, config=config)
guard.resume_unfinished()
params["cur_epoch"] = 1
for n, batch in enumerate(guard.batches([make_batch(n) for n in range(60)])):
    params["batch_idx_train"] += 1
    loss = f"loss[loss={guard.step(batch, ctc).loss:.4g}, ]"
    if n % 5 == 0:
        logging.info(f"Epoch 1, batch {n}, {loss}, tot_{loss}, lr: 1.00e-02")
    if (start, n) == ("1", 12):
        time.sleep(2)
    if (start, n) == ("1", 32):
        signal.raise_signal(signal.SIGTERM)
"""


def test_a_real_run_hangs_a_while_is_preempted_and_goes_on(doctor, tmp_path):
    def start(number):
        command = [sys.executable, "-c", SCRIPT, str(tmp_path), number]
        return subprocess.run(command, env=ENV, timeout=120).returncode

    assert start("1") != 0
    for source in (tmp_path, tmp_path / "log-train-1"):
        report = doctor(source)
        assert (report["status"], report["preempted"]) == ("healthy", True)
        assert {"hang", "preempted"} <= set(kinds(report))
        assert report["last_good_checkpoint"] == str(tmp_path / "checkpoint-33.pt")
    assert start("2") == 0
    report = doctor(tmp_path)
    assert (report["status"], report["preempted"], report["finished"]) == ("healthy", False, True)
    assert report["last_batch"]["step"] > 50 and kinds(report)[0] == "hang"
    assert "earlier_failure" not in kinds(report)
