"""Real gloo processes on loopback. One group a world size runs every scenario in turn."""

import contextlib
import datetime
import json
import traceback
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from icefall_stability import (
    Guard,
    StabilityError,
    TrainingAborted,
    load_latest_checkpoint,
    save_checkpoint,
)
from icefall_stability.guard.compute.reducer import CAN_OVERLAP
from icefall_stability.testing import (
    GradientSpike,
    InfLoss,
    LossError,
    NanInput,
    NanWeight,
    OutOfMemory,
)

from .rig import (
    Net,
    Rig,
    Wide,
    as_for_a_large_model,
    at,
    ctc,
    fingerprint,
    kill_layer,
    make_unalignable,
    shift_text,
)


class Branching(Net):
    """One parameter is used on rank 1 alone, and one nowhere."""

    def __init__(self):
        super().__init__()
        self.sometimes = torch.nn.Parameter(torch.ones(()))
        self.never = torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return super().forward(x * self.sometimes if dist.get_rank() == 1 else x)


def everyone(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def assert_identical(run):
    assert len(set(everyone((run.fingerprint(), frozenset(run.guard.quarantined))))) == 1


def equals_stock_ddp(rig, rank):
    options = {"net": Branching, "optimizer": torch.optim.AdamW}
    stock, run = rig(**options), rig(**options)
    wrapped = DDP(stock.model, find_unused_parameters=True)
    for _ in range(15):
        stock.stock_step(model=wrapped)
    wrapped = DDP(run.model, find_unused_parameters=True)
    run.guard = Guard(wrapped, run.optimizer, exp_dir=run.exp_dir)
    run.train(15)
    assert_identical(run)
    assert run.model.never.item() == 1
    if dist.get_world_size() > 2:  # three addends round by their order
        torch.testing.assert_close(run.model.out.weight, stock.model.out.weight, atol=1e-3, rtol=0)
    elif rank == 0:
        assert run.fingerprint() == stock.fingerprint()


class Skipping(Net):
    """Its last parameters have no gradient, so their bucket is the first to go."""

    def __init__(self):
        super().__init__()
        self.skipped = torch.nn.Linear(3, 3)


class Checkpointed(Net):
    """The graph does not show ``hidden``, whose gradient comes in two parts."""

    def forward(self, x):
        x = self.embed(x)
        for _ in range(2):
            x = checkpoint(self.hidden, x.relu(), use_reentrant=True)
        return self.out(x)


class KeepsGradients(torch.optim.Adam):
    def zero_grad(self):
        super().zero_grad(set_to_none=False)


@contextlib.contextmanager
def sending():
    """Yields a list with the size of each all-reduce of gradients."""
    sizes, all_reduce = [], dist.all_reduce

    def spy(tensor, **options):
        sizes.extend([len(tensor)] if options.get("async_op") and len(tensor) > 1 else [])
        return all_reduce(tensor, **options)

    with mock.patch.object(dist, "all_reduce", spy):
        yield sizes


def gradients_are_sent_during_backward_and_once(rig, rank):
    for net, accumulate in [(Skipping, 1), (Net, 2), (Checkpointed, 1)][: 3 * CAN_OVERLAP]:
        run, early = rig(net=net, accumulate=accumulate), []
        with sending() as layout:
            run.train(accumulate)
        run.train(4)
        with sending() as sent:
            run.model.embed.weight.register_hook(lambda _, e=early, s=sent: e.append(len(s)))
            run.train(accumulate)
        assert sent == layout and early[-1] >= len(layout) - 1 >= 2, (net, early, layout)
        assert_identical(run)


def overlap_changes_no_bit(rig, rank):
    """``flush`` sends the gradients after the backward pass."""
    kinds = [{"net": Branching}, {"net": Checkpointed}, {"optimizer": KeepsGradients}]
    faults = [InfLoss(3, rank=1), OutOfMemory(4, rank=0, in_backward=True), OutOfMemory(5, rank=1)]
    for options in kinds:
        run, late = rig(**options, clip_norm=5.0), rig(**options, clip_norm=5.0, accumulate=2)
        for number in range(1, 9):
            for each in (run, late):
                each.model.out.bias.requires_grad_(number > 5)
                each.step(faults=faults), each.guard.flush()
        assert run.fingerprint() == late.fingerprint(), options
        assert_identical(run)


def accumulation_overlaps_alike(rig, rank):
    run, late = (rig(net=Branching, accumulate=n, loss_reduction="mean") for n in (3, 4))
    for _ in range(3):
        run.train(3), late.train(3), late.guard.flush()
    assert run.fingerprint() == late.fingerprint()


def compiled_around_ddp(rig, rank):
    if hasattr(torch, "compile") and dist.get_world_size() == 2:
        run, plain, graphs = rig(), rig(), []
        model = torch.compile(DDP(run.model), backend=lambda g, _: graphs.append(g) or g.forward)
        run.guard = Guard(model, run.optimizer, exp_dir=run.exp_dir)
        for each in (run, plain):
            each.train(4, faults=[InfLoss(3, rank=1)])
        assert graphs and run.fingerprint() == plain.fingerprint()
        assert run.guard.quarantined == {"1003-0"} and not run.incidents("retry")


def a_rollback_overwrites_each_ranks_own_tensors(rig, rank):
    for averages in (rank == 0, True):
        run = rig(snapshot_every=3, model_avg=averages)
        parts = [run.model, run.optimizer, *[run.model_avg] * averages]
        run.train(3)
        then, moment = fingerprint(*parts), run.optimizer.state[run.model.out.weight]["exp_avg"]
        run.step()
        if averages:
            run.model_avg.out.weight.data += 1
        assert run.step(faults=[NanWeight(rank=1)]).rolled_back and fingerprint(*parts) == then
        restored = run.optimizer.state[run.model.out.weight]["exp_avg"]
        assert restored is moment or not CAN_OVERLAP  # old torch's optimizers copy what they load


def faults_on_one_rank_lose_no_step(rig, rank):
    run = rig()
    faults = [
        NanInput(2, rank=1),
        InfLoss(3, rank=0),
        LossError(4, rank=1),
        OutOfMemory(5, rank=1),
        OutOfMemory(6, rank=0, fits=2, in_backward=True),
    ]
    for _ in range(8):
        assert run.step(faults=faults).applied
        assert_identical(run)
    assert run.guard.quarantined == {"1002-0", "3-0", "1004-0"}
    assert [i["rank"] for i in run.incidents()] == ([1, 0, 1, 1, 0] if rank == 0 else [])


def a_rank_loses_its_whole_batch(rig, rank):
    run = rig()
    run.train(2)
    for loser in (0, 1):
        batch = run.next_batch(size=8 if rank == loser else 3)
        step = run.step(make_unalignable(batch, range(8)) if rank == loser else batch)
        assert step.applied and step.info["cuts"] == (0 if rank == loser else 3)
    assert_identical(run)
    assert len(run.guard.quarantined) == 16


def a_spike_and_a_nan_weight_on_one_rank(rig, rank):
    run = rig(snapshot_every=10)
    steps = run.train(40, faults=[GradientSpike(20, rank=1), NanWeight(35, rank=1)])
    assert [s.reason for s in steps if s.reason] == ["spike", "divergence"]
    assert_identical(run)
    assert run.is_finite() and run.params["batch_idx_train"] == 36


def real_divergence_with_accumulation(rig, rank):
    run = rig(net=partial(Net, norm=False), optimizer=torch.optim.RMSprop, lr=3.0, accumulate=2)
    run.train(80)
    assert_identical(run)
    assert run.guard.rollbacks > 0 and run.is_finite()


def a_dead_model_is_rolled_back_and_made_up(rig, rank):
    run = rig(snapshot_every=10)
    run.train_epochs(3, 20, before=at(45, kill_layer))
    assert_identical(run)
    assert run.guard.rollbacks == 1 and run.params["batch_idx_train"] == 60
    assert run.dev_loss() < 0.5


def harmful_data_that_rank_0_does_not_see_is_kept_out(rig, rank):
    run = rig(net=partial(Net, norm=False))
    for count in range(1, 261):
        batch = run.next_batch()
        run.step(shift_text(batch) if rank and 120 <= count < 240 else batch)
    run.guard.finish()
    assert_identical(run)
    assert run.guard.base_lr == 0.01 and run.dev_loss() < 0.15
    assert rank or run.incidents("drift")[0]["cuts"][0].startswith("112")
    if dist.get_world_size() == 2:  # the larger batches of three ranks take less harm, and heal
        assert run.guard.rollbacks == 1 and min(run.guard.quarantined) >= "1120"


def a_failing_device_is_named(rig, rank):
    run = rig()
    run.train(5)
    with pytest.raises(TrainingAborted, match="It fails on rank 1 .host"):
        run.train(60, lambda model, batch: ctc(model, batch)[0] * (torch.nan if rank == 1 else 1))
    assert not (run.guard.rollbacks or run.guard.quarantined)


def all_ranks_change_precision_together(rig, rank):
    if hasattr(torch.amp, "GradScaler"):
        run = rig(net=Wide, scaler=torch.amp.GradScaler("cpu", 1.0), amp_dtype=torch.float16)
        run.model.gain.factor = 1e6 if rank == 1 else 1
        assert all(step.applied for step in run.train(6))
        assert run.guard.state_dict()["precision"]["bf16"]
        assert_identical(run)


def overflow_on_one_rank_shrinks_every_scale(rig, rank):
    if hasattr(torch.amp, "GradScaler"):
        run = rig(scaler=torch.amp.GradScaler("cpu", init_scale=4.0), amp_dtype=torch.float16)
        steps = run.train(3, faults=[GradientSpike(2, rank=1, factor=1e9)])
        assert [s.reason for s in steps] == [None, "overflow", None]
        assert run.scaler.get_scale() == 2.0
        assert_identical(run)


def all_ranks_stop_together(rig, rank):
    with pytest.raises(ZeroDivisionError if rank == 1 else TrainingAborted, match="by zero"):
        rig().step(loss_fn=(lambda *_: 1 / 0) if rank == 1 else ctc)
    with pytest.raises(TrainingAborted, match="embed.weight"):
        rig(max_rollbacks=0).train(5, faults=[NanWeight(3, rank=1)])


def bad_dev_cuts_reach_rank_zero(rig, rank):
    run = rig()
    run.guard.validate([make_unalignable(run.next_batch(), [2] if rank == 1 else [])], ctc)
    run.step()
    assert [i["cuts"] for i in run.incidents()] == ([["1001-2"]] if rank == 0 else [])


def resume_without_a_shared_file_system(rig, rank):
    run = rig()
    run.train(6, faults=[NanInput(2, rank=1), NanWeight(4, rank=1)])
    params = {**run.params, "count": run.count}
    save_checkpoint(run.exp_dir / "epoch-1.pt", run.model, None, params, run.optimizer, rank=rank)
    again = rig(run.exp_dir, checkpoint=load_latest_checkpoint(run.exp_dir))
    run.train(3), again.train(3)
    assert again.fingerprint() == run.fingerprint() and again.guard.quarantined == {"1002-0"}
    assert run.exp_dir.exists() == (rank == 0)


def uneven_epochs_get_an_error(rig, rank):
    run = rig()
    with pytest.raises(StabilityError, match="ran out of batches"):
        for batch in run.guard.batches([run.next_batch()] * (2 + rank)):
            run.step(batch)


def sync_batch_norm_is_refused(rig, rank):
    with pytest.raises(ValueError, match="SyncBatchNorm.*collective"):
        rig(net=lambda: torch.nn.SyncBatchNorm.convert_sync_batchnorm(Net()))


SCENARIOS = [
    equals_stock_ddp,
    gradients_are_sent_during_backward_and_once,
    overlap_changes_no_bit,
    accumulation_overlaps_alike,
    compiled_around_ddp,
    a_rollback_overwrites_each_ranks_own_tensors,
    faults_on_one_rank_lose_no_step,
    a_rank_loses_its_whole_batch,
    a_spike_and_a_nan_weight_on_one_rank,
    real_divergence_with_accumulation,
    a_dead_model_is_rolled_back_and_made_up,
    harmful_data_that_rank_0_does_not_see_is_kept_out,
    a_failing_device_is_named,
    all_ranks_change_precision_together,
    overflow_on_one_rank_shrinks_every_scale,
    all_ranks_stop_together,
    bad_dev_cuts_reach_rank_zero,
    resume_without_a_shared_file_system,
    uneven_epochs_get_an_error,
    sync_batch_norm_is_refused,
]


def work(rank, world_size, folder):
    as_for_a_large_model()
    for scenario in SCENARIOS:
        home = folder / scenario.__name__
        dist.init_process_group(
            "gloo",
            init_method=(folder / f"{scenario.__name__}.store").as_uri(),
            rank=rank,
            world_size=world_size,
            timeout=datetime.timedelta(seconds=120),
        )

        def rig(exp_dir=home / str(rank), **options):
            return Rig(exp_dir, first_batch=1000 * rank, **options)

        outcome = "passed"
        try:
            scenario(rig, rank)
            dist.barrier()
        except (Exception, pytest.fail.Exception):
            outcome = traceback.format_exc()
        (folder / f"{scenario.__name__}-{rank}.json").write_text(json.dumps(outcome))
        dist.destroy_process_group()


@pytest.mark.parametrize("world_size", [2, 3])
def test_scenarios(world_size, tmp_path):
    mp.spawn(work, args=(world_size, tmp_path), nprocs=world_size)
    outcomes = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    failed = [f"{name}\n{outcome}" for name, outcome in outcomes.items() if outcome != "passed"]
    assert not failed, "\n".join(failed)
    assert len(outcomes) == world_size * len(SCENARIOS)
