"""The model is judged on older batches, so bad data is told from a bad model."""

import logging
import shutil
from functools import partial

import pytest
import torch
from torch import nn

from icefall_stability import TrainingAborted

from .rig import Net, at, ctc, kill_layer, make_batch, shift_text

NO_NORM = partial(Net, norm=False)


def other_features(batch):
    return {**batch, "inputs": batch["inputs"].flip(-1)}


def other_scale(batch):
    return {**batch, "inputs": batch["inputs"] + 20}


def train(run, epochs, spoil, where, length=50):
    """Batches count from 1 through the whole run, and those in ``where`` are spoilt."""
    run.params["num_epochs"] = epochs
    for run.params["cur_epoch"] in range(1, epochs + 1):
        for _ in run.guard.batches(range(length)):
            batch = run.next_batch()
            run.step(spoil(batch) if run.count + 1 in where else batch)


def batch_numbers(cut_ids):
    return {int(cut_id.split("-")[0]) for cut_id in cut_ids}


@pytest.mark.parametrize(
    "spoil, net, where",
    [
        (shift_text, NO_NORM, range(265, 301)),
        (other_features, NO_NORM, range(160, 240)),
        (other_scale, Net, range(270, 301)),
    ],
)
def test_harmful_data_is_named_and_rolled_back_at_the_same_rate(rig, spoil, net, where):
    run = rig(net=net)
    train(run, 6, spoil, where)
    (rollback,), (harmful,) = run.incidents("rollback"), run.incidents("harmful_data")
    assert rollback["cause"] == "harmful_data" and where[0] - 50 <= rollback["to_step"] < where[0]
    assert batch_numbers(harmful["cuts"]) <= set(where[:5])
    assert batch_numbers(run.guard.quarantined) <= set(where)
    assert run.guard.base_lr == 0.01 and run.dev_loss() < 0.05


def test_harmful_data_past_the_cap_stops_with_a_good_checkpoint(rig):
    run = rig(net=NO_NORM, max_bad_share=0.02)
    with pytest.raises(TrainingAborted, match="reject-harmful-data 0") as caught:
        train(run, 6, other_features, range(160, 1000))
    run.model.load_state_dict(
        torch.load(caught.value.last_good_checkpoint, weights_only=False)["model"]
    )
    assert run.dev_loss() < 0.2 and run.params["batch_idx_train"] < 160


def test_a_run_that_is_meant_to_move_says_what_it_has_forgotten(rig, caplog):
    caplog.set_level(logging.INFO)
    run = rig(net=NO_NORM, reject_harmful_data=False)
    train(run, 7, other_features, range(160, 1000))
    assert {i["kind"] for i in run.incidents()} <= {"spike"}
    assert "its loss on the earlier data has risen" in caplog.text


def test_a_reference_of_bad_batches_is_drawn_anew(rig):
    run = rig(net=NO_NORM)
    train(run, 5, shift_text, range(50))
    assert not run.guard.rollbacks and not run.guard.quarantined and run.dev_loss() < 0.05


def test_a_low_loss_is_not_health(rig):
    """The dead model's loss is no higher than that of the good one, which is too sure of itself."""

    def noisy(model, batch):
        rng = torch.Generator().manual_seed(0)
        noise = 0.45 * torch.randn(batch["inputs"].shape, generator=rng)
        return ctc(model, {**batch, "inputs": batch["inputs"] + noise})

    pretrained = rig(net=NO_NORM)
    pretrained.train(150)
    run = rig(net=lambda: pretrained.model, lr=1e-4)
    run.train(5, noisy)
    run.model.embed.weight.data *= 1e-3
    with pytest.raises(TrainingAborted, match="The model is dead"):
        run.guard.finish()
    assert run.dev_loss() < 0.05


def test_a_run_that_has_learnt_next_to_nothing_is_not_sound(rig):
    with pytest.raises(TrainingAborted, match="does not depend on the audio"):
        rig(lr=1e-7, net=NO_NORM).train_epochs(3, 100)


def test_a_run_that_has_learnt_only_a_little_is_not_called_sound(rig, caplog):
    def mostly_guesses(model, batch):
        return ctc(model, batch)[0] + 10 * batch["supervisions"]["num_frames"].sum()

    caplog.set_level(logging.INFO)
    rig(net=NO_NORM).train_epochs(2, 30, loss_fn=mostly_guesses)
    assert "ALMOST NO USE OF ITS AUDIO" in caplog.text and "are sound" not in caplog.text


class OtherInEvalMode(Net):
    """As icefall's reworked Conformer in its warm-up: only training scales a branch down."""

    def __init__(self):
        super().__init__(norm=False)
        self.count = 0

    def forward(self, x):
        self.count += 1  # as icefall's ActivationBalancer does, in either mode
        scores = super().forward(x)
        return scores if self.training else -scores


def test_a_model_that_is_another_in_eval_mode_is_left_alone(rig):
    run = rig(net=OtherInEvalMode)
    run.train_epochs(3, 100)
    assert not run.incidents() and run.model.count == 300


