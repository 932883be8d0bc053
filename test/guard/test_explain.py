"""A failure leaves a record, from which its step can be replayed."""

import json

import pytest
import torch

from icefall_stability import InputError, TrainingAborted

from .rig import Net, Wide, ctc, ids, make_batch, nan_weight


def records(run):
    paths = (run.exp_dir / "stability" / "failures").glob("*/record.json")
    return sorted((json.loads(path.read_text()) for path in paths), key=lambda r: r["step"])


def replayed(rig, run, capsys, **options):
    folder = run.exp_dir / "stability" / "failures" / f"step-{records(run)[-1]['step']}"
    files = {path: path.read_bytes() for path in run.exp_dir.rglob("*.json*")}
    again = rig(run.exp_dir, replay=str(folder), **options)
    with pytest.raises(SystemExit, match="0"):
        again.train_epochs(1, 5)
    assert files == {path: path.read_bytes() for path in run.exp_dir.rglob("*.json*")}
    return capsys.readouterr().out


def wide(factor):
    net = Wide()
    net.gain.factor = factor
    return net


def test_outgrown_range_names_the_module_and_replays(rig, fp16, capsys):
    run = rig(net=Wide, **fp16())
    run.train(60)
    run.model.gain.factor = 1e6
    run.train(10)
    (record,), (incident,) = records(run), run.incidents("precision_change")
    assert (record["kind"], record["event"]) == ("range", "precision_change")
    assert record["cuts"] == ids(make_batch(record["step"]))
    assert record["grew"][0]["module"] == "gain.up" and record["grew"][0]["to"] > 65504
    assert record["first_non_finite"].startswith("gain.up")
    history = record["history"]
    assert len(history["activations"]["gain.up"]) == len(history["steps"]) > 2
    assert sum(shares[0] for shares in history["gradient_shares"].values()) == pytest.approx(
        1, 0.01
    )
    assert "Kind: range" in incident["message"] and "grew most in gain.up" in incident["message"]

    report = replayed(rig, run, capsys, net=lambda: wide(1e6), **fp16())
    assert "fp16 parts from fp32 at gain.up" in report and "bf16 agrees with fp32" in report


def test_a_replay_has_the_batch_and_the_generators_of_its_step(rig, capsys):
    def spoilt(model, batch):
        loss, info = ctc(model, batch)
        losses.append(loss.item())
        return loss if model.out.weight.sum() == sound else loss + torch.inf, info

    losses, run = [], rig(net=lambda: Net(dropout=0.5), max_rollbacks=0)
    run.train(3)
    sound = torch.load(min(run.exp_dir.rglob("*-0.pt")), weights_only=False)["model"]
    sound = sound["out.weight"].sum()
    with pytest.raises(TrainingAborted, match="--guard-replay"):
        for _ in range(20):
            losses.clear()
            run.step(loss_fn=spoilt)
    assert f"fp32: loss {losses[0]:.6g}," in replayed(
        rig, run, capsys, net=lambda: Net(dropout=0.5)
    )


def test_accidents_are_called_so_and_only_the_latest_are_kept(rig, capsys):
    run = rig()
    for steps in (60, 160, 160, 160):
        run.train(steps)
        nan_weight(run)
        assert run.step().rolled_back
    assert [record["kind"] for record in records(run)] == ["accident"] * 3
    assert records(run)[-1]["step"] == run.incidents("rollback")[-1]["step"]
    assert "arose in out.weight" in run.incidents("rollback")[-1]["message"]
    assert "Even fp32 is not finite, from out on" in replayed(rig, run, capsys)
    with pytest.raises(InputError, match="another model"):
        replayed(rig, run, capsys, net=Wide)


def test_a_replay_of_no_record_says_where_they_are(rig, tmp_path):
    with pytest.raises(InputError, match="stability/failures"):
        rig(replay=str(tmp_path))


def test_sampling_leaves_no_hook_behind(run):
    run.train(3)
    assert not any(module._forward_hooks for module in run.model.modules())
