"""No dead model is let through, and a healthy one is not touched."""

import copy
import logging
import math
import random
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler

from benchmarks.gauntlet.tasks import ToyCtc
from icefall_stability import TrainingAborted
from icefall_stability.guard.data.batch import CutBatch, Sample
from icefall_stability.guard.rules import damage
from icefall_stability.guard.rules.comparison import USES_INPUT, Comparison, Losses

from .rig import Net, at, ctc, kill_layer, make_batch, shift_text


def forget(run):
    run.model.load_state_dict(Net().state_dict())
    for group in run.optimizer.param_groups:
        group["lr"] = 0.0


def spoil_statistics(run):
    run.model.norm.running_var *= 1e9


def spoil_optimizer(run):
    for state in run.optimizer.state.values():
        state["exp_avg_sq"].fill_(math.inf)


def raise_the_rate(run):
    for group in run.optimizer.param_groups:
        group["lr"] *= 300


@pytest.mark.parametrize(
    "fault", [kill_layer, spoil_statistics, spoil_optimizer, raise_the_rate, forget]
)
@pytest.mark.parametrize("when", [110, 143])
def test_a_finite_failure_ends_in_a_trained_model(run, fault, when):
    run.train_epochs(3, 50, before=at(when, fault))
    assert run.dev_loss() < 0.05 and run.guard.base_lr == 0.01
    assert [i["to_step"] for i in run.incidents("rollback")] == [100]
    assert (run.status()["state"], run.status()["steps_owed"]) == ("finished", 0)


def test_a_model_that_dies_before_it_has_learnt_anything(run):
    run.train_epochs(3, 50, before=at(4, kill_layer))
    assert [i["cause"] for i in run.incidents("rollback")] == ["deaf"] and run.dev_loss() < 0.05


@pytest.mark.parametrize(
    "loss, gain, is_ruined",
    [(0.41, 1.01, True), (0.44, 1.06, True), (0.43, 1.5, True), (0.4, 2.2, False), (0.1, 9, False)],
)
def test_a_slight_use_of_the_audio_does_not_hide_a_ruined_fine_tuning(loss, gain, is_ruined):
    """The first two are a wav2vec2 at 100% WER. Its loss is under the pretrained model's."""
    best = Losses({"1": 0.47}, with_other_audio={"1": 1.48}, latest=[[0.47]])
    present = Losses({"1": loss}, with_other_audio={"1": loss * gain}, latest=[[loss]])
    comparison = Comparison(present, best, highest_loss=2.0)
    in_warm_up = damage.excess(comparison, lr=0.003, best_lr=0.0003)
    if is_ruined:
        assert in_warm_up > damage.SUSPECT
        assert damage.why_worse(comparison, data_can_harm=True) is damage.Finding.DAMAGE
    else:
        assert comparison.ratio < 1


@pytest.mark.parametrize("dies_from, base_lr", [(2, 0.000625), (60, 0.0025)])
def test_a_rate_that_ruins_a_pretrained_model_is_cut_deeper(rig, dies_from, base_lr):
    def dies_at_the_first_rate(run):
        if run.params["batch_idx_train"] >= dies_from and run.guard.base_lr == 0.01:
            kill_layer(run)

    run = rig(net=partial(Net, norm=False))
    pretraining = torch.optim.Adam(run.model.parameters(), 0.01)
    for number in range(100):
        ctc(run.model, make_batch(number))[0].backward()
        pretraining.step()
        pretraining.zero_grad()
    run.train_epochs(4, 50, before=dies_at_the_first_rate)
    assert [i["cause"] for i in run.incidents("rollback")] == ["deaf", "deaf"]
    assert run.guard.base_lr == base_lr and run.dev_loss() < 0.05


def test_a_model_that_only_knows_the_tokens_frequencies_has_no_gain():
    """Other audio must not upset it, or the verdict would take that for learning."""
    task = ToyCtc(random.Random(0))
    torch.manual_seed(0)
    model = task.model()
    optimizer = torch.optim.Adam(model.parameters(), 0.002)
    for number in range(40):
        batch = task.batch(number)
        task.shift_targets(batch)
        task.loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    sample = Sample(CutBatch(task.batch(99, size=64), None), range(64))
    other = sample.with_other_audio().batch.batch
    gain = task.loss(model, other) / task.loss(model, sample.batch.batch)
    assert abs(gain.item() - 1) < USES_INPUT