def test_an_audit_keeps_no_activations(run):
    def loss_fn(model, batch):
        loss, info = ctc(model, batch)
        if not model.training:
            with pytest.raises(Exception):  # noqa: B017 (each torch has words of its own)
                torch.autograd.grad(loss, model.out.weight)
            audited.append(loss.requires_grad)
        return loss, info

    audited = []
    run.train(8, loss_fn)
    assert audited and all(audited)


@pytest.mark.parametrize("can_be_stored", [True, False])
def test_a_restart_with_no_step_left_still_audits(rig, can_be_stored):
    first = rig()
    for _ in range(120):
        first.step({**first.next_batch(), "extra": None if can_be_stored else lambda: None})
    assert any(first.exp_dir.glob("stability/reference/*")) == can_be_stored
    kill_layer(first)
    second = rig(first.exp_dir, checkpoint=first.checkpoint())
    second.params["num_epochs"], steps = 1, []

    class Loader:
        """It was at its end when the run was saved."""

        lengths = iter([0, 50, 50])

        def __iter__(self):
            return iter(range(next(self.lengths)))

    for _ in second.guard.batches(Loader()):
        steps.append(second.step())
    assert steps[0].reason == "audit" and second.guard.rollbacks == 1
    assert second.params["batch_idx_train"] == 120 and second.dev_loss() < 0.05


def test_recorded_losses_serve_where_the_snapshots_are_lost(run):
    run.train(120)
    shutil.rmtree(run.exp_dir / "stability" / "snapshots")
    run.model.out.weight.data = run.model.out.weight.data.roll(1, 0)
    with pytest.raises(TrainingAborted, match="no snapshot to return to"):
        run.guard.finish()


def test_weights_that_cannot_be_audited_are_not_called_sound(rig):
    first = rig()
    first.train(5)
    with pytest.raises(TrainingAborted, match="could not be audited"):
        rig(first.exp_dir, checkpoint=first.checkpoint()).guard.finish()


def test_weights_that_cannot_be_saved_are_no_success(run, full_disk):
    run.train(5)
    with full_disk(bytes_left=2000), pytest.raises(TrainingAborted, match="could not be saved"):
        run.train_epochs(1, 2)


def test_the_final_weights_are_on_disk_before_the_script_saves_them(run):
    run.params["num_epochs"] = 1
    for _ in run.guard.batches(range(5)):
        run.step()
    saved = torch.load(run.status()["checkpoint"], weights_only=False)
    torch.testing.assert_close(saved["model"], run.model.state_dict())
    assert run.status()["checkpoint"].endswith("epoch-1.pt")


def test_a_script_that_may_count_from_zero_gets_its_verdict(run):
    run.params["num_epochs"] = 5
    for run.params["cur_epoch"] in range(2, 5):
        for _ in run.guard.batches(range(40)):
            at(120, kill_layer)(run)
            run.step()
    assert run.dev_loss() < 0.05 and run.status()["state"] == "finished"


def validate(run, batches, loss_fn=ctc):
    run.model.eval()
    info = run.guard.validate(batches, loss_fn)
    run.model.train()
    return info


def test_a_dev_loss_that_ends_far_above_its_lowest_is_in_the_verdict(rig):
    run, dev = rig(net=NO_NORM), [other_features(make_batch(10**6))]
    run.params["num_epochs"] = 4
    for run.params["cur_epoch"] in range(1, 5):
        for _ in run.guard.batches(range(3 if run.params["cur_epoch"] == 1 else 30)):
            run.step()
        validate(run, dev), validate(run, [make_batch(7, size=4)])
        torch.save(run.checkpoint(), run.exp_dir / f"epoch-{run.params['cur_epoch']}.pt")
    verdict = run.status()["verdict"]
    assert "are sound" not in verdict and "at step 33." in verdict and "epoch-2.pt" in verdict
    assert not run.incidents()


def test_a_validation_that_loses_many_more_cuts_is_no_new_best(run):
    def fails_on_the_hardest(model, batch):
        loss, info = ctc(model, batch)
        is_hard = any(cut.id in ("7-0", "7-1") for cut in batch["supervisions"]["cut"])
        return loss * (torch.nan if is_hard else 1), info

    run.train(3)
    assert validate(run, [make_batch(7)]) == {"cuts": 8}
    assert torch.tensor(validate(run, [make_batch(7)], fails_on_the_hardest)["cuts"]).isnan()


def test_a_second_stage_has_none_of_the_first_ones_snapshots(rig):
    first = rig(net=lambda: nn.Sequential(Net()))
    first.train(60)
    second = rig(first.exp_dir, net=lambda: nn.Sequential(Net()), checkpoint=first.checkpoint())
    second.params["batch_idx_train"] = 0
    second.train(3)
    second.model[0].out.weight.data[0] = torch.nan
    assert second.step().rolled_back and second.params["batch_idx_train"] == 0
    assert torch.equal(second.weights(), first.weights())
