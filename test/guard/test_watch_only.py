"""``watch_only`` trains as the stock loop does, even on faults, and says what it would do."""

from functools import partial

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

from icefall_stability.testing import (
    GradientSpike,
    InfLoss,
    LossError,
    NanInput,
    OutOfMemory,
    inject,
)

from .processes import exit_codes, join, start
from .rig import Eden, Net, Rig, Wide, at, ctc, kill_layer, make_unalignable, nan_weight

DROPOUT = partial(Net, dropout=0.2)


def side_by_side(rig, steps, faults=list, before=lambda run: None, options=dict, **config):
    """Returns the watched run, after checking each of its steps against the stock loop's."""
    prints = {}
    for watched in (False, True):
        run = rig(**{"net": DROPOUT, "scheduler": Eden, **options()}, watch_only=True, **config)
        planted, prints[watched] = faults(), []
        for _ in range(steps):
            before(run)
            if watched:
                run.step(faults=planted)
            else:
                spoilt = inject(planted, run.count + 1, run.next_batch(), ctc)
                run.stock_step(*spoilt, clip=config.get("clip_norm"))
            scale = run.scaler and run.scaler.get_scale()
            prints[watched].append((run.fingerprint(), scale, torch.rand(1).item()))
    assert prints[True] == prints[False]
    assert not run.guard.rollbacks and not run.guard.quarantined and run.guard.base_lr == 0.01
    assert not (run.exp_dir / "stability" / "quarantine.txt").exists()
    assert {incident["kind"] for incident in run.incidents()} <= {"would", "drift"}
    return run


def would(run):
    return [incident["would"] for incident in run.incidents("would")]


@pytest.mark.parametrize("clip_norm", [None, 5.0])
def test_a_healthy_run_has_nothing_to_report(rig, clip_norm):
    run = side_by_side(rig, 60, clip_norm=clip_norm)
    run.guard.finish()
    assert not run.incidents() and run.status()["state"] == "finished"


def test_a_bad_cut_is_named_and_still_ruins_the_model(rig):
    run = side_by_side(rig, 30, lambda: [NanInput(cut_id="20-3")])
    assert would(run) == ["quarantine", "rollback"] and not run.is_finite()
    assert run.incidents("would")[0]["cuts"] == ["20-3"]
    assert "let through at step 20" in run.incidents("would")[1]["message"]
    run.guard.finish()
    assert run.status()["state"] == "finished" and "would have" in run.status()["verdict"]


def test_in_fp16_the_scaler_alone_deals_with_a_bad_cut(rig, fp16):
    run = side_by_side(rig, 30, lambda: [InfLoss(cut_id="20-3")], options=fp16)
    assert would(run) == ["quarantine"] and run.is_finite()


def beside_stock_ddp(exp_dir, rank):
    join(exp_dir, rank)
    options = {"first_batch": 100 * rank, "watch_only": True, "clip_norm": 5.0}
    stock, run = Rig(exp_dir / "stock", **options), Rig(exp_dir / "watched", **options)
    wrapped, spike = DistributedDataParallel(stock.model), [GradientSpike(40, rank=1)]
    for _ in range(45):
        stock.stock_step(*inject(spike, stock.count + 1, stock.next_batch(), ctc), 5.0, wrapped)
        run.step(faults=spike)
    assert torch.equal(run.weights(), stock.weights()) and would(run)[:1] == ["spike"]


def test_two_ranks_equal_distributed_data_parallel(tmp_path):
    assert exit_codes(*(start(beside_stock_ddp, tmp_path, rank) for rank in (0, 1))) == [0, 0]


def test_a_spike_is_applied(rig):
    assert would(side_by_side(rig, 50, lambda: [GradientSpike(40)]))[0] == "spike"


@pytest.mark.parametrize("fault", [nan_weight, kill_layer])
def test_a_rollback_is_reported_once(rig, fault):
    assert would(side_by_side(rig, 150, before=at(110, fault))) == ["rollback"]


def test_the_precision_stays(rig, fp16):
    outgrow = at(60, lambda run: setattr(run.model.gain, "factor", 1e6))
    run = side_by_side(rig, 70, before=outgrow, options=lambda: {**fp16(), "net": Wide})
    assert "precision_change" in would(run) and run.model.gain.seen[-1] == torch.float16


@pytest.mark.parametrize(
    ("fault", "kind"), [(OutOfMemory(5), "out_of_memory"), (LossError(cut_id="5-1"), "quarantine")]
)
def test_an_error_ends_the_run_as_in_the_stock_loop(rig, fault, kind):
    run = rig(watch_only=True)
    run.train(4)
    with pytest.raises(Exception, match="(?i)inject|out of memory"):
        run.step(faults=[fault])
    assert would(run) == [kind] and run.status()["state"] == "stopped"


def test_loading_and_validation_forgive_nothing(rig):
    def loader():
        yield run.next_batch()
        raise OSError("no such file")

    run = rig(watch_only=True)
    assert run.guard.validate([make_unalignable(run.next_batch(), [0])], ctc) == {"cuts": 8}
    with pytest.raises(OSError, match="no such file"):
        for batch in run.guard.batches(loader()):
            run.step(batch)
    assert would(run) == ["load_error"]