def test_an_unsteady_run_that_has_learnt_nothing_goes_back_long_before_its_end(rig):
    def loss_fn(model, batch):
        is_cured = run.guard.base_lr < 0.01
        return ctc(model, {**batch, "inputs": batch["inputs"] * is_cured})

    run = rig(net=partial(Net, norm=False))
    for steps, bump in ((240, 10), (10, -10), (250, 0)):
        run.train(steps, loss_fn)
        run.model.out.bias.data[1] += bump
    assert [(i["cause"], i["to_step"]) for i in run.incidents("rollback")] == [("deaf", 0)]
    assert run.dev_loss() < 0.2


def test_an_accident_on_a_long_first_plateau_does_not_cost_the_run(rig):
    """A real Zipformer can ignore its audio for over a thousand updates."""

    def not_yet_listening(model, batch):
        return ctc(model, {**batch, "inputs": 0 * batch["inputs"]})

    run = rig(net=partial(Net, norm=False))
    run.train(310, not_yet_listening)
    run.model.out.bias.data[1] += 1000
    run.train(150, not_yet_listening)
    assert [i["to_step"] for i in run.incidents("rollback")] == [300] and run.guard.base_lr == 0.01


def test_damage_just_before_the_last_snapshot_is_not_its_own_yardstick(rig):
    run = rig(net=partial(Net, norm=False), spike_ratio=math.inf)
    run.train_epochs(3, 50, before=at(150, lambda run: run.model.out.weight.data.mul_(0.1)))
    assert run.guard.rollbacks == 1 and run.dev_loss() < 0.1


def test_slow_decay_is_rolled_back_to_before_it(rig):
    run = rig(snapshot_every=10, max_snapshots=3)
    run.train(100)
    healthy = run.dev_loss()
    for group in run.optimizer.param_groups:
        group["lr"] = 0.0
    while not run.step().rolled_back:
        run.model.out.weight.data *= 0.995
        assert run.count < 600 and len(list(run.exp_dir.glob("stability/snapshots/*"))) <= 3
    assert run.incidents()[-1]["kind"] == "rollback"
    assert run.dev_loss() < 1.5 * healthy + 0.02


def test_a_worse_validation_loss_asks_for_an_audit(rig):
    heard = []
    run = rig(listeners=[heard.append])
    run.train(60)
    for spoilt in (False, True):
        if spoilt:  # too little to move the norm of the buffers, and invisible in training
            run.model.norm.running_mean -= 0.6
            run.model.norm.momentum = 0.0
            run.model.norm.running_var /= 30
        run.model.eval()
        run.guard.validate([make_batch(99)], ctc)
        run.model.train()
        run.step()
        assert any(event.kind in ("suspect", "rollback") for event in heard) == spoilt


def test_audits_leave_no_trace(rig):
    options = {"net": partial(Net, dropout=0.2)}
    stock = rig(**options)
    stock.model.norm.eval()
    for _ in range(70):
        stock.stock_step()
    expected, modes = (stock.fingerprint(), torch.rand(1)), []
    run = rig(**options)
    run.model.norm.eval()
    for _ in range(7):
        run.train(10, lambda model, batch: modes.append(model.training) or ctc(model, batch))
        run.guard.finish()
    assert (run.fingerprint(), torch.rand(1)) == expected and modes.count(False) > 100
    assert run.model.training and not run.model.norm.training


class Merging(torch.nn.Linear):
    """As icefall's LoRA layers, it adds to its weight in eval mode and takes that back."""

    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -0.1 if mode else 0.1
            self.merged = not mode
        return super().train(mode)


def test_a_module_that_acts_on_a_change_of_mode_is_put_back(rig):
    def net():
        model = Net()
        model.hidden = Merging(16, 16)
        return model

    run = rig(net=net)
    run.train(3)
    before = run.fingerprint()
    run.guard.finish()
    assert run.fingerprint() == before and not run.model.hidden.merged


def test_a_loss_that_no_order_of_the_input_changes_is_not_deaf(rig):
    run = rig(lr=1e-5, net=partial(Net, norm=False))
    for _ in range(12):
        run.step(loss_fn=lambda model, batch: model(batch["inputs"]).square().sum())
        run.guard.finish()
    assert not run.incidents()


