"""Files as each format version wrote them. Never regenerate them: later code must read them."""

import json
import shutil
from pathlib import Path

from lhotse import CutSet
from lhotse.testing.dummies import dummy_cut

from icefall_stability import StableBucketingSampler, read_quarantine
from icefall_stability.cli import main

from .guard.rig import Eden, Rig

V1 = Path(__file__).parent / "stored" / "v1"


def sampler():
    cuts = CutSet.from_cuts(dummy_cut(n, duration=2.0) for n in range(40))
    return StableBucketingSampler(cuts, max_duration=20, shuffle=True)


def test_guard_state_ledger_and_quarantine(tmp_path):
    run = Rig(shutil.copytree(V1, tmp_path / "exp"), scheduler=Eden)
    run.guard.load_state_dict(json.loads((V1 / "guard.json").read_text()))
    assert (run.guard.base_lr, run.guard.rollbacks) == (0.0025, 1)
    assert run.guard.quarantined == read_quarantine(V1) == {"2-0"}
    assert run.step().applied


def test_sampler_state():
    resumed = sampler()
    resumed.load_state_dict(json.loads((V1 / "sampler.json").read_text()))
    assert sum(map(len, resumed)) == 20


def test_incidents(capsys):
    main(["doctor", str(V1), "--json"])
    kinds = {finding["kind"] for finding in json.loads(capsys.readouterr().out)["findings"]}
    assert kinds >= {"rollback", "quarantine"}
