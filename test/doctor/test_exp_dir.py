import json
import math
import os
from pathlib import Path

import pytest
import torch

from icefall_stability.cli import main

from .logs import decaying, kinds, learning, make_log


@pytest.fixture
def exp(tmp_path):
    (tmp_path / "my exp" / "log").mkdir(parents=True)
    return tmp_path / "my exp"


def write(exp, day, log, rank=""):
    (exp / "log" / f"log-train-2024-01-0{day}-00-00-00{rank}").write_text(log)


def save(path, value=1.0, dtype=torch.float32, **more):
    model = torch.nn.Linear(3, 3).to(dtype)
    model.bias.data[1] = value
    torch.save({"model": model.state_dict(), "exp_dir": Path("exp"), **more}, path)


def record(exp, *incidents):
    (exp / "stability").mkdir(exist_ok=True)
    usual = {"version": 1, "time": "2024-01-01 01:00:00", "epoch": 1, "message": "why"}
    lines = [json.dumps({**usual, **incident}) + "\n" for incident in incidents]
    (exp / "stability" / "incidents.jsonl").write_text("".join(lines) + '{"version": 1, "ti')


def test_one_ranks_error_is_the_cause(doctor, exp):
    ending = "2024-01-01 03:00:00,000 INFO [train.py:9] ({}/2) Caught exception: {}\n"
    for rank, error in enumerate(["NCCL communicator was aborted", "CUDA out of memory."]):
        log = make_log(steps=900, rank=rank, seed=rank, done=False)
        write(exp, 1, log + ending.format(rank, error), f"-{rank}")
    assert kinds(doctor(exp)) == ["out_of_memory"]


@pytest.mark.parametrize("resume", [{"start_epoch": 4}, {"start_batch": 6000}])
def test_a_restart_from_before_the_trouble_is_healthy(doctor, exp, resume):
    failed = make_log(decaying, steps=11_000, done=False) + "grad_scale is too small, exiting\n"
    again = make_log(first_step=6000, steps=9000, day=2, **resume)
    write(exp, 1, failed)
    assert doctor(exp)["status"] == "failed"
    write(exp, 2, again)
    save(exp / "epoch-4.pt")
    save(exp / "epoch-5.pt")  # left over from the first start
    for report in (doctor(exp), doctor(failed + again)):
        assert (report["status"], kinds(report)) == ("healthy", ["earlier_failure"])
        assert abs(report["last_batch"]["step"] - 8950) < 150
    assert doctor(exp)["last_good_checkpoint"] == str(exp / "epoch-4.pt")


@pytest.mark.parametrize("epoch_size", [7, 45, 230])
def test_steps_stay_right_across_a_restart(doctor, exp, epoch_size):
    """A log does not show where an epoch ended, so the estimate alone would be far off."""
    step = 40 * epoch_size
    saved = {
        step + 2: f"Stability guard: preempted at step {step + 3}: Saved checkpoint-{step + 3}.pt"
    }
    write(exp, 1, make_log(steps=step + 3, epoch_size=epoch_size, after=saved, done=False))
    again = make_log(steps=step + 1, first_step=step, epoch_size=epoch_size, day=2, done=False)
    going_on = f"Stability guard: going_on at step {step + 3}: From exp/checkpoint-{step + 3}.pt"
    write(exp, 2, again.replace("Epoch", f"{going_on}\nINFO [train.py:1] Epoch", 1))
    assert doctor(exp)["last_batch"]["step"] == step + 3

    write(exp, 2, make_log(steps=step + 1, first_step=step, epoch_size=epoch_size, day=2))
    save(exp / "epoch-40.pt", batch_idx_train=step)
    assert doctor(exp)["last_batch"]["step"] == step


def test_a_log_that_begins_in_mid_run_takes_its_step_from_a_checkpoint(doctor, exp):
    write(exp, 1, make_log(first_step=4000, steps=5001, start_epoch=3, epoch_size=1000))
    save(exp / "epoch-5.pt", batch_idx_train=5000)
    assert doctor(exp)["last_batch"]["step"] == 5000


def test_the_record_outranks_the_words_of_the_log(doctor, exp):
    said = {6500: "Stability guard: rollback at step 6500: in other words"}
    write(exp, 1, make_log(after=said, steps=6900))
    record(exp, {"kind": "rollback", "step": 6500, "to_step": 5000})
    assert doctor(exp)["last_good_checkpoint"] == "exp/epoch-2.pt"


