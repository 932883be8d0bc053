"""icefall's own scripts, patched, with real k2 on one and two ranks."""

import math
import re
import shutil

import pytest
import torch

from .icefall_recipes import MODELS, Recipe, make_corpora

pytestmark = pytest.mark.k2


def first_validation_loss(log):
    return float(re.search(r"validation: loss=([^,]+)", log)[1])


@pytest.fixture(scope="module")
def data(icefall_root, shared_data, tmp_path_factory):
    pytest.importorskip("k2")
    folder = tmp_path_factory.mktemp("data")
    return folder, make_corpora(shared_data / "an4", folder)


@pytest.fixture(scope="module", params=MODELS)
def recipes(request, icefall_root, data, tmp_path_factory):
    """Stock; patched but for the sampler; fully patched."""
    return [
        Recipe(icefall_root, request.param, tmp_path_factory.mktemp("recipe"), data[0], levels)
        for levels in ("", "helpers,guard", "helpers,sampler,guard")
    ]


@pytest.mark.parametrize("ranks", [1, 2])
def test_clean_data_gives_the_stock_run_bit_for_bit(recipes, ranks):
    stock, patched, _ = recipes
    exp = f"clean-{ranks}"
    stock.train(exp, "clean", ranks)
    patched.train(exp, "clean", ranks)
    theirs, ours = stock.load(exp), patched.load(exp)
    for part in ("model", "model_avg"):
        torch.testing.assert_close(ours[part], theirs[part], rtol=0, atol=0)
    states = [checkpoint["optimizer"]["state"] for checkpoint in (ours, theirs)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    for key in ("batch_idx_train", "train_loss", "best_valid_loss", "scheduler"):
        assert ours[key] == theirs[key], key
    assert ours["batch_idx_train"] >= 10 and not patched.incidents(exp)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_bad_cut_is_named_and_the_run_resumes_and_decodes(recipes, data, ranks):
    stock, _, patched = recipes
    exp, spoilt = f"dirty-{ranks}", data[1]
    done = stock.train(exp, "dirty", ranks, check=False)
    assert "SEEN" in done.stderr or "inf" in done.stderr, done.stderr[-3000:]
    assert not stock.is_finite(exp)

    workers = "--num-workers 2" if ranks == 1 else ""  # under mp.spawn each takes seconds to start
    patched.train(exp, "dirty", ranks, workers)
    named = {(i["kind"], cut) for i in patched.incidents(exp) for cut in i.get("cuts", ())}
    assert named == {("quarantine", spoilt["train"]), ("bad_validation_cut", spoilt["dev"])}
    assert patched.is_finite(exp) and math.isfinite(patched.load(exp)["best_valid_loss"])
    whole, before = patched.cuts_seen(exp), patched.load(exp)

    lower = before["base_lr"] / 2
    patched.train(exp, "dirty", ranks, f"{workers} --start-batch 5 --base-lr {lower}")
    rest = {key: cuts - {spoilt["train"]} for key, cuts in whole.items() if key[0] > 5}
    assert patched.cuts_seen(exp) == rest and len(rest) >= 5 * ranks
    rates = [c["optimizer"]["param_groups"][0]["lr"] for c in (before, patched.load(exp))]
    assert rates[1] == pytest.approx(rates[0] / 2)

    flags = "--epoch 1 --avg 1 --use-averaged-model 0" if ranks == 1 else "--iter 10 --avg 1"
    done = patched.run("decode.py", exp, "clean", f"{flags} --decoding-method greedy_search")
    assert done.returncode == 0, done.stderr[-3000:]
    assert list((patched.folder / exp / "greedy_search").glob("wer-summary-test-clean*"))


@pytest.mark.parametrize("recipes", ["zipformer"], indirect=True)
def test_repeated_tokens_that_pass_the_length_filter_are_named(recipes, data):
    stock, _, patched = recipes
    stock.train("ctc", "repeats", 1, "--use-ctc 1", check=False)
    assert stock.cuts_seen("ctc") and not stock.is_finite("ctc")
    patched.train("ctc", "repeats", 1, "--use-ctc 1")
    assert [incident["cuts"] for incident in patched.incidents("ctc")] == [[data[1]["train"]]]
    assert patched.is_finite("ctc")


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_rate_of_5_is_survived(recipes, ranks):
    stock, _, patched = recipes
    exp = f"fast-{ranks}"
    epochs = 3 * ranks  # two ranks take half the steps an epoch
    done = patched.train(exp, "clean", ranks, f"--base-lr 5 --num-epochs {epochs}")
    untrained = first_validation_loss(done.stderr)
    assert patched.is_finite(exp)
    assert {incident["kind"] for incident in patched.incidents(exp)} >= {"rollback"}
    assert not any(incident.get("cuts") for incident in patched.incidents(exp))

    # icefall's train_loss averages over lost steps too, so the stock script scores the weights.
    (stock.folder / exp).mkdir()
    shutil.copy(patched.folder / exp / f"epoch-{epochs}.pt", stock.folder / exp)
    done = stock.train(exp, "clean", 1, f"--start-epoch {epochs + 1} --num-epochs {epochs + 1}")
    final = first_validation_loss(done.stderr)
    assert final < 5 and final < untrained / 2


@pytest.mark.parametrize("recipes", ["zipformer"], indirect=True)
def test_after_a_rollback_across_epochs_every_file_is_there_to_average(recipes):
    patched, exp = recipes[2], "made-up"
    (patched.folder / exp).mkdir()
    (patched.folder / exp / "nan-at-48").touch()
    patched.train(exp, "clean", 1, "--num-epochs 3")
    (rollback,) = (i for i in patched.incidents(exp) if i["kind"] == "rollback")
    assert rollback["to_step"] == 32 and "epoch-2.pt" in rollback["message"]
    saved = [patched.load(exp, f"epoch-{n}") for n in (1, 2, 3)]
    found = [(c["batch_idx_train"], c["scheduler"]["epoch"]) for c in saved]
    assert found == [(found[0][0] * n, n - 1) for n in (1, 2, 3)]
    flags = "--epoch 3 --avg 2 --use-averaged-model 1 --decoding-method greedy_search"
    done = patched.run("decode.py", exp, "clean", flags)
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("recipes", ["zipformer"], indirect=True)
def test_after_sigterm_to_the_whole_job_the_same_command_goes_on(recipes, ranks):
    patched, exp = recipes[ranks], f"requeued-{ranks}"
    flags = "--num-workers 2" if ranks == 1 else ""
    patched.train(f"whole-{ranks}", "clean", ranks, flags)
    (patched.folder / exp).mkdir()
    (patched.folder / exp / "sigterm-at-7").touch()
    done = patched.train(exp, "clean", ranks, flags, check=False)
    assert done.returncode == 143, done.stderr[-3000:]
    # A rank that is behind gets the signal before step 7, and then none of them takes that step.
    saved_at = 7 if (patched.folder / exp / "checkpoint-7.pt").exists() else 6
    before = patched.cuts_seen(exp)
    patched.train(exp, "clean", ranks, flags)
    after = patched.cuts_seen(exp)
    assert min(after)[0] == saved_at + 1
    assert {**before, **after} == patched.cuts_seen(f"whole-{ranks}")


@pytest.mark.parametrize("recipes", ["zipformer"], indirect=True)
def test_watching_only_ends_as_the_stock_run_does_and_names_the_cut(recipes, data):
    stock, patched, _ = recipes
    theirs = stock.train("watched", "repeats", 1, "--use-ctc 1", check=False)
    ours = patched.train("watched", "repeats", 1, "--use-ctc 1 --guard-watch-only 1", check=False)
    losses = [re.findall(r"loss\[.*", done.stderr) for done in (theirs, ours)]
    assert ours.returncode == theirs.returncode and losses[0] == losses[1] != []
    first = patched.incidents("watched")[0]
    assert (first["would"], first["cuts"]) == ("quarantine", [data[1]["train"]])
