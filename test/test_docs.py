"""The docs' examples run, their links lead somewhere, and their lists are complete."""

import dataclasses
import json
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from icefall_stability import GuardConfig, events, read_quarantine

from .stored.program import write_corpus

ROOT = Path(__file__).parents[1]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("egs/*/README.md")])


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for code in examples(page):
        exec(compile(code, name(page), "exec"), namespace)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def incident_kinds():
    """Each with the keys that its lines in ``incidents.jsonl`` can have."""
    kinds = {}
    for event in vars(events).values():
        if isinstance(event, type) and hasattr(event, "kind") and event.level >= logging.WARNING:
            kinds.setdefault(event.kind, set()).update(event.keys.split())
    return kinds


def test_each_kind_of_incident_has_its_entry():
    page = (ROOT / "docs" / "incidents.md").read_text()
    entries = dict(re.findall(r"^### `(\w+)`\n(.*?)(?=^##|\Z)", page, re.MULTILINE | re.DOTALL))
    assert set(entries) == set(incident_kinds())
    for kind, entry in entries.items():
        assert f"Stability guard: {kind} at step " in entry, kind
        assert all(f"**{part}:**" in entry for part in ("Done", "Cost", "Next")), kind


def test_each_key_of_an_incident_is_in_the_formats():
    rows = re.findall(r"^\|(.*?)\|(.*)", (ROOT / "docs" / "formats.md").read_text(), re.MULTILINE)
    for kind, keys in incident_kinds().items():
        listed = "".join(rest for first, rest in rows if f"`{kind}`" in first)
        assert listed and keys <= set(re.findall(r"`(\w+)`", listed)), kind


def test_each_setting_is_in_the_guards_table():
    listed = re.findall(r"^\| `(\w+)` \|", (ROOT / "docs" / "guard.md").read_text(), re.MULTILINE)
    assert {field.name for field in dataclasses.fields(GuardConfig)} <= set(listed)


@pytest.fixture
def script():
    return next(c for c in examples(ROOT / "docs" / "adopting.md") if c.startswith("# train.py"))


def test_the_complete_script_goes_on_with_a_lower_base_lr(script, tmp_path, monkeypatch):
    def train(flags):
        flags += " --manifest-dir data --exp-dir exp --feature-dim 6 --max-duration 2"
        args = names["get_parser"]().parse_args(flags.split())
        names["run"](0, args, f"file://{tmp_path}/ranks-{args.start_batch}")
        return torch.load(f"exp/epoch-{args.num_epochs}.pt", weights_only=False)

    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path / "data")
    exec(script, names := {"__name__": "example"})
    first = train("--num-epochs 1 --save-every-n 5")
    second = train("--num-epochs 2 --start-batch 5 --base-lr 0.005")
    assert second["batch_idx_train"] == 2 * first["batch_idx_train"]
    assert second["stability"]["ledger"]["run"] == first["stability"]["ledger"]["run"]
    assert second["scheduler"]["base_lrs"] == [0.005]


def test_the_complete_script_survives_bad_cuts_and_a_signal_on_two_ranks(script, tmp_path):
    (tmp_path / "train.py").write_text(script)
    corpus, exp_dir = write_corpus(tmp_path / "data"), tmp_path / "exp"
    for cut_id in ("train-7", "dev-2"):
        np.save(corpus / f"{cut_id}.npy", np.load(corpus / f"{cut_id}.npy") * np.nan)
    flags = "--manifest-dir data --exp-dir exp --world-size 2 --feature-dim 6 --max-duration 2"
    flags += f" --num-epochs 20 --use-fp16 {int(hasattr(torch.amp, 'GradScaler'))}"

    def job(until=None):
        command = [sys.executable, "train.py", *flags.split()]
        env = {**os.environ, "PYTHONPATH": str(ROOT), "CUDA_VISIBLE_DEVICES": ""}
        log = ""
        with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE) as process:
            for line in map(bytes.decode, process.stderr):
                log += line
                if until and until in line:
                    process.terminate()
        status = json.loads((exp_dir / "stability" / "status.json").read_text())
        return process.returncode, status, log

    code, status, first = job(until="epoch-2.pt")
    assert (code, status["state"]) == (143, "preempted"), first
    assert "Left out of validation: 1 cut (dev-2)" in first
    code, status, second = job()
    assert (code, status["state"], status["checkpoint"]) == (0, "finished", "exp/epoch-20.pt")
    assert "The run goes on from exp/" in second
    assert read_quarantine(exp_dir) == {"train-7"}
    before, after = (torch.load(exp_dir / f"epoch-{n}.pt", weights_only=False) for n in (1, 20))
    assert after["batch_idx_train"] == 20 * before["batch_idx_train"]
    losses = [float(loss) for loss in re.findall(r"validation: loss=(\S+)", first + second)]
    assert losses[-1] < losses[0] / 10
