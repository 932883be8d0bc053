"""The two kinds of collapse in a stock log, and the guard's failure records."""

import json
import math
import os

import pytest

from icefall_stability.cli import main

from .logs import decaying, kinds, learning, make_log
from .test_page import MARKUP, Page


def collapsing(loss, *norms, **params):
    """``norms`` give the median gradient norm of each group of parameters by step."""
    head = "2024-01-01 00:00:00,000 WARNING [optim.py:1] "
    line = "Clipping_scale=2.0, grad-norm quartiles 1.0e+00 1.0e+00 {:.3e} 9.0e+09 9.0e+09, "
    said = {
        step: f"\n{head}".join(line.format(norm(step)) for norm in norms)
        for step in range(100, 11_000, 100)
    }
    return make_log(
        lambda step: loss(step) if step < 10_900 else math.nan,
        steps=11_000,
        scale=lambda step: 2.0 ** min(4, (10_800 - step) // 5),
        after=said if norms else None,
        done=False,
        use_fp16=True,
        **params,
    )


def flat(step):
    return 40.0 if step < 1000 else 160.0  # healthy runs rise like this after their warm-up


def growing(step):
    return 160.0 * 2 ** max(0, (step - 9000) / 400)


@pytest.mark.parametrize(
    "loss, norms, kind, flag",
    [
        (learning, [flat], "range", "--use-fp16"),
        (learning, [lambda step: 2.0, flat], "range", "--use-fp16"),
        (decaying, [growing], "runaway", "--base-lr"),
        (learning, [growing], "unclear", "--base-lr"),
        (decaying, [flat], "unclear", "--base-lr"),
        (learning, [], "unclear", "--base-lr"),
    ],
)
def test_the_kind_picks_the_remedy(doctor, loss, norms, kind, flag):
    report = doctor(collapsing(loss, *norms))
    assert (kinds(report)[0], report["collapse"]) == ("scale_collapse", kind)
    assert {"--use-fp16", "--base-lr"} & set(report["flags"]) == {flag}


def test_bf16_does_not_run_out_of_range(doctor):
    assert doctor(collapsing(learning, flat, use_bf16=True))["collapse"] == "unclear"


@pytest.mark.parametrize("rate, lower", [(0.045, "0.04"), (0.02, "0.01"), (0.0045, "0.00225")])
def test_a_runaway_gets_the_rate_that_the_helpers_give(doctor, rate, lower):
    assert doctor(collapsing(decaying, growing, base_lr=rate))["flags"][-2:] == ["--base-lr", lower]


def record(exp_dir, step, **changes):
    folder = exp_dir / "stability" / "failures" / f"step-{step}"
    folder.mkdir(parents=True)
    history = {
        "steps": [100, 200, 300, 400],
        "activations": {"embed": [150, 900, 6550.4, "inf"], "out": [9, None, 12, "inf"]},
        "gradient_shares": {"embed": [0.3, 0.6, 0.9, None], "out": [0.7, 0.4, 0.1, None]},
    }
    fields = {
        **{"version": 1, "step": step, "event": "rollback", "kind": "runaway"},
        **{"message": "Back to step 100.", "first_non_finite": "embed.conv", "cuts": ["a", "b"]},
        "grew": [{"module": "embed", "since_step": 100, "from": 150, "to": 6550.4}],
        "history": history,
    }
    (folder / "record.json").write_text(json.dumps({**fields, **changes}))
    (folder / "replay.pt").touch()
    return folder


@pytest.fixture
def exp_dir(tmp_path):
    (tmp_path / "my exp").mkdir()
    (tmp_path / "my exp" / "log-train").write_text(make_log(steps=900))
    return tmp_path / "my exp"


def test_the_latest_record_is_told_and_all_are_listed(doctor, exp_dir):
    os.utime(record(exp_dir, 700, kind="accident") / "record.json", (1, 1))
    folder = record(exp_dir, 400)  # after the rollback from step 700
    report = doctor(exp_dir)
    assert (report["status"], kinds(report)) == ("healthy", ["failure_record"])
    (finding,) = report["findings"]
    for part in ("running away", "embed.conv", "150 to 6,550 since step 100", "10%", "90%"):
        assert part in finding["message"]
    assert f"--guard-replay '{folder}'" in finding["advice"]
    assert [failure["step"] for failure in report["failures"]] == [700, 400]
    assert report["failures"][1]["largest_activation"]["headroom"] == pytest.approx(10)


def test_the_page_charts_the_headroom_and_names_stay_text(doctor, exp_dir, tmp_path):
    history = {"steps": [1, 2], "activations": {MARKUP: [5, "inf"]}, "gradient_shares": {}}
    record(exp_dir, 2, history=history, message=MARKUP, cuts=[MARKUP], first_non_finite=MARKUP)
    doctor(exp_dir, "--html", tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text())
    assert "Headroom to the limit of fp16" in page.values("aria-label")
    assert MARKUP in page.text and "65,504" in page.text
    assert not {"script", "img"} & {tag for tag, _ in page.tags}


@pytest.mark.parametrize("values", [[], [None], ["inf"], [0], [1e-320, 1e300], [math.nan, -1]])
@pytest.mark.filterwarnings("error::RuntimeWarning", "error:.*(layout|axis|scale)")
def test_odd_samples_still_draw(doctor, exp_dir, tmp_path, values):
    samples = {"a": values}
    record(
        exp_dir, 2, history={"steps": [1, 2], "activations": samples, "gradient_shares": samples}
    )
    report = doctor(exp_dir, "--html", tmp_path / "page.html")
    assert json.dumps(report, allow_nan=False) and "failure_record" in kinds(report)


@pytest.mark.parametrize("text", ["", '{"version": 1, "st', "[]", '{"version": 1, "history": 3}'])
def test_a_damaged_record_is_passed_over(doctor, exp_dir, text):
    (record(exp_dir, 400) / "record.json").write_text(text)
    assert kinds(doctor(exp_dir)) == ["unreadable_record"]


def test_a_record_of_a_later_release_is_refused(exp_dir, capsys):
    record(exp_dir, 400, version=99)
    assert main(["doctor", str(exp_dir)]) == 2
    assert "Upgrade" in capsys.readouterr().err
