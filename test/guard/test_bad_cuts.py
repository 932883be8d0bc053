"""Bad cuts are named and left out, and the rest of the batch trains."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from icefall_stability import TrainingAborted, read_quarantine
from icefall_stability.testing import InfLoss, LossError, NanInput

from .rig import Net, Rig, ctc, ids, make_batch, make_unalignable, without


def nan_input(batch, rows):
    batch["inputs"][rows, 1] = torch.nan
    return batch


def huge_input(batch, rows):
    """The loss stays finite, and BatchNorm's variance does not."""
    batch["inputs"][rows, 1] = 1e25
    return batch


@settings(max_examples=25)
@given(
    rows=st.lists(st.integers(0, 11), min_size=1, max_size=6, unique=True),
    spoil=st.sampled_from([nan_input, huge_input, make_unalignable]),
    warm=st.integers(0, 2),
)
def test_the_step_equals_one_without_the_bad_cuts(tmp_path_factory, rows, spoil, warm):
    def train(batch):
        run = Rig(tmp_path_factory.mktemp("exp"), net=partial(Net, dropout=0.2))
        run.train(warm)
        return run, run.step(batch)

    run, step = train(spoil(make_batch(99, size=12), rows))
    assert step.applied and step.info["cuts"] == 12 - len(rows)
    assert run.guard.quarantined == {f"99-{row}" for row in rows}
    assert run.fingerprint() == train(without(make_batch(99, size=12), rows))[0].fingerprint()


@pytest.mark.parametrize("fault", [NanInput, InfLoss, LossError])
def test_rate_and_scale_stay(rig, fp16, fault):
    run = rig(**fp16(4.0))
    steps = run.train(8, faults=[fault(cut_id="5-3")])
    assert all(step.applied for step in steps)
    assert (run.guard.base_lr, run.scaler.get_scale()) == (0.01, 4.0)
    (incident,) = run.incidents()
    assert (incident["cuts"], incident["step"], incident["batch"]["size"]) == (["5-3"], 5, 8)


@pytest.mark.parametrize(
    "warm, size, rows", [(0, 8, [2]), (0, 1, [0]), (3, 1, [0]), (3, 4, [0, 1, 2])]
)
def test_extreme_input_is_caught_from_the_first_step(run, warm, size, rows):
    run.train(warm)
    batch = make_batch(50, size=size)
    batch["inputs"][rows] *= 32768 if warm or size > 1 else 1e8
    run.step(batch)
    assert run.guard.quarantined == {f"50-{row}" for row in rows}
    assert run.model.norm.running_var.max() < 2 and run.incidents()[0]["reason"] == "extreme_input"


def test_input_that_is_large_throughout_is_not_extreme(run):
    for number in range(5):
        batch = make_batch(number)
        batch["inputs"] *= torch.logspace(3, 5, 8)[:, None, None]
        assert run.step(batch).info["cuts"] == 8


def test_a_finite_loss_with_a_nan_gradient(run):
    def loss_fn(model, batch):
        kink = (model.out.bias * 0).abs().sqrt().sum() if "1-2" in ids(batch) else 0
        return ctc(model, batch)[0] + kink

    assert run.step(loss_fn=loss_fn).applied
    assert run.incidents("quarantine")[0]["reason"] == "non_finite_gradient"


def test_the_longest_cut_is_not_blamed_for_exploding_activations(run):
    def loss_fn(model, batch):  # as in a ReLU RNN, activations grow with each frame
        growth = model.out.weight.norm() / initial * 1.9
        return ctc(model, batch)[0] + 0 * growth ** batch["inputs"].shape[1]

    initial = run.model.out.weight.norm().item()
    run.train(12, loss_fn)
    steps = []
    for _ in range(3):
        batch = run.next_batch()
        batch["inputs"] = torch.nn.functional.pad(batch["inputs"], (0, 0, 0, 200))[:, :200]
        batch["supervisions"]["num_frames"][0] = 200
        steps.append(run.step(batch, loss_fn).reason)
    assert steps == ["non_finite", "non_finite", "divergence"] and not run.incidents("quarantine")


def test_repeated_tokens_that_pass_the_length_filter(run):
    batch = make_batch(1)
    batch["supervisions"]["num_frames"][7] = 10
    batch["supervisions"]["text"][7] = [1, 1, 2, 2, 3, 3, 4, 4]
    assert run.step(batch).applied and run.guard.quarantined == {"1-7"}


