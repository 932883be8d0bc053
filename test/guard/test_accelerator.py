"""The guard with its model on a simulated accelerator, where it takes the branches of a GPU.

The device is process-wide, so one child process runs every scenario, and the tests report on them.
"""

import datetime
import gc
import itertools
import json
import math
import multiprocessing
import os
import traceback
from functools import partial

import pytest
import torch
import torch.distributed as dist
from filelock import FileLock

from icefall_stability import load_latest_checkpoint, save_checkpoint
from icefall_stability.testing import (
    GradientSpike,
    InfLoss,
    LossError,
    NanInput,
    NanWeight,
    OutOfMemory,
    inject,
)

from . import accelerator
from .accelerator import NAME as DEVICE
from .accelerator import reading
from .rig import Eden, Net, Rig, as_for_a_large_model, ctc, make_batch, without

pytestmark = pytest.mark.skipif(
    not accelerator.IS_POSSIBLE, reason=f"torch {torch.__version__} cannot simulate a device"
)

YOUNG = 100
"""Updates by which the first audits are over."""


class DeviceNet(Net):
    """Moves its input, as icefall's ``compute_loss`` does. With ``fp16`` its output and that
    output's gradient pass through fp16, so that a high scale overflows without autocast."""

    def __init__(self, fp16=False, **options):
        super().__init__(**options)
        self.fp16 = fp16
        self.to(DEVICE)

    def forward(self, x):
        out = super().forward(x.to(DEVICE))
        return out.half() if self.fp16 else out


PLAIN = {"net": partial(DeviceNet, norm=False), "optimizer": torch.optim.SGD, "lr": 1e-3}
"""Quick to simulate. Without BatchNorm, a split batch has the gradient of the whole."""


def scaled(scale=16.0, **more):
    return {"scaler": torch.amp.GradScaler(DEVICE, init_scale=scale, **more)}


def state(run):
    """All that a step changes, on the host."""
    moments = [t for entry in run.optimizer.state.values() for t in entry.values()]
    tensors = [*run.model.state_dict().values(), *moments]
    return [t.tolist() for t in tensors if t is not None], run.scaler and run.scaler.state_dict()


def reads(action, *args, **options):
    with reading() as found:
        action(*args, **options)
    return found


def with_inputs_on_the_device(batch):
    return {**batch, "inputs": batch["inputs"].to(DEVICE)}


def settled(run):
    assert all(step.applied for step in run.train(YOUNG + 2))
    assert len(reads(run.step)) == 1
    return run


def spoil_the_next_update(run, value=math.nan):
    """The gradient is clean, so only a look at the weights can tell in this step."""

    def spoil(*_):
        hook.remove()
        run.model.hidden.bias.data[:1].fill_(value)

    hook = run.optimizer.register_step_post_hook(spoil)


def assert_recovered(run):
    assert run.guard.rollbacks == 1 and run.is_finite() and not run.guard.quarantined
    assert all(step.applied for step in run.train(2))


def the_device_refuses_what_a_gpu_does(rig):
    x = torch.ones(2, device=DEVICE)
    assert x.device.type == DEVICE and not x.is_cuda
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(2)


def every_way_to_the_host_is_counted(rig):
    x = torch.ones(2, device=DEVICE)
    ways = [
        *(x.cpu, x.tolist, x.nonzero, x.unique, x[0].item, partial(x.numpy, force=True)),
        *(partial(convert, x[0]) for convert in (bool, int, float, str, "{:.1f}".format)),
        partial(x.to, "cpu", torch.float64, non_blocking=True),
        partial(x.equal, x),
        partial(x.allclose, x),
        partial(torch.zeros(2).copy_, x),
        partial(torch.save, x, os.devnull),
        lambda: x[x > 0],
    ]
    assert [len(reads(way)) for way in ways] == [1] * len(ways)
    assert not reads(lambda: (x * torch.ones(2).to(DEVICE))[[0]].norm().isfinite())


