"""The selftest passes here, and fails when the guard or a process does."""

import json
import multiprocessing
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from icefall_stability import Guard, GuardConfig, InputError
from icefall_stability.cli import main
from icefall_stability.selftest import cost, faults, healthy, loops, plan
from icefall_stability.selftest.bench import Bench, Failed
from icefall_stability.selftest.processes import Row, run_rows

from . import rows

CPU = torch.device("cpu")


@pytest.fixture
def bench(tmp_path):
    return Bench(CPU, tmp_path)


def test_every_row_passes_or_needs_a_gpu(capfd):
    status = main(["selftest", "--device", "cpu", "--json"])
    found = json.loads(capfd.readouterr().out)
    others = {row["name"]: row["detail"] for row in found["rows"] if row["status"] != "passed"}
    assert others == dict.fromkeys(
        ["step_cost", "device_side_assert", "ranks_step_cost"], "It needs a GPU."
    )
    assert (status, found["passed"], len(found["rows"])) == (0, True, 15)


def test_a_crash_costs_one_row_and_the_exit_status(monkeypatch, capfd):
    monkeypatch.setattr(plan, "ON_ONE_RANK", [Row("a", rows.crashes), Row("b", rows.fine)])
    assert main(["selftest", "--device", "cpu", "--world-size", "1"]) == 1
    table = " ".join(capfd.readouterr().out.split())
    assert "| a | FAILED | Its process died. | | b | passed | on cpu |" in table
    assert "Not run on this machine: ranks_healthy," in table and "last words" in table


def test_ranks_do_not_wait_for_one_that_failed():
    (result,) = run_rows([Row("a", rows.fails_on_rank_one)], [CPU, CPU])
    assert (result.status, result.detail) == ("failed", "It went wrong.")
    assert "fails_on_rank_one" in result.log and not multiprocessing.active_children()


def test_a_hang_is_ended():
    (result,) = run_rows([Row("a", rows.hangs)], [CPU], timeout=0.1)
    assert result.status == "failed" and not multiprocessing.active_children()


@pytest.mark.parametrize(
    ("row", "setting", "message"),
    [
        (healthy.healthy, {"clip_norm": 1.0}, "differ from the stock loop's"),
        (faults.rollback, {"make_up": False}, "No make_up incident"),
    ],
)
def test_a_row_fails_with_a_guard_that_does_otherwise(bench, monkeypatch, row, setting, message):
    monkeypatch.setattr(loops, "Guard", partial(Guard, config=GuardConfig(**setting)))
    with pytest.raises(Failed, match=message):
        row(bench)


def test_a_guard_that_takes_any_finite_gradient_fails_its_row(bench, monkeypatch):
    monkeypatch.setattr("icefall_stability.guard.compute.gradient_check.TOLERANCE", 1.0)
    with pytest.raises(Failed, match="A wrong gradient was accepted"):
        faults.gradient_check(bench)


class DiesOfABadIndex(TorchDispatchMode):
    """A simulated assert: the guilty call returns, and every later one raises."""

    dead = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if self.dead:
            raise RuntimeError("CUDA error: device-side assert triggered")
        try:
            return op(*args, **(kwargs or {}))
        except IndexError:
            self.dead = True
            return args[0]


def test_the_assert_row_on_a_simulated_dying_device(bench):
    with DiesOfABadIndex():
        assert "8 cuts were recorded" in faults.index_out_of_range(bench)


def test_the_assert_row_fails_where_the_device_lives_on(bench):
    with pytest.raises(Failed, match="raised nothing"):
        faults.index_out_of_range(bench)


def test_the_cost_row_on_a_small_stand_in(bench):
    assert "in 12 tensors and 10 s of audio" in cost.measure(bench, None, 1, blocks=1, turns=1)


@pytest.mark.parametrize(
    ("device", "world_size", "gpus", "expected"),
    [
        (None, None, 0, "cpu cpu"),
        (None, None, 1, "cuda:0"),
        (None, None, 8, "cuda:0 cuda:1"),
        ("cuda:1", 3, 3, "cuda:1 cuda:2 cuda:0"),
        ("cpu", 3, 1, "cpu cpu cpu"),
    ],
)
def test_devices(device, world_size, gpus, expected):
    assert " ".join(map(str, plan.choose_devices(device, world_size, gpus))) == expected


@pytest.mark.parametrize(
    ("device", "world_size", "gpus", "message"),
    [
        ("cuda", None, 0, "sees 0 GPU"),
        ("cuda:2", None, 2, "sees 2 GPU"),
        ("gpu", None, 1, "give cpu, cuda or cuda:N"),
        (None, 2, 1, "need a GPU each"),
        (None, 0, 0, "give 1 or more"),
    ],
)
def test_unusable_flags(device, world_size, gpus, message):
    with pytest.raises(InputError, match=message):
        plan.choose_devices(device, world_size, gpus)