def test_one_in_sixteen_is_data_and_sixteen_is_not(run):
    run.train(3)
    assert run.step(make_unalignable(make_batch(50, size=16), [4])).applied
    before = run.fingerprint()
    step = run.step(make_unalignable(make_batch(51, size=16), range(16)))
    assert (step.reason, run.fingerprint()) == ("non_finite", before)
    assert run.guard.quarantined == {"50-4"}


def test_a_cut_alone_is_blamed_only_if_the_model_works_on_another(run):
    run.train(2)
    run.step(make_batch(50, size=1), lambda model, batch: ctc(model, batch)[0] * torch.inf)
    run.step(make_unalignable(make_batch(51, size=1), [0]))
    assert run.guard.quarantined == {"51-0"}


@pytest.mark.parametrize("spoil", [nan_input, make_unalignable])
@pytest.mark.parametrize("size", [2, 4, 16])
def test_mostly_bad_data_stops_early(run, spoil, size):
    with pytest.raises(TrainingAborted, match="Too many cuts are bad(.|\n)*not the learning rate"):
        for number in range(25):
            bad = (torch.rand(size) < 0.6).nonzero().flatten().tolist()
            run.step(spoil(make_batch(number, size=size), bad))
    assert run.guard.rollbacks == 0 and run.is_finite()


@pytest.mark.parametrize("share", [0.3, 0.6])
def test_bad_data_late_in_the_run_stops_it_too(run, share):
    run.train(30)
    with pytest.raises(TrainingAborted, match="Too many cuts are bad"):
        for number in range(100, 160):
            bad = (torch.rand(16) < share).nonzero().flatten().tolist()
            run.step(make_unalignable(make_batch(number, size=16), bad))
    assert run.guard.rollbacks == 0 and run.guard.quarantined


def test_a_short_stretch_of_mostly_bad_cuts_costs_only_those_cuts(run):
    run.train(100)
    for number in range(200, 206):
        assert run.step(make_unalignable(make_batch(number), range(1, 7))).applied
    assert run.guard.rollbacks == 0 and len(run.guard.quarantined) == 6 * 6


def test_two_wholly_bad_batches_do_not_stop_a_young_run(run):
    run.train(3)
    for number in (50, 51):
        assert not run.step(nan_input(make_batch(number, size=16), list(range(16)))).applied
    assert all(step.applied for step in run.train(20)) and len(run.guard.quarantined) == 32


def test_a_model_that_comes_to_fail_on_most_cuts_is_rolled_back(run):
    """Three cuts of each batch work as before, so at first sight the other cuts are bad."""

    def loss_fn(model, batch):
        loss = ctc(model, batch)[0]
        fails = any(name[-1] not in "014" for name in ids(batch))
        return loss * torch.inf if fails and model.embed.bias[1] == 0 else loss

    run.train(30, loss_fn)
    run.model.embed.bias.data[1] = 0
    run.train(10, loss_fn)
    assert run.guard.rollbacks == 1 and not run.guard.quarantined


def test_a_loss_that_comes_to_fail_on_some_cuts_has_them_named(run):
    """As when a recipe goes over from CTC to MMI. The batch before would now fail too."""

    def loss_fn(model, batch):
        fails = any(name.endswith("-3") for name in ids(batch))
        return ctc(model, batch)[0] * (torch.inf if fails else 1)

    run.train(30)
    assert all(step.applied for step in run.train(5, loss_fn))
    assert run.guard.quarantined == {f"{number}-3" for number in range(31, 36)}


def test_a_run_with_no_cut_left_does_not_idle_on(rig):
    run = rig(max_bad_share=1)
    run.train(3)
    with pytest.raises(TrainingAborted, match="No cut was left to train on"):
        for number in range(100, 200):
            run.step(nan_input(make_batch(number), list(range(8))))


def test_a_few_percent_of_bad_cuts_never_stop_the_run(run):
    expected = set()
    for number in range(150):
        bad = (torch.rand(8) < 0.04).nonzero().flatten().tolist()
        expected.update(f"{number}-{row}" for row in bad)
        assert run.step(make_unalignable(make_batch(number), bad)).applied
    assert run.guard.quarantined == expected