def a_healthy_run_is_the_stock_one(rig):
    for scaler, norm, clip in itertools.product([dict, scaled], [False, True], [None, 5.0]):
        options = {"net": partial(DeviceNet, norm=norm, dropout=0.1), "scheduler": Eden}
        stock = rig(**options, **scaler())
        for _ in range(3):
            stock.stock_step(clip=clip)
        run = rig(**options, **scaler(), clip_norm=clip)
        assert all(step.applied for step in run.train(3))
        assert state(run) == state(stock), (scaler, norm, clip)
        assert not run.incidents()


def accumulation_is_the_stock_one(rig):
    for scaler in (dict, scaled):
        stock, run = rig(**scaler()), rig(**scaler(), accumulate=2, clip_norm=5.0)
        for first in (1, 3, 5):
            loss = ctc(stock.model, make_batch(first))[0]
            (stock.scaler.scale(loss) if stock.scaler else loss).backward()
            stock.stock_step(make_batch(first + 1), clip=5.0)
        assert [step.applied for step in run.train(6)] == [False, True] * 3
        assert state(run) == state(stock), scaler


def overflow_is_routine(rig):
    net = partial(DeviceNet, fp16=True)
    stock, run = (rig(net=net, **scaled(2.0**18, growth_interval=2)) for _ in "ab")
    for _ in range(10):
        stock.stock_step()
    assert {step.reason for step in run.train(10)} == {"overflow", None}
    assert state(run) == state(stock) and not run.incidents()


def a_bad_cut_costs_that_cut_alone(rig, move=lambda batch: batch):
    for fault, scaler in itertools.product([NanInput, InfLoss, LossError], [dict, scaled]):
        run, stock = (rig(optimizer=torch.optim.SGD, **scaler()) for _ in "ab")
        assert run.step(move(make_batch(1))).applied
        assert run.step(move(make_batch(2)), faults=[fault(cut_id="2-3")]).applied
        stock.stock_step(), stock.stock_step(without(make_batch(2), [3]))
        assert state(run) == state(stock), (fault, scaler)
        assert run.guard.quarantined == {"2-3"}


def batches_may_be_on_the_device(rig):
    a_bad_cut_costs_that_cut_alone(rig, with_inputs_on_the_device)


def a_batch_that_does_not_fit_is_split(rig):
    for in_backward, scaler in itertools.product([False, True], [dict, scaled]):
        run, stock = rig(**PLAIN, **scaler()), rig(**PLAIN, **scaler())
        step = run.step(faults=[OutOfMemory(fits=2, in_backward=in_backward)])
        stock.stock_step()
        assert step.applied and step.info["cuts"] == 8 and not run.guard.quarantined
        torch.testing.assert_close(run.weights().cpu(), stock.weights().cpu())


def a_retry_draws_the_devices_numbers_again(rig):
    def loss_fn(model, batch):
        drawn.append(torch.rand(1, generator=accelerator.GENERATOR).item())
        return ctc(model, batch)

    run, drawn = rig(**PLAIN), []
    assert run.step(loss_fn=loss_fn, faults=[InfLoss()]).applied
    assert len(drawn) > 2 and len(set(drawn)) == 1


def a_spike_leaves_no_trace(rig):
    run = rig(**scaled())
    run.train(12)
    before = state(run)
    assert run.step(faults=[GradientSpike()]).reason == "spike"
    assert state(run) == before and run.step().applied


def a_nan_weight_is_rolled_back(rig):
    run = rig(**scaled(), scheduler=Eden, snapshot_every=3, model_avg=True)
    past = {}
    for _ in range(5):
        past[run.params["batch_idx_train"]] = state(run)
        run.step()
    assert run.step(faults=[NanWeight()]).rolled_back
    assert state(run) == past[run.params["batch_idx_train"]]
    assert_recovered(run)


def a_late_nan_weight_is_found_by_the_next_step(rig):
    run = settled(rig(**PLAIN))
    spoil_the_next_update(run)
    assert run.step().applied and not run.is_finite()
    assert run.step().rolled_back
    assert_recovered(run)


def weights_are_checked_before_they_are_kept(rig, period):
    run = settled(rig(**PLAIN))
    run.params[period] = run.params["batch_idx_train"] + 1
    spoil_the_next_update(run)
    assert run.step().rolled_back
    assert_recovered(run)