def test_a_model_that_dies_young_is_not_hidden_by_a_loss_whose_weight_rises(rig):
    def loss_fn(model, batch):
        loss, info = ctc(model, batch)
        return loss * (4 if run.count > 200 else 1), info

    run = rig(net=partial(Net, norm=False))
    kill_layer(run)
    with pytest.raises(TrainingAborted, match="The model is dead"):
        run.train_epochs(4, 100, loss_fn=loss_fn)


def with_shifted_text(model, batch):
    return ctc(model, shift_text(copy.deepcopy(batch)))


def test_a_long_run_that_never_uses_its_audio_is_stopped_once(rig, monkeypatch):
    monkeypatch.setattr(damage, "LONGEST_PLATEAU", 120)
    run = rig()
    with pytest.raises(TrainingAborted, match="does not depend on the audio") as stop:
        run.train(400, with_shifted_text)
    assert run.count == 150 and (run.guard.rollbacks, run.guard.base_lr) == (0, 0.01)
    assert "these weights ignore the audio" in str(stop.value)

    checkpoint = torch.load(stop.value.last_good_checkpoint, weights_only=False)
    resumed = rig(checkpoint={**checkpoint, "count": run.count})
    assert torch.equal(resumed.weights(), run.weights())
    resumed.train(100, with_shifted_text)
    resumed.train(200)
    assert resumed.dev_loss() < 0.05 and not resumed.incidents("abort")


def test_a_run_that_leaves_its_plateau_in_time_is_left_alone(rig, monkeypatch):
    monkeypatch.setattr(damage, "LONGEST_PLATEAU", 200)
    run = rig()
    run.train(100, with_shifted_text)
    run.train(200)
    assert not run.incidents() and run.dev_loss() < 0.05


def test_a_loss_that_needs_training_mode_is_audited_in_it(run):
    def loss_fn(model, batch):
        assert model.training and torch.is_grad_enabled()
        return ctc(model, batch)

    run.train_epochs(2, 50, before=at(99, kill_layer), loss_fn=loss_fn)
    assert run.guard.rollbacks == 1 and run.dev_loss() < 0.1


@pytest.mark.parametrize(
    "scheduler",
    [
        partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=201),
        partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=60),
    ],
)
def test_fine_tuning_is_left_alone(rig, scheduler):
    pretrained = rig()
    pretrained.train(150)
    run = rig(net=lambda: pretrained.model, lr=0.03, scheduler=scheduler)

    def noisier(model, batch):
        batch["inputs"] += 0.3 * torch.randn_like(batch["inputs"])
        return ctc(model, batch)

    run.train_epochs(2, 100, loss_fn=noisier)
    assert not run.incidents() and run.status()["state"] == "finished"


def noisy(model, batch):
    """A task whose loss does not fall to zero."""
    seed = int(batch["supervisions"]["cut"][0].id.split("-")[0])
    noise = torch.randn(batch["inputs"].shape, generator=torch.Generator().manual_seed(seed))
    return ctc(model, {**batch, "inputs": batch["inputs"] + 0.25 * noise})


class SpoiltAdam(torch.optim.Adam):
    """Its state can hold a fault that does not depend on the rate, as ScaledAdam's can."""

    def step(self):
        super().step()
        last = self.param_groups[-1]["params"][-2]
        if self.state[last].get("is_spoilt"):
            last.data *= 0.5


def test_a_snapshot_that_fails_at_any_rate_is_given_up(rig):
    def spoil(run):
        run.optimizer.state[run.model.out.weight]["is_spoilt"] = True

    run = rig(optimizer=SpoiltAdam)
    step = run.optimizer.step
    run.optimizer.step = lambda: (step(), run.count == 150 and spoil(run))
    run.train_epochs(4, 50)
    assert [i["to_step"] for i in run.incidents("rollback")] == [150, 150, 100]
    assert run.dev_loss() < 0.05 and run.guard.base_lr == 0.0025


def test_a_steady_model_is_scored_without_loading_the_best_snapshot(rig, monkeypatch):
    run = rig(net=partial(Net, norm=False))
    run.train(100, noisy)
    for group in run.optimizer.param_groups:
        group["lr"] = 0.0
    run.train(100, noisy)
    loads, load = [], run.model.load_state_dict
    monkeypatch.setattr(run.model, "load_state_dict", lambda *a, **k: loads.append(load(*a, **k)))
    run.train(50, noisy)
    assert not loads and run.guard.state_dict()["snapshots"][-1]["step"] == 250