def test_empty_transcripts(run):
    batch = make_unalignable(make_batch(1), [0])
    batch["supervisions"]["text"][1] = []
    assert run.step(batch).applied and run.guard.quarantined == {"1-0"}
    batch = make_batch(2)
    batch["supervisions"]["text"] = [[]] * 8
    step = run.step(batch)
    assert step.reason == "error" and run.guard.quarantined == {"1-0"}
    assert "no tokens in the batch" in run.incidents("skip")[0]["message"]
    assert f"loss[{step.info}]" and run.step().info + step.info == {"cuts": 8}


def test_a_bug_is_raised_as_itself(run):
    def buggy(model, batch):
        raise KeyError("typo")

    with pytest.raises(KeyError, match="typo"):
        run.step(loss_fn=buggy)
    run.train(2)
    assert [step.reason for step in run.train(2, buggy)] == ["error"] * 2
    with pytest.raises(KeyError, match="typo"):
        run.step(loss_fn=buggy)
    assert not run.guard.quarantined


def test_a_passing_fault_costs_nothing(rig):
    run, clean, calls = rig(), rig(), []

    def once(model, batch):
        calls.append(1)
        return ctc(model, batch)[0] * (torch.nan if len(calls) == 1 else 1)

    run.step(loss_fn=once), clean.step()
    assert run.fingerprint() == clean.fingerprint() and not run.guard.quarantined
    assert [(i["kind"], i["count"]) for i in run.incidents()] == [("retry", 1)]


def test_supervisions_stay_with_their_rows(run):
    batch = make_batch(1, size=4)
    owners = [0, 0, 2, 3]  # two, none, one and one
    sups = batch["supervisions"]
    sups["sequence_idx"] = torch.tensor(owners)
    sups["cut"] = [sups["cut"][row] for row in owners]
    batch["inputs"][:, 0, 0] = torch.arange(4.0)
    batch["speaker"] = torch.arange(4)
    seen = []

    def loss_fn(model, part):
        rows = part["inputs"][:, 0, 0]
        assert rows.tolist() == part["speaker"].tolist()
        named = [f"1-{int(rows[i])}" for i in part["supervisions"]["sequence_idx"]]
        seen.append(named == ids(part))
        loss = model(part["inputs"]).square().sum() * (torch.inf if "1-2" in named else 1)
        part["supervisions"].clear(), part["speaker"].zero_()  # recipes change their batch
        return loss

    assert run.step(batch, loss_fn).applied
    assert run.guard.quarantined == {"1-2"} and len(seen) > 3 and all(seen)


def test_without_cuts_rows_are_dropped_unnamed(run):
    batch = make_unalignable(make_batch(1), [2])
    del batch["supervisions"]["cut"]
    assert run.step(batch).info["cuts"] == 7 and not run.guard.quarantined
    assert "return_cuts=True" in run.incidents()[0]["message"]


def test_the_list_outlives_the_process_and_obeys_edits(rig):
    run = rig()
    run.step(nan_input(make_batch(1), [0, 1]))
    assert read_quarantine(run.exp_dir) == rig(run.exp_dir).guard.quarantined == {"1-0", "1-1"}

    path = run.exp_dir / "stability" / "quarantine.txt"
    lines = [line for line in path.read_text().splitlines() if not line.startswith("1-0")]
    path.write_bytes("\r\n".join([*lines, "", " 1-5 ", "a b#c # mine"]).encode("utf-8-sig"))
    again = rig(run.exp_dir, checkpoint=run.checkpoint())
    assert again.guard.quarantined == {"1-1", "1-5", "a b#c"}
    assert again.step(nan_input(make_batch(1), [7])).info["cuts"] == 5
    assert "a b#c # mine" in path.read_text() and "1-7" in read_quarantine(path)
    assert rig(checkpoint=run.checkpoint()).guard.quarantined == {"1-0", "1-1"}


def test_validation_leaves_out_and_names_bad_cuts(run):
    run.train(3)
    run.model.eval()
    loss_only = lambda model, batch: ctc(model, batch)[0]  # noqa: E731
    dev = [nan_input(make_batch(70), [1]), make_unalignable(make_batch(71), [2])]
    clean = [without(make_batch(70), [1]), without(make_batch(71), [2])]
    expected = sum(loss_only(run.model, batch).item() for batch in clean)
    assert run.guard.validate(dev, loss_only) == pytest.approx(expected)
    assert run.guard.validate(dev, ctc) == run.guard.validate(clean, ctc) == {"cuts": 14}
    assert [i["cuts"] for i in run.incidents()] == [["70-1"], ["71-2"]]
    assert run.guard.validate([nan_input(make_batch(72), list(range(7)))], ctc) is None