def test_a_second_stage_has_a_loss_of_its_own(doctor, exp):
    write(exp, 1, make_log(steps=4000, train_stage=1))
    write(exp, 2, make_log(lambda s: 3 * learning(s), first_step=4000, day=2, train_stage=2))
    assert kinds(doctor(exp)) == []


def test_decay_is_followed_across_a_restart(doctor, exp):
    write(exp, 1, make_log(decaying, steps=10_000, done=False))
    write(exp, 2, make_log(decaying, first_step=10_000, steps=10_400, day=2, start_epoch=6))
    assert kinds(doctor(exp)) == ["slow_decay"]


@pytest.mark.parametrize(
    "change, expected",
    [
        ({}, []),
        ({"lr": lambda step: 0.045}, ["rate_jump_on_resume"]),
        ({"lr": lambda step: 0.003}, ["rate_jump_on_resume"]),
        ({"base_lr": 0.02}, ["rate_ignored_on_resume"]),
        ({"base_lr": 0.02, "lr": lambda step: 0.0133}, []),
        ({"loss": lambda s: learning(s) * (2 if s < 4200 else 1)}, ["loss_jump_on_resume"]),
    ],
)
def test_jumps_on_resume(doctor, exp, change, expected):
    write(exp, 1, make_log(steps=4500, done=False))
    write(exp, 2, make_log(first_step=4000, steps=7000, day=2, start_epoch=3, **change))
    assert [kind for kind in kinds(doctor(exp)) if kind != "spikes"] == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_non_finite_weights_fail_a_run_whose_log_looks_well(doctor, exp, dtype, value):
    write(exp, 1, make_log(steps=4000))
    save(exp / "epoch-1.pt", torch.finfo(dtype).max, dtype)
    save(exp / "epoch-2.pt", value, dtype)
    report = doctor(exp)
    assert (report["status"], kinds(report)) == ("failed", ["non_finite_checkpoint"])
    assert "model.bias" in report["findings"][0]["message"]
    assert report["flags"] == ["--start-epoch", "2"]


@pytest.mark.parametrize("value, status", [(-math.inf, "healthy"), (math.nan, "failed")])
def test_a_mask_may_be_infinite(doctor, exp, value, status):
    write(exp, 1, make_log(steps=2000))
    torch.save({"model": {"attention.mask": torch.tensor([0.0, value])}}, exp / "epoch-1.pt")
    assert doctor(exp)["status"] == status


def test_the_weights_narrow_down_when_the_model_died(doctor, exp):
    write(exp, 1, make_log(lambda s: math.nan if s > 125 else 1.0, steps=300, scale=None))
    for step in (100, 120, 140):
        save(exp / f"checkpoint-{step}.pt", math.nan if step > 125 else 1.0)
    assert doctor(exp)["flags"] == ["--start-batch", "120"]


def test_checkpoints_alone(doctor, exp):
    save(exp / "epoch-9.pt", batch_idx_train=900)
    save(exp / "epoch-10.pt", batch_idx_train=1000)
    save(exp / "best-valid-loss.pt", math.nan)
    (exp / "checkpoint-1100.pt").write_bytes((exp / "epoch-9.pt").read_bytes()[:-200])
    report = doctor(exp)
    assert kinds(report) == ["non_finite_checkpoint", "unreadable_checkpoint", "too_little"]
    assert report["last_good_checkpoint"] == str(exp / "epoch-10.pt")


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_a_checkpoint_runs_no_code(doctor, exp):
    save(exp / "epoch-1.pt", math.nan, sampler=MakesAFolder(exp / "ran"))
    assert doctor(exp)["status"] == "failed"
    assert not (exp / "ran").exists()