def weights_are_checked_before_a_save(rig):
    weights_are_checked_before_they_are_kept(rig, "save_every_n")


def weights_are_checked_before_an_average(rig):
    weights_are_checked_before_they_are_kept(rig, "average_period")


def weights_are_checked_when_an_epoch_ends(rig):
    run = settled(rig(**PLAIN))
    spoil_the_next_update(run, -math.inf)  # the ReLU hides it from the loss and the gradient
    for batch in run.guard.batches([make_batch(1), make_batch(2)]):
        run.step(batch)
    assert_recovered(run)


def a_settled_step_reads_once(rig):
    stock = rig(**scaled())
    assert [len(reads(stock.stock_step)) for _ in range(2)] == [1, 1]

    run = rig(**scaled(), scheduler=Eden, clip_norm=5.0, snapshot_every=1000)
    run.params.update(save_every_n=YOUNG + 4, average_period=YOUNG + 7)
    run.step()  # it takes the first snapshot
    run.train(YOUNG - 2)
    found = {number: reads(run.step) for number in range(YOUNG, YOUNG + 10)}
    twice = {YOUNG + 4, YOUNG + 7}
    expected = {n: 1 + (n in twice) + (n % 50 == 2) for n in found}  # activations are sampled
    assert not {n: places for n, places in found.items() if len(places) != expected[n]}
    assert len(reads(lambda: run.step().grad_norm)) == 1
    assert len(reads(run.step, faults=[NanInput()])) == 1  # screened on the host
    assert (
        len(reads(run.step, faults=[GradientSpike(factor=1e8)])) == 2
    )  # are the weights to blame?


def a_held_batch_reads_once(rig):
    """The update reads once, and once more for the scale or the summed norm."""
    for options, in_update in [({}, 1), (scaled(), 2), ({"clip_running": 2.0}, 2)]:
        run = rig(**PLAIN, **options, accumulate=2)
        run.train(2)
        assert [len(reads(run.step)) for _ in range(2)] == [1, in_update], options


def validation_leaves_out_bad_cuts(rig):
    run = rig()
    run.train(2)
    run.model.eval()
    before, good = state(run), [make_batch(51), without(make_batch(52), [3])]
    expected = sum(ctc(run.model, batch)[0].item() for batch in good)
    for fault in (NanInput, InfLoss, LossError):
        faults = [fault(cut_id="52-3")]
        bad, loss_fn = inject(faults, 1, make_batch(52), lambda *args: ctc(*args)[0])
        assert run.guard.validate([good[0], bad], loss_fn) == pytest.approx(expected)
    assert state(run) == before and not run.guard.quarantined
    assert len(reads(run.guard.validate, good, ctc)) == len(good) + 1  # and their sum


def a_resumed_run_goes_on_exactly(rig):
    run = rig(**scaled(growth_interval=2), scheduler=Eden)
    run.train(3, faults=[InfLoss(2)])
    parts = (run.optimizer, run.scheduler, run.scaler)
    params = {**run.params, "count": run.count}
    assert save_checkpoint(run.exp_dir / "checkpoint-3.pt", run.model, None, params, *parts)
    run.train(3)

    checkpoint, fresh = load_latest_checkpoint(run.exp_dir), scaled()
    fresh["scaler"].load_state_dict(checkpoint["grad_scaler"])
    resumed = rig(run.exp_dir, **fresh, scheduler=Eden, checkpoint=checkpoint)
    resumed.train(3)
    assert state(resumed) == state(run) and resumed.guard.quarantined == {"2-0"}
    assert resumed.step(faults=[NanWeight()]).rolled_back and resumed.is_finite()


def assert_identical(run):
    states = [None, None]
    dist.all_gather_object(states, (state(run), run.guard.quarantined))
    assert states[0] == states[1]


