"""Roll back, back off, and stop when that cannot help."""

import pickle
import shutil
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from icefall_stability import TrainingAborted, save_checkpoint
from icefall_stability.testing import GradientSpike, InfLoss, NanInput, NanWeight

from .rig import Eden, Net, ScaledAdam, ctc, fingerprint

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
def test_rollback_restores_everything_and_lowers_the_rate(rig, scheduler):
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
    assert run.params["batch_idx_train"] == 30 and run.params["best_valid_loss"] == 3.0
    assert fingerprint(run.model, run.model_avg) == weights
    torch.testing.assert_close(
        run.optimizer.state_dict()["state"], checkpoint["optimizer"]["state"]
    )
    assert (run.guard.base_lr, run.guard.rollbacks) == (0.0025, 1)
    run.train(2)
    now = [group["lr"] for group in run.optimizer.param_groups]
    assert now == pytest.approx([rate / 4 for rate in rates], rel=0.01)
    assert run.incidents("rollback")[0]["module"] == "embed.weight"


def test_the_epoch_moves_on_and_the_rate_warms_up(rig):
    run = rig(scheduler=Eden)
    run.train(5)
    run.scheduler.step_epoch(3)
    run.step(faults=[NanWeight()])
    assert (run.scheduler.epoch, run.scheduler.batch) == (3, 0)
    used, step = [], run.optimizer.step
    run.optimizer.step = lambda: used.append(run.optimizer.param_groups[1]["lr"]) or step()
    run.train(60)
    assert used[0] < used[20] / 10 and used[:50] == sorted(used[:50])
    assert used[-1] == pytest.approx(run.guard.base_lr * run.scheduler.decay())


def test_each_recurrence_goes_further_back(rig):
    run = rig(snapshot_every=10, back_off=0.9)
    run.train(75)
    for _ in range(3):
        run.step(faults=[NanWeight()])
        run.train(15)
    targets = [i["to_step"] for i in run.incidents("rollback")]
    assert targets[0] > targets[1] > targets[2]


def test_the_ladder_ends_at_its_floor(rig):
    run = rig(optimizer=ScaledAdam, scheduler=Eden, lr=0.045)
    with pytest.raises(TrainingAborted, match="floor of 0.02") as caught:
        for _ in range(10):
            run.train(4)
            run.step(faults=[NanWeight()])
    assert [i["base_lr"] for i in run.incidents("rollback")] == [0.04, 0.035, 0.03, 0.025, 0.02]
    assert run.is_finite() and str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_the_report_says_how_to_go_on(rig, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--base-lr", "0.01", "--exp-dir", "my exp"])
    run = rig(max_rollbacks=0, snapshot_every=10)
    run.train(35)
    run.model.hidden.weight.data *= 1e38
    with pytest.raises(TrainingAborted) as caught:
        run.train(3)
    assert "First non-finite module: hidden" in str(caught.value)
    assert "train.py --exp-dir 'my exp' --start-batch 20 --base-lr 0.005" in str(caught.value)
    good = torch.load(caught.value.last_good_checkpoint, weights_only=False)
    assert caught.value.last_good_checkpoint == str(run.exp_dir / "checkpoint-20.pt")
    again = rig(run.exp_dir, lr=0.005, checkpoint={**good, "count": 40})
    assert again.fingerprint() != run.fingerprint() and again.guard.base_lr == 0.005
    assert all(step.applied for step in again.train(5))


def test_fp16_overflow_of_activations_blames_no_cut(rig, fp16):
    run = rig(**fp16(), net=NO_NORM, max_rollbacks=1)
    with pytest.raises(TrainingAborted, match="bf16"):
        for _ in range(2):
            run.train(15)
            run.model.hidden.weight.data *= 1e6
            run.model.out.weight.data /= 1e6
            run.train(3)
    assert not run.guard.quarantined and not run.incidents("quarantine")
    assert run.incidents("rollback")[0]["module"] == "hidden (Linear)"


def test_a_collapsing_scale(rig, fp16):
    run = rig(**fp16())
    run.train(5)
    overflow = lambda model, batch: ctc(model, batch)[0] * 1e15  # noqa: E731
    reasons = [step.reason for step in run.train(17, overflow)]
    assert reasons == ["overflow"] * 16 + ["divergence"] and run.scaler.get_scale() == 1.0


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


def test_slow_decay_only_warns_and_its_snapshot_is_kept(rig):
    run = rig(snapshot_every=10, max_snapshots=3)
    run.train(150)
    for group in run.optimizer.param_groups:
        group["lr"] = 0.0
    for _ in range(200):
        run.model.out.weight.data *= 0.99
        assert run.step().applied
    (drift,) = run.incidents()
    assert drift["kind"] == "drift"
    assert 80 <= torch.load(drift["snapshot"], weights_only=False)["batch_idx_train"] <= 200
    assert len(list(run.exp_dir.glob("stability/snapshots/*"))) == 3


def test_a_damaged_snapshot_gives_way_to_an_older_one(rig):
    run = rig(snapshot_every=10)
    run.train(35)
    next(run.exp_dir.glob("stability/snapshots/*-20.pt")).write_bytes(b"PK")
    assert run.step(faults=[NanWeight()]).rolled_back and run.params["batch_idx_train"] == 10


def test_lost_snapshots_are_replaced_on_resume(rig):
    run = rig()
    run.train(7)
    shutil.rmtree(run.exp_dir)
    again = rig(run.exp_dir, checkpoint=run.checkpoint())
    again.train(5)
    assert again.step(faults=[NanWeight()]).rolled_back and again.params["batch_idx_train"] == 7


def test_a_full_disk_does_not_end_the_run(run, full_disk):
    with full_disk(bytes_left=100):
        steps = run.train(70, faults=[NanInput(step=3), NanWeight(step=60)])
    assert sum(step.applied for step in steps) == 69
    assert run.guard.rollbacks == 1 and run.guard.quarantined == {"3-0"}
    assert not list(run.exp_dir.rglob("*.partial"))


def test_snapshots_that_vanish_in_mid_run_are_replaced(run):
    run.train(5)
    shutil.rmtree(run.exp_dir)
    run.train(5)
    assert run.step(faults=[NanWeight()]).rolled_back and run.params["batch_idx_train"] == 6


def test_ruined_weights_twice_in_a_row(run):
    assert all(step.rolled_back for step in run.train(2, faults=[NanWeight()]))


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
    assert any(step.rolled_back for step in run.train(30))


def test_scaled_adam_far_above_the_ladder_returns_to_it_at_once(rig):
    run = rig(optimizer=ScaledAdam, scheduler=Eden, lr=5.0)
    assert run.step(faults=[NanWeight()]).rolled_back and run.guard.base_lr == 0.05


def test_an_epoch_that_ends_in_a_blow_up_gets_a_warning(rig):
    run = rig(lr=1e-4, net=NO_NORM)
    run.train(5)
    run.model.out.weight.data *= 1e3
    for batch in run.guard.batches([run.next_batch()] * 4):
        run.step(batch)
    assert "use an earlier checkpoint" in run.incidents()[-1]["message"]


def test_a_model_that_stays_as_bad_as_untrained_is_rolled_back(rig):
    run = rig(lr=0.03, net=NO_NORM)
    untrained = {key: value.clone() for key, value in run.model.state_dict().items()}
    run.train(45)
    for group in run.optimizer.param_groups:
        group["lr"] = 0.0
    run.model.load_state_dict(untrained)
    worse = lambda model, batch: 1.3 * ctc(model, batch)[0]  # noqa: E731
    assert any(step.rolled_back for step in run.train(50, worse))
