"""Roll back, back off on evidence, and stop when that cannot help."""

import pickle
import shutil
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from icefall_stability import TrainingAborted, load_latest_checkpoint, save_checkpoint
from icefall_stability.testing import GradientSpike, InfLoss, NanInput, NanWeight

from .rig import (
    Eden,
    Net,
    ScaledAdam,
    ctc,
    fail_again,
    fingerprint,
    kill_layer,
    nan_weight,
)

NO_NORM = partial(Net, norm=False)


def never_finite(model, batch):
    return ctc(model, batch)[0] * torch.nan


@pytest.mark.parametrize("amp", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("optimizer, lr", [(torch.optim.SGD, 0.3), (torch.optim.RMSprop, 3.0)])
def test_real_divergence_is_survived(rig, fp16, amp, optimizer, lr):
    options = fp16() if amp == torch.float16 else {"amp_dtype": amp}
    run = rig(net=NO_NORM, optimizer=optimizer, lr=lr, **options)
    steps = []
    for _ in range(200):
        steps.append(run.step())
        assert run.is_finite()
    first, last = steps[0].loss, [step.loss for step in steps[-20:] if step.applied]
    assert run.guard.rollbacks > 0 and run.guard.base_lr < lr
    assert len(last) > 15 and sum(last) / len(last) < first
    assert not run.guard.quarantined


@pytest.mark.parametrize(
    "scheduler",
    [Eden, partial(Eden, old=True), partial(lr_scheduler.ExponentialLR, gamma=0.999), None],
)
def test_rollback_restores_everything_and_keeps_the_rate(rig, scheduler):
    run = rig(scheduler=scheduler, model_avg=True, snapshot_every=10)
    run.params["best_valid_loss"] = 3.0
    seen = {}
    for _ in range(45):
        run.step()
        rates = [group["lr"] for group in run.optimizer.param_groups]
        seen[run.count] = fingerprint(run.model, run.model_avg), run.checkpoint(), rates
        run.model_avg.out.bias.data += 1
    run.params["best_valid_loss"] = 1.0
    assert run.step(faults=[NanWeight()]).rolled_back

    weights, checkpoint, rates = seen[run.params["batch_idx_train"]]
    assert run.params["batch_idx_train"] == 40 and run.params["best_valid_loss"] == 3.0
    assert fingerprint(run.model, run.model_avg) == weights
    torch.testing.assert_close(
        run.optimizer.state_dict()["state"], checkpoint["optimizer"]["state"]
    )
    assert (run.guard.base_lr, run.guard.rollbacks) == (0.01, 1)
    fail_again(run, 2)
    assert run.guard.base_lr == 0.0025
    run.train(2)
    now = [group["lr"] for group in run.optimizer.param_groups]
    assert now == pytest.approx([rate / 4 for rate in rates], rel=0.01)
    assert run.incidents("rollback")[0]["module"] == "embed.weight"


def test_a_lowered_rate_warms_up(rig):
    run = rig(scheduler=Eden)
    run.train(2)
    run.scheduler.step_epoch(3)
    fail_again(run, 2)
    assert (run.scheduler.epoch, run.scheduler.batch) == (3, 0)
    used, step = [], run.optimizer.step
    run.optimizer.step = lambda: used.append(run.optimizer.param_groups[1]["lr"]) or step()
    run.train(60)
    assert used[0] < used[20] / 10 and used[:50] == sorted(used[:50])
    assert used[-1] == pytest.approx(run.guard.base_lr * run.scheduler.decay())


def test_what_a_lower_rate_does_not_cure_goes_further_back(rig):
    run = rig(snapshot_every=10, back_off=0.9)
    run.train(72)
    fail_again(run, 5)
    found = [(i["to_step"], i["base_lr"] < i["base_lr_before"]) for i in run.incidents("rollback")]
    assert found == [(70, False), (70, True), (60, True), (60, False), (60, True)]
    run.train(20)
    assert list(run.exp_dir.glob("stability/snapshots/best-*-70.pt"))


@pytest.mark.parametrize("optimizer, lr", [(torch.optim.Adam, 0.01), (ScaledAdam, 0.045)])
def test_a_fault_that_lasts_a_while_leaves_the_rate_as_it_was(rig, optimizer, lr):
    def shrink(run):
        for weight in run.model.parameters() if 220 <= run.count < 250 else ():
            weight.data *= 0.85

    run = rig(net=NO_NORM, optimizer=optimizer, lr=lr)
    run.train_epochs(4, 100, shrink)
    assert all(i["to_step"] >= 200 for i in run.incidents("rollback")) and run.guard.base_lr == lr
    assert run.params["batch_idx_train"] == 400 and run.dev_loss() < 0.02


def test_a_fault_that_outlasts_a_rollback_is_not_held_against_the_rate(rig):
    def keeps_killing(run):
        if 140 <= run.count < 150:
            kill_layer(run)

    run = rig(net=NO_NORM)
    run.train(139)
    while run.guard.rollbacks < 2:
        keeps_killing(run)
        run.step()
        assert run.count < 250
    run.train(100)
    assert (run.guard.rollbacks, run.guard.base_lr) == (2, 0.01) and run.dev_loss() < 0.05


def test_a_runaway_that_is_caught_early_is_cut_where_it_stands(rig):
    def noisy(model, batch):
        rng = torch.Generator().manual_seed(run.count)
        noise = 0.5 * torch.randn(batch["inputs"].shape, generator=rng)
        return ctc(model, {**batch, "inputs": batch["inputs"] + noise})

    def swell(run):
        for weight in run.model.parameters() if run.count > 150 else ():
            weight.data *= 1.008 if run.guard.base_lr == 0.01 else 1

    run = rig(net=NO_NORM)
    run.train_epochs(9, 100, swell, noisy)
    before_the_cut = torch.load(run.exp_dir / "epoch-1.pt", weights_only=False)
    assert rig(run.exp_dir, net=NO_NORM, checkpoint=before_the_cut).guard.base_lr == 0.0025
    assert {incident["kind"] for incident in run.incidents()} - {"drift"} == {"rate_cut"}
    assert (run.count, run.guard.base_lr) == (900, 0.0025) and run.dev_loss() < 0.2


def test_accidents_cost_one_gap_each_and_leave_the_rate_alone(rig):
    run = rig(snapshot_every=10)
    run.train(150, faults=[NanWeight(n) for n in range(24, 150, 24)])
    lost = [i["step"] - i["to_step"] for i in run.incidents("rollback")]
    assert len(lost) == 6 and max(lost) <= 20 and run.guard.base_lr == 0.01


def test_a_target_further_back_than_allowed_stops_the_run(rig):
    run = rig(max_rollback_steps=10)
    with pytest.raises(TrainingAborted, match="over 10 steps back") as caught:
        run.train(80, faults=[NanWeight(55), NanWeight(75)])
    assert run.guard.rollbacks == 1
    assert load_latest_checkpoint(run.exp_dir)["filename"] == caught.value.last_good_checkpoint


def test_the_rate_is_cut_under_icefalls_ladder_and_down_to_the_users_floor(rig):
    run = rig(optimizer=ScaledAdam, scheduler=Eden, lr=0.045, min_base_lr=0.005)
    with pytest.raises(TrainingAborted, match="floor of 0.005") as caught:
        fail_again(run, 10)
    assert [i["base_lr"] for i in run.incidents("rollback")] == [0.045, 0.01125, 0.005]
    assert run.is_finite() and str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_flaky_host_never_cuts_the_rate_and_gets_more_snapshots(rig):
    run = rig(snapshot_every=2, max_rollbacks=4)
    run.train(132)  # the gap has grown to 16
    with pytest.raises(TrainingAborted, match="another host") as caught:
        run.train(60, faults=[NanWeight(n) for n in range(137, 190, 11)])
    went_to = [i["to_step"] for i in run.incidents("rollback")]
    assert went_to == [128, 138, 148, 158] and run.guard.base_lr == 0.01
    assert "at any rate" not in str(caught.value)


def test_the_report_says_how_to_go_on(rig, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--base-lr", "0.01", "--exp-dir", "my exp"])
    run = rig(max_rollbacks=1, snapshot_every=10)
    run.train(22)
    fail_again(run, 1)
    run.train(3)
    run.model.hidden.weight.data *= 1e30
    with pytest.raises(TrainingAborted) as caught:
        run.train(3)
    assert "First non-finite module: hidden" in str(caught.value)
    assert "train.py --exp-dir 'my exp' --start-batch 20 --base-lr 0.005" in str(caught.value)
    good = torch.load(caught.value.last_good_checkpoint, weights_only=False)
    assert caught.value.last_good_checkpoint == str(run.exp_dir / "checkpoint-20.pt")
    again = rig(run.exp_dir, lr=0.005, checkpoint={**good, "count": 40})
    assert again.fingerprint() != run.fingerprint() and again.guard.base_lr == 0.005
    assert all(step.applied for step in again.train(5))


@pytest.mark.parametrize("amp", [False, True])
def test_a_device_that_fails_for_a_while_costs_nothing(rig, request, amp):
    run = rig(**(request.getfixturevalue("fp16")() if amp else {}))

    def loss_fn(model, batch):
        return (never_finite if 30 <= run.count < 55 else ctc)(model, batch)

    run.train_epochs(2, 40, loss_fn=loss_fn)
    assert (run.guard.rollbacks, run.guard.base_lr, run.guard.quarantined) == (0, 0.01, set())
    assert run.guard.state_dict()["progress"]["updates"] == run.params["batch_idx_train"] == 80
    assert len(run.incidents("device")) == 1


@pytest.mark.parametrize("good_steps", [0, 3])
def test_a_failure_at_any_rate_stops_soon(run, good_steps):
    with pytest.raises(TrainingAborted, match="learning rate is not the cause"):
        for _ in range(60):
            run.step(loss_fn=ctc if run.params["batch_idx_train"] < good_steps else never_finite)
    assert not run.guard.quarantined and run.is_finite()


def test_a_dead_model_at_the_start(run):
    run.model.out.weight.data[0] = torch.nan
    with pytest.raises(TrainingAborted, match="out.weight"):
        run.step()


def test_an_update_that_ruins_the_weights_is_not_returned(run):
    run.train(3)
    run.optimizer.param_groups[0]["lr"] = torch.inf
    assert run.step().rolled_back and run.is_finite()


def test_rollback_pardons_the_suspects_but_not_bad_data(run):
    run.train(6, faults=[InfLoss(step=2), NanInput(step=3), NanWeight(step=6)])
    assert run.guard.quarantined == {"3-0"}
    assert "2-0" not in (run.exp_dir / "stability" / "quarantine.txt").read_text()


def test_the_abandoned_branch_is_moved_aside(rig):
    run = rig(snapshot_every=10)
    for epoch in (1, 2, 3):
        run.train(10 if epoch < 3 else 15)
        run.params.update(best_valid_epoch=epoch)
        for name in (f"epoch-{epoch}", f"checkpoint-{run.count}", "best-valid-loss"):
            save_checkpoint(run.exp_dir / f"{name}.pt", run.model, params=run.params)
        run.params.update(best_valid_epoch=epoch)
    torch.save({}, run.exp_dir / "best-train-loss.pt")
    run.step(faults=[NanWeight()])
    kept = {path.stem for path in run.exp_dir.glob("*.pt")}
    moved = {path.stem for path in run.exp_dir.glob("stability/abandoned/*/*.pt")}
    assert kept == {"epoch-1", "epoch-2", "checkpoint-10", "checkpoint-20", "best-valid-loss"}
    assert moved == {"epoch-3", "checkpoint-35", "best-valid-loss", "best-train-loss"}


def test_a_damaged_snapshot_gives_way_to_an_older_one(rig):
    run = rig(snapshot_every=10)
    run.train(35)
    next(run.exp_dir.glob("stability/snapshots/*-30.pt")).write_bytes(b"PK")
    assert run.step(faults=[NanWeight()]).rolled_back and run.params["batch_idx_train"] == 20


def test_checkpoints_serve_where_snapshots_are_lost(rig):
    run = rig()
    run.train_epochs(2, 30)
    run.train(5)
    shutil.rmtree(run.exp_dir / "stability" / "snapshots")
    assert run.step(faults=[NanWeight()]).rolled_back and run.params["batch_idx_train"] == 60
    saved = torch.load(run.exp_dir / "epoch-2.pt", weights_only=False)
    torch.testing.assert_close(run.model.state_dict(), saved["model"])


@pytest.mark.parametrize("snapshot_has_it", [False, True])
def test_a_rollback_to_before_a_module_was_added(rig, snapshot_has_it):
    run = rig(scheduler=Eden)
    run.train(5)
    run.model.adapter = torch.nn.Linear(1, 1)
    run.optimizer.add_param_group({"params": run.model.adapter.parameters()})
    run.train(2 * snapshot_has_it)
    run.model.adapter.bias.data[0] = torch.nan
    assert run.step().rolled_back and run.is_finite()
    assert run.params["batch_idx_train"] == 6 * snapshot_has_it and run.step().applied


def test_lost_snapshots_are_replaced_on_resume(rig):
    run = rig()
    run.train(17)
    shutil.rmtree(run.exp_dir)
    again = rig(run.exp_dir, checkpoint=run.checkpoint())
    again.train(5)
    assert again.step(faults=[NanWeight()]).rolled_back and again.params["batch_idx_train"] == 17


def test_a_full_disk_does_not_end_the_run(run, full_disk):
    with full_disk(bytes_left=100):
        steps = run.train(70, faults=[NanInput(step=3), NanWeight(step=60)])
    assert sum(step.applied for step in steps) == 69
    assert run.guard.rollbacks == 1 and run.guard.quarantined == {"3-0"}
    assert run.params["batch_idx_train"] == 60  # from the snapshot of step 50, held in memory
    assert not list(run.exp_dir.rglob("*.partial"))


def test_snapshots_that_vanish_in_mid_run_are_replaced(run):
    run.train(2)
    shutil.rmtree(run.exp_dir)
    run.train(3)
    assert run.step(faults=[NanWeight()]).rolled_back and run.params["batch_idx_train"] == 3


def test_ruined_weights_twice_in_a_row(run):
    assert all(step.rolled_back for step in run.train(2, faults=[NanWeight()]))
    assert run.guard.base_lr == 0.01  # no update came between


def test_an_infinite_weight_behind_an_overflow(rig, fp16):
    run = rig(**fp16())
    run.train(2)
    run.model.out.bias.data[0] = torch.inf
    loss_fn = lambda model, batch: (model.out.bias.square().tanh().sum(), None)  # noqa: E731
    assert run.step(loss_fn=loss_fn).rolled_back and run.is_finite()


def test_a_spike_in_the_first_batch_does_not_hide_a_blow_up(rig):
    run = rig(lr=1e-4, net=NO_NORM)
    run.train(30, faults=[GradientSpike(step=1, factor=1e6)])
    run.model.out.weight.data *= 1e3
    assert any(step.rolled_back for step in run.train(80))


def test_two_unlike_accidents_close_together_leave_the_rate(run):
    for steps, fault in ((70, kill_layer), (25, nan_weight)):
        run.train(steps)
        fault(run)
        assert any(run.step().rolled_back for _ in range(40))
    assert (run.guard.rollbacks, run.guard.base_lr) == (2, 0.01)