def test_a_loss_whose_weight_falls_hides_no_damage(rig):
    def loss_fn(model, batch):
        return ctc(model, batch)[0] * (1e-4 if run.count > 120 else 1)

    run = rig(net=partial(Net, norm=False), optimizer=partial(torch.optim.SGD, momentum=0.5))
    damage = at(121, lambda run: run.model.out.weight.data.mul_(0.1))
    run.train_epochs(4, 50, before=damage, loss_fn=loss_fn)
    assert [i["to_step"] for i in run.incidents("rollback")] == [100] and run.dev_loss() < 0.1


def test_finish_refuses_unsound_weights_and_leaves_the_last_good_ones(run):
    run.train(105)
    kill_layer(run)
    with pytest.raises(TrainingAborted, match="final weights are not sound") as caught:
        run.guard.finish()
    assert caught.value.last_good_checkpoint.endswith("checkpoint-100.pt")
    assert run.dev_loss() < 0.1 and run.status()["state"] == "stopped"


class RisingPenalty:
    """A loss with a penalty on the output's offset, which CTC itself cannot see."""

    weight = 0.1

    def __call__(self, model, batch):
        return ctc(model, batch)[0] * (1 + self.weight * model.out.bias.mean().item() ** 2)


def train_until_only_the_verdict_sees_damage(run, batches, last_weight):
    """The last step takes a snapshot of the damaged weights, which have just passed an audit."""
    loss_fn = RisingPenalty()
    for _ in batches:
        if run.count == 90:
            run.model.out.bias.data += 1
        run.step(loss_fn=loss_fn)
        if run.count == 100:
            loss_fn.weight = last_weight


@pytest.mark.parametrize("last_weight", [0.35, 4])
def test_a_failed_verdict_does_not_go_back_to_the_same_weights(rig, last_weight):
    run = rig(lr=1e-6, net=lambda: Net(norm=False))
    run.params["num_epochs"] = 1
    train_until_only_the_verdict_sees_damage(run, run.guard.batches(range(100)), last_weight)
    assert [i["to_step"] for i in run.incidents("rollback")] == [50]
    assert (run.params["batch_idx_train"], run.guard.base_lr) == (100, 1e-6)
    assert abs(run.model.out.bias.mean()) < 0.1


def test_weights_that_fail_the_verdict_are_not_offered_as_the_last_good_ones(rig):
    run = rig(lr=1e-6, net=lambda: Net(norm=False))
    train_until_only_the_verdict_sees_damage(run, range(100), last_weight=4)
    with pytest.raises(TrainingAborted) as stop:
        run.guard.finish()
    saved = torch.load(stop.value.last_good_checkpoint, weights_only=False)
    assert saved["batch_idx_train"] == 50
    assert abs(saved["model"]["out.bias"].mean()) < 0.1


def test_damage_after_the_last_step_costs_no_step(run):
    run.params["num_epochs"] = 1
    for _ in run.guard.batches(range(100)):
        run.step()
        if run.count == 100:
            kill_layer(run)
    assert [i["to_step"] for i in run.incidents("rollback")] == [100]
    assert run.count == 100 and run.dev_loss() < 0.1


def test_the_verdict_is_logged_once_and_is_no_incident(run, caplog):
    with caplog.at_level(logging.INFO):
        run.train_epochs(2, 25)
        run.guard.finish()
    (verdict,) = (line for line in caplog.messages if "verdict" in line)
    assert "sound" in verdict and verdict.endswith("epoch-2.pt") and not run.incidents()


def test_a_script_that_counts_epochs_from_zero(run):
    run.params["num_epochs"] = 2
    for run.params["cur_epoch"] in range(2):
        assert run.params["cur_epoch"] == 0 or run.status()["state"] == "running"
        for _ in run.guard.batches(range(3)):
            run.step()
    assert run.status()["state"] == "finished"


def test_an_epoch_without_a_batch_stops_the_run_unless_it_was_resumed_at_its_end(rig):
    with pytest.raises(TrainingAborted, match="no batch"):
        rig().train_epochs(2, 0)
    first = rig()
    first.train(3)
    resumed = rig(first.exp_dir, checkpoint=first.checkpoint())
    with pytest.raises(TrainingAborted, match="no batch"):
        resumed.train_epochs(3, 0)
    assert resumed.params["cur_epoch"] == 2


def test_a_listener_that_fails_does_no_harm(rig, caplog):
    run = rig(listeners=[lambda event: 1 / 0])
    assert run.step().applied and "ZeroDivisionError" in caplog.text