def two_ranks_average_their_gradients(rig):
    run, stock = rig(**PLAIN, **scaled()), rig(**PLAIN)
    for number in range(1, 4):
        found = reads(run.step)
        mean = sum(ctc(stock.model, make_batch(first + number))[0] for first in (0, 1000)) / 2
        stock.stock_step(loss_fn=lambda *_, mean=mean: (mean, None))
    assert state(run)[0] == state(stock)[0]
    assert len(found) == 1  # as on one rank


def two_ranks_recover_together(rig):
    run = rig(**scaled())
    faults = [
        NanInput(2, rank=1),
        InfLoss(3, rank=0),
        LossError(4, rank=1),
        OutOfMemory(5, rank=0, in_backward=True),
        GradientSpike(11, rank=1),
    ]
    for number in range(1, 12):
        assert run.step(faults=faults).reason == ("spike" if number == 11 else None)
        assert_identical(run)
    assert run.guard.quarantined == {"1002-0", "3-0", "1004-0"}
    assert run.step(faults=[NanWeight(rank=1)]).rolled_back
    assert run.is_finite() and run.step().applied
    assert_identical(run)


ON_ONE_RANK = [
    the_device_refuses_what_a_gpu_does,
    every_way_to_the_host_is_counted,
    a_healthy_run_is_the_stock_one,
    accumulation_is_the_stock_one,
    overflow_is_routine,
    a_bad_cut_costs_that_cut_alone,
    batches_may_be_on_the_device,
    a_batch_that_does_not_fit_is_split,
    a_retry_draws_the_devices_numbers_again,
    a_spike_leaves_no_trace,
    a_nan_weight_is_rolled_back,
    a_late_nan_weight_is_found_by_the_next_step,
    weights_are_checked_before_a_save,
    weights_are_checked_before_an_average,
    weights_are_checked_when_an_epoch_ends,
    a_settled_step_reads_once,
    a_held_batch_reads_once,
    validation_leaves_out_bad_cuts,
    a_resumed_run_goes_on_exactly,
]
ON_TWO_RANKS = [two_ranks_average_their_gradients, two_ranks_recover_together]


def attempt(scenario, folder, rank=0):
    home, numbers = folder / scenario.__name__, itertools.count()
    home.mkdir(exist_ok=True)

    def rig(exp_dir=None, net=DeviceNet, **options):
        exp_dir = exp_dir or home / f"exp-{rank}-{next(numbers)}"
        return Rig(exp_dir, net=net, first_batch=1000 * rank, **options)

    outcome = "passed"
    try:
        scenario(rig)
    except (Exception, pytest.fail.Exception):
        outcome = traceback.format_exc()
    (home / f"rank-{rank}.json").write_text(json.dumps(outcome))


def be_a_rank(rank, folder):
    for scenario in ON_TWO_RANKS:
        store, timeout = folder / f"{scenario.__name__}.store", datetime.timedelta(seconds=120)
        dist.init_process_group("gloo", store.as_uri(), timeout, world_size=2, rank=rank)
        attempt(scenario, folder, rank)
        dist.destroy_process_group()


def work(folder):
    accelerator.install()
    as_for_a_large_model()
    torch.optim.SGD([torch.zeros(1)])  # its slow imports, once for all three processes
    gc.freeze()  # the guard collects garbage whenever memory runs out
    # Forking is safe only now: the first backward pass starts the device's thread.
    torch.multiprocessing.start_processes(be_a_rank, (folder,), nprocs=2, start_method="fork")
    for scenario in ON_ONE_RANK:
        attempt(scenario, folder)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """The child's folder. Under xdist, the first worker to need it fills it for all."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "accelerator"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            folder.mkdir()
            child = multiprocessing.get_context("spawn").Process(target=work, args=(folder,))
            child.start()
            child.join()
            assert child.exitcode == 0
    return folder


@pytest.mark.parametrize("scenario", ON_ONE_RANK + ON_TWO_RANKS)
def test_on_a_simulated_accelerator(scenario, outcomes):
    for rank in range(2 if scenario in ON_TWO_RANKS else 1):
        outcome = json.loads((outcomes / scenario.__name__ / f"rank-{rank}.json").read_text())
        if outcome != "passed":
            pytest.fail(f"On rank {rank}:\n{outcome}", pytrace=False)
