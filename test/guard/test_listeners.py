"""Being told: listeners, the alert command, TensorBoard, and the flags that set them."""

import argparse
import dataclasses
import json
import shlex
import sys
import threading
import time

import pytest
import torch

from icefall_stability import Guard, GuardConfig

from .processes import exit_codes, start
from .rig import Net, Rig, ctc, make_batch, nan_weight


def with_a_rollback(run):
    run.train(60)
    nan_weight(run)
    run.train(20)
    run.guard.finish()
    return run


def test_a_listener_that_fails_or_blocks_harms_neither_the_run_nor_the_others(rig):
    heard, late, go_on = [], [], threading.Event()

    def blocks(event):
        go_on.wait()
        late.append(event.kind)

    run = rig(listeners=[lambda event: 1 / 0, lambda event: sys.exit(), blocks, heard.append])
    assert with_a_rollback(run).fingerprint() == with_a_rollback(rig()).fingerprint()
    assert [event.kind for event in heard] == ["running", "rollback", "verdict"] and not late
    go_on.set()
    while len(late) < len(heard):
        time.sleep(0.01)
    assert late == [event.kind for event in heard]


def ends_with_a_slow_listener(exp_dir):
    def slow(event):
        time.sleep(1.5)
        (exp_dir / event.kind).touch()

    run = Rig(exp_dir, listeners=[slow])
    run.train(3)
    run.guard.finish()


def test_a_slow_listener_still_hears_of_the_end(tmp_path):
    assert exit_codes(start(ends_with_a_slow_listener, tmp_path)) == [0]
    assert (tmp_path / "verdict").exists()


def test_the_alert_command_gets_each_incident_and_no_shell(rig, tmp_path):
    log = tmp_path / "alerts $(of) my run; ok"
    code = "import sys; open(sys.argv[1], 'a').write(sys.stdin.read())"
    with_a_rollback(rig(alert_command=shlex.join([sys.executable, "-S", "-c", code, str(log)])))
    kinds = {json.loads(line)["kind"] for line in log.read_text().splitlines()}
    assert kinds == {"rollback", "verdict"}


def test_alerts_can_be_limited_and_the_last_one_is_delivered(rig, tmp_path):
    command = shlex.join(["sh", "-c", 'sleep 0.3; cat >> "$0"', str(tmp_path / "alerts")])
    with_a_rollback(rig(alert_command=command, alert_all=False))
    assert json.loads((tmp_path / "alerts").read_text())["kind"] == "verdict"


@pytest.mark.parametrize("command", ["no-such-command", "false", "sleep 20"])
def test_an_alert_command_that_fails_or_blocks_does_not_stop_the_run(rig, command, monkeypatch):
    monkeypatch.setattr("icefall_stability.guard.reporting.alerts.DELIVERY_TIME", 0.1)
    assert with_a_rollback(rig(alert_command=command)).status()["state"] == "finished"


def test_no_curve_folds_back_after_a_rollback(tmp_path):
    reading = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    board = pytest.importorskip("torch.utils.tensorboard", exc_type=Exception)
    model, params = Net(), {"batch_idx_train": 0}
    with board.SummaryWriter(tmp_path / "tensorboard") as writer:
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        guard = Guard(model, optimizer, exp_dir=tmp_path, params=params, tb_writer=writer)
        for number in range(160):
            params["batch_idx_train"] += 1
            if number in (90, 130):
                model.out.weight.data[0] = torch.nan
            if (step := guard.step(make_batch(number), ctc)).applied:
                writer.add_scalar("train/loss", step.loss, params["batch_idx_train"])
    shown = reading.EventAccumulator(str(tmp_path / "tensorboard"), {"tensors": 0})
    shown.Reload()
    steps = {tag: [point.step for point in shown.Tensors(tag)] for tag in shown.Tags()["tensors"]}
    assert steps["train/loss"] == list(range(1, params["batch_idx_train"] + 1))
    assert steps["stability/rollback/text_summary"] == [91, 131]
    assert steps["stability/base_lr"] == [49, 91, 99, 131, 149]


def parse(*words):
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    GuardConfig.add_arguments(parser)
    assert "--guard-watch-only" in parser.format_help()
    return GuardConfig.from_params(parser.parse_args(words), max_rollback_steps=7)


def test_every_setting_is_a_flag():
    changed = {"loss_reduction": "mean", "alert_command": "mail -s 'a b' me", "replay": "my dir"}
    changed.update(max_bad_share=0.5, back_off=0.25, max_rollback_steps=None)
    for spec in dataclasses.fields(GuardConfig):
        other = not spec.default if spec.type.startswith("bool") else 5
        value = changed.get(spec.name, other)
        config = parse(
            "--guard-" + (spec.metadata["flag"] or spec.name).replace("_", "-"), str(value)
        )
        assert config == dataclasses.replace(parse(), **{spec.name: value}) != parse()
    assert parse() == GuardConfig(max_rollback_steps=7) and parse("--guard-watch-only").watch_only


@pytest.mark.parametrize(
    ("flag", "word", "fix"),
    [
        ("patience", "0", "a whole number from 1"),
        ("patience", "1.5", "a whole number"),
        ("make-up", "maybe", "1 or 0"),
        ("alert-command", "mail 'me", "quotes closed"),
    ],
)
def test_a_wrong_flag_is_refused_at_once(capsys, flag, word, fix):
    with pytest.raises(SystemExit):
        parse(f"--guard-{flag}", word)
    assert fix in capsys.readouterr().err