def test_a_run_that_rolled_back_and_recovered_is_healthy(doctor, exp):
    said = {
        1000: "Stability guard: quarantine at step 1000: why",
        6500: "Stability guard: rollback at step 6500: Back to step 5000, base_lr 0.045 -> 0.04,",
        6501: "Stability guard: pardon at step 5000: why",
    }
    log = make_log(lambda s: 1e4 if 5500 < s <= 6500 else learning(s), after=said, steps=6900)
    write(exp, 1, log)
    record(
        exp,
        {"kind": "quarantine", "step": 1000, "cuts": ["bad", "innocent"]},
        {
            "kind": "rollback",
            "step": 6500,
            "to_step": 5000,
            "base_lr_before": 0.045,
            "base_lr": 0.04,
        },
        {"kind": "pardon", "step": 5000, "cuts": ["innocent"]},
    )
    report = doctor(exp)
    assert (report["status"], kinds(report)) == ("healthy", ["rollback", "quarantine"])
    assert "from 0.045 to 0.04" in report["findings"][0]["message"]
    assert report["findings"][1]["message"].endswith("1 cut: bad")
    assert report["last_good_checkpoint"] == "exp/epoch-2.pt"


def test_an_abort_fails_the_run_until_it_is_started_again(doctor, exp):
    record(exp, {"kind": "abort", "step": 900, "last_good_checkpoint": None})
    assert kinds(doctor(exp)) == ["aborted"]
    write(exp, 2, make_log(steps=900, day=2))
    assert doctor(exp)["status"] == "healthy"


def test_an_abort_is_read_from_its_data(doctor, exp):
    write(exp, 1, make_log(steps=900, done=False))
    keys = {
        "advice": ["One.", "Two."],
        "last_good_checkpoint": "e/epoch-3.pt",
        "next_base_lr": 0.01,
    }
    record(exp, {"kind": "abort", "step": 900, "message": "in other words", **keys})
    report = doctor(exp)
    assert report["findings"][0]["advice"] == "One. Two."
    assert report["flags"] == ["--start-epoch", "4", "--base-lr", "0.01"]


def test_an_abort_of_the_first_release_is_read_from_its_words(doctor, exp):
    write(exp, 1, make_log(steps=900, done=False))
    words = "Stopped.\nOne.\nLast good checkpoint: e/checkpoint-5.pt\nTo go on: t --base-lr 0.01\n"
    record(exp, {"kind": "abort", "step": 900, "message": words})
    assert doctor(exp)["flags"] == ["--start-batch", "5", "--base-lr", "0.01"]


def test_a_stopped_run_is_failed_although_it_says_done(doctor):
    log = make_log(steps=900, after={899: "Stability guard: abort at step 900: why"})
    assert kinds(doctor(log)) == ["aborted"]


@pytest.mark.parametrize(
    "said, kind, advised",
    [
        ("rollback at step 900: Back to step 800, base_lr 0.04 -> 0.04, unchanged.", "rollback", 0),
        ("rate_cut at step 900: Training goes on, base_lr 0.04 -> 0.01.", "rate_cut", 1),
    ],
)
def test_a_lower_rate_is_advised_only_if_the_guard_lowered_it(doctor, said, kind, advised):
    (finding,) = doctor(make_log(after={900: f"Stability guard: {said}"}))["findings"]
    assert finding["kind"] == kind
    assert ("to 0.01." in finding["message"], bool(finding["advice"])) == (advised, advised)


@pytest.mark.parametrize(
    "state, status", [("running", "degrading"), ("finished", "healthy"), ("stopped", "failed")]
)
def test_the_guards_status_outranks_a_trend(doctor, exp, state, status):
    write(exp, 1, make_log(decaying, steps=11_000, done=False))
    record(exp)
    path = exp / "stability" / "status.json"
    path.write_text(json.dumps({"version": 1, "state": state, "step": 11_000, "verdict": "why"}))
    assert doctor(exp)["status"] == status
    os.utime(path, (1e9, 1e9))  # left by an earlier run
    assert doctor(exp)["status"] == "degrading"


def test_a_verdict_does_not_excuse_a_model_that_learnt_nothing(doctor):
    said = {10_999: "Stability guard: verdict at step 11000: The final weights are sound."}
    options = {"steps": 11_000, "after": said, "done": False}
    assert doctor(make_log(decaying, **options))["status"] == "healthy"
    assert doctor(make_log(valid=lambda step: 3 + step / 9000, **options))["status"] == "failed"


def test_newer_incidents_are_refused(exp, capsys):
    record(exp, {"kind": "skip", "step": 1, "version": 2})
    assert main(["doctor", str(exp)]) == 2
    assert "Upgrade" in capsys.readouterr().err
