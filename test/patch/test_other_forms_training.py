"""Real SSL, TTS and Whisper scripts, and one that tests its own loss, train as they did."""

import json
import os
from pathlib import Path

import pytest
import torch

from .icefall_recipes import make_corpora
from .other_forms import FORMS, make_manifests, train


@pytest.fixture(scope="module")
def data(shared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    spoilt = make_corpora(shared_data / "an4", folder)["train"]
    make_manifests(folder, spoilt)
    return folder, spoilt


@pytest.fixture(params=FORMS)
def script(request):
    form = FORMS[request.param]
    if request.param == "zipvoice" and not os.environ.get("ZIPVOICE_ROOT"):
        pytest.skip("set ZIPVOICE_ROOT to a checkout of k2-fsa/ZipVoice")
    if request.param == "zipvoice":
        return form, Path(os.environ["ZIPVOICE_ROOT"])
    root = request.getfixturevalue("icefall_root")
    if form.needs_k2:
        pytest.importorskip("k2")
    if request.param == "f5-tts" and not hasattr(torch.amp, "GradScaler"):
        pytest.skip("needs torch 2.3")
    return form, root


def incidents(exp):
    path = exp / "stability" / "incidents.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_clean_data_gives_the_stock_run_bit_for_bit(script, request, tmp_path):
    clean = request.getfixturevalue("data")[0] / "clean"
    theirs = train(*script, clean, tmp_path / "stock", patched=False)
    ours = train(*script, clean, tmp_path / "patched", patched=True)
    torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0)
    states = [checkpoint["optimizer"]["state"] for checkpoint in (ours, theirs)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    for key in ("batch_idx_train", "train_loss", "best_valid_loss"):
        assert ours[key] == theirs[key], key
    assert states[0] and ours["batch_idx_train"] >= 6
    assert not any(incident.get("cuts") for incident in incidents(tmp_path / "patched"))


def test_a_bad_cut_is_named(script, request, tmp_path):
    folder, spoilt = request.getfixturevalue("data")
    final = train(*script, folder / "dirty", tmp_path / "exp", patched=True)
    assert {cut for found in incidents(tmp_path / "exp") for cut in found.get("cuts", ())} == {
        spoilt
    }
    assert all(tensor.isfinite().all() for tensor in final["model"].values())
