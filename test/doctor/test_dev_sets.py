"""Fine-tuning scripts log a validation line for each dev set."""

import math

import pytest

from .logs import kinds, learning, make_log


def fine_tuning(steps=5000, loss=learning, **dev_sets):
    def lines(step):
        said = []
        for name, valid in dev_sets.items():
            term = valid(step)
            total = term * (1.1 if step == 0 else 1.5)  # the weights change during the warm-up
            terms = f"loss={total:.4g}, simple_loss={term:.4g}, pruned_loss={term:.4g}"
            said.append(f"Validation on {name}: Epoch 1, validation: {terms}, over 9.00 frames. ")
        return "\nINFO [finetune.py:2] ".join(said)

    after = {step: lines(step) for step in range(0, steps, 500)}
    return make_log(loss, steps=steps, after=after, do_finetune=True)


def rising(step):
    return 0.2 + step / 3500


def test_what_it_gained_and_what_it_forgot(doctor, tmp_path):
    report = doctor(fine_tuning(old=rising, new=learning), "--html", tmp_path / "page.html")
    assert (report["status"], kinds(report)) == ("healthy", ["forgetting"])
    assert "forgot on old" in report["findings"][0]["message"]
    assert "gained on new" in report["findings"][0]["message"]
    assert [dev_set["name"] for dev_set in report["validation"]] == ["old", "new"]
    assert "validation on new" in (tmp_path / "page.html").read_text()


def test_the_warm_up_of_the_weights_is_not_forgetting(doctor):
    report = doctor(fine_tuning(old=lambda step: 0.2, new=learning))
    assert kinds(report) == ["fine_tuning"] and "held on old" in report["findings"][0]["message"]


def test_forgetting_is_no_sign_of_decay(doctor):
    log = fine_tuning(loss=lambda step: 0.3 if step < 2000 else 0.33, new=learning, old=rising)
    assert doctor(log)["status"] == "healthy"


@pytest.mark.parametrize("others", [{}, {"old": lambda step: 0.2}])
def test_a_fine_tuning_that_only_loses_is_degrading(doctor, others):
    report = doctor(fine_tuning(**others, new=rising))
    assert (report["status"], kinds(report)[0], report["flags"]) == ("degrading", "overfitting", [])


def test_a_nan_on_any_set_is_named(doctor):
    report = doctor(fine_tuning(**{"over all": lambda step: math.nan}, new=learning))
    assert kinds(report) == ["non_finite_validation"]
    assert "over all" in report["findings"][0]["message"]
