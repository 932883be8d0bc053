"""The doctor on what the real guard writes."""

import logging

import pytest
import torch

from icefall_stability import Guard, GuardConfig, TrainingAborted, save_checkpoint
from icefall_stability.testing import NanInput, NanWeight, inject

from ..guard.rig import Net, Wide, ctc, make_batch
from .logs import kinds

FORMAT = "%(asctime)s %(levelname)s [%(filename)s:%(lineno)d] %(message)s"


@pytest.fixture
def train(tmp_path, caplog):
    def run(faults):
        caplog.set_level(logging.INFO)
        caplog.handler.setFormatter(logging.Formatter(FORMAT))
        torch.manual_seed(0)
        model, params = Net(), {"base_lr": 0.01, "batch_idx_train": 0, "log_interval": 5}
        params["start_batch"] = 0
        optimizer = torch.optim.Adam(model.parameters(), params["base_lr"])
        logging.info("Training started")
        logging.info(params)
        guard = Guard(model, optimizer, exp_dir=tmp_path, params=params)
        try:
            for n in range(130):
                params["batch_idx_train"] += 1
                step = guard.step(*inject(faults, n, make_batch(n), ctc))
                if n % 5 == 0 and step.applied:
                    loss = f"loss[loss={step.loss:.4g}, ]"
                    logging.info(f"Epoch 1, batch {n}, {loss}, tot_{loss}, lr: {guard.base_lr:.2e}")
                if n % 20 == 19:
                    name = f"checkpoint-{params['batch_idx_train']}.pt"
                    save_checkpoint(tmp_path / name, model, params=params, optimizer=optimizer)
            logging.info("Done!")
        finally:
            (tmp_path / "log").mkdir()
            (tmp_path / "log" / "log-train").write_text(caplog.text)

    return run


def test_recovery(train, doctor, tmp_path):
    train([NanInput(step=10), NanWeight(step=85), NanWeight(step=100)])
    for source in (tmp_path, tmp_path / "log" / "log-train"):
        report = doctor(source)
        assert report["status"] == "healthy"
        assert {"rollback", "quarantine"} <= set(kinds(report))
        assert report["findings"][0]["message"] == "The guard made 2 rollbacks."
        assert torch.load(report["last_good_checkpoint"], weights_only=False)["model"]


def test_abort_goes_by_the_guards_report(train, doctor, tmp_path):
    with pytest.raises(TrainingAborted) as stopped:
        train([NanWeight(step=n) for n in range(70, 130)])
    for source in (tmp_path, tmp_path / "log" / "log-train"):
        report = doctor(source)
        assert (report["status"], kinds(report)[0]) == ("failed", "aborted")
        assert "not the cause" in report["findings"][0]["advice"]
        assert report["flags"][::2] == ["--start-batch"]
        assert " ".join(report["flags"]) + "\n" in str(stopped.value)


def test_abort_on_bad_data_keeps_the_rate(train, doctor, tmp_path):
    cuts = [(n, f"{n}-{row}") for n in range(45, 130) for row in range(3)]
    with pytest.raises(TrainingAborted) as stopped:
        train([NanInput(step=n, cut_id=cut_id) for n, cut_id in cuts])
    for source in (tmp_path, tmp_path / "log" / "log-train"):
        report = doctor(source)
        assert report["last_good_checkpoint"] == stopped.value.last_good_checkpoint
        assert report["flags"][::2] == ["--start-batch"]


def test_a_rollback_across_epochs_that_is_made_up(doctor, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    caplog.handler.setFormatter(logging.Formatter(FORMAT))
    torch.manual_seed(0)
    model, params = Net(), {"base_lr": 0.01, "batch_idx_train": 0, "num_epochs": 3}
    optimizer = torch.optim.Adam(model.parameters(), params["base_lr"])
    logging.info("Training started")
    guard, seen = Guard(model, optimizer, exp_dir=tmp_path, params=params), 0
    for epoch in (1, 2, 3):
        params["cur_epoch"] = epoch
        for n, batch in enumerate(guard.batches([make_batch(n) for n in range(30)])):
            params["batch_idx_train"] += 1
            seen += 1
            step = guard.step(*inject([NanWeight(step=63)], seen, batch, ctc))
            if n % 5 == 0 and step.applied:
                loss = f"loss[loss={step.loss:.4g}, ]"
                logging.info(f"Epoch {epoch}, batch {n}, {loss}, tot_{loss}, lr: 1.00e-02")
        save_checkpoint(tmp_path / f"epoch-{epoch}.pt", model, params=params, optimizer=optimizer)
    assert seen > 90
    reports = [doctor(tmp_path)]  # from the guard's files alone
    (tmp_path / "train.log").write_text(caplog.text)
    for report in [*reports, doctor(tmp_path), doctor(tmp_path / "train.log")]:
        assert (report["status"], report["finished"]) == ("healthy", True)
        assert kinds(report)[0] == "rollback" and "verdict" in kinds(report)
        assert not report["findings"][0]["advice"]
        assert report["last_good_checkpoint"] == str(tmp_path / "epoch-3.pt")


def test_the_record_of_a_real_change_of_precision(doctor, tmp_path):
    if not hasattr(torch.amp, "GradScaler"):
        pytest.skip("this torch has no GradScaler for the CPU")
    torch.manual_seed(0)
    model, scaler = Wide(), torch.amp.GradScaler("cpu", init_scale=1.0)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    guard = Guard(model, optimizer, None, scaler, exp_dir=tmp_path, amp_dtype=torch.float16)
    for n in range(70):
        model.gain.factor = 1.0 if n < 60 else 1e6
        guard.step(make_batch(n), ctc)
    report = doctor(tmp_path, "--html", tmp_path / "page.html")
    (failure,) = report["failures"]
    assert (failure["event"], failure["kind"]) == ("precision_change", "range")
    assert failure["largest_activation"]["module"] == failure["grew"][0]["module"] == "gain.up"
    assert failure["largest_activation"]["headroom"] < 1 and len(failure["cuts"]) == 8
    assert f"--guard-replay {failure['folder']}" in report["findings"][0]["advice"]
    assert "Headroom" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("bias, status", [(0.0, "healthy"), (100.0, "failed")])
def test_a_watcher_that_objects_has_not_passed_the_weights(doctor, tmp_path, bias, status):
    torch.manual_seed(0)
    model, config = Net(), GuardConfig(watch_only=True)
    guard = Guard(
        model, torch.optim.Adam(model.parameters(), 0.01), exp_dir=tmp_path, config=config
    )
    for n in range(60):
        guard.step(make_batch(n), ctc)
    model.out.bias.data[1] += bias
    guard.finish()
    report = doctor(tmp_path)
    assert (report["status"], "verdict" in kinds(report)) == (status, status == "healthy")
