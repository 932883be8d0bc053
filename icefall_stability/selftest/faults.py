"""Faults from which the guard must recover, and one on which it must stop."""

from __future__ import annotations

import traceback
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..testing import GradientSpike, InfLoss, NanWeight, OutOfMemory, inject
from .bench import Bench, CannotRun, Failed, expect
from .loops import Guarded, Stock
from .task import STEPS_AN_EPOCH, ctc_loss, cut_ids, features_file, make_loader, write_cuts

_EPOCHS = 4
_STEPS = _EPOCHS * STEPS_AN_EPOCH
_LATE_STEP = 65
"""After the first snapshot of trained weights."""
_PAST_FP16 = 1e6
"""A gain that takes activations of about 1 beyond 65,504."""


def activation_overflow(bench: Bench) -> str:
    """A healthy model outgrows fp16. That ends the stock run, and costs the guarded one nothing."""
    cuts = write_cuts(bench)
    scale = _outgrow_fp16(Stock(bench, torch.float16), cuts).scaler.get_scale()
    expect(scale < 1e-5, f"The stock loop did not collapse: its grad_scale is {scale:g}.")
    run = _outgrow_fp16(Guarded(bench, torch.float16), cuts)
    run.expect_incidents("precision", "precision_change")
    run.expect_finished(_STEPS)
    blocks = ", ".join(run.incidents("precision_change")[-1]["fp32_blocks"])
    return (
        f"The stock loop's grad_scale collapsed to {scale:.0e}. The guard went on"
        f" {f'with {blocks} in fp32' if blocks else 'in bf16'}, and lost no step."
    )


def gradient_check(bench: Bench) -> str:
    """bf16 is taken in spite of dropout, and refused where it makes one layer's gradient wrong."""
    bench.needs_precision(torch.bfloat16)
    cuts = write_cuts(bench)
    sound, faulty = Guarded(bench, torch.float16), Guarded(bench, torch.float16)
    faulty.model.conv.register_forward_hook(lambda module, x, y: _WrongInBf16.apply(y))
    for run in (sound, faulty):
        _outgrow_fp16(run, cuts, epochs=2).expect_incidents("precision", "precision_change")
    expect(sound.guard.state_dict()["precision"]["bf16"], "bf16 was refused for a sound model.")
    expect(not faulty.guard.state_dict()["precision"]["bf16"], "A wrong gradient was accepted.")
    blocks = ", ".join(faulty.incidents("precision_change")[-1]["fp32_blocks"])
    expect(blocks, "The whole model went to fp32, where one block would do.")
    return f"A sound model went on in bf16. One whose gradient is wrong there got {blocks} in fp32."


class _WrongInBf16(torch.autograd.Function):
    """About as wrong as the DoubleSwish of icefall's older recipes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * 0.85 if grad.dtype == torch.bfloat16 else grad


def _outgrow_fp16(loop: Any, cuts: list[Any], epochs: int = _EPOCHS) -> Any:
    for number, batch in enumerate(loop.batches(make_loader(loop.bench, cuts), epochs), start=1):
        loop.model.block.gain = _PAST_FP16 if number > STEPS_AN_EPOCH else 1.0
        loop.step(batch)
    return loop


def bad_cuts(bench: Bench) -> str:
    """Three cuts are bad, each in its own way. They alone are named, and no step is lost."""
    cuts = write_cuts(bench)
    missing, with_nan, too_wordy = cuts[10], cuts[70], cuts[130]
    features_file(missing).unlink()
    np.save(features_file(with_nan), np.load(features_file(with_nan)) * np.float32("nan"))
    too_wordy.supervisions[0].text *= 20
    expected = {
        missing.id: "unreadable",
        with_nan.id: "non_finite_input",
        too_wordy.id: "non_finite_loss",
    }

    run = Guarded(bench)
    batches = run.batches(make_loader(bench, cuts), _EPOCHS)
    applied = sum(run.step(batch).applied for batch in batches)
    found = {name: each["reason"] for each in run.incidents("quarantine") for name in each["cuts"]}
    expect(found == expected, f"The guard blamed {found}, not {expected}.")
    expect(run.guard.quarantined == set(expected), "A bad cut has left the quarantine.")
    expect(applied == _STEPS, f"Only {applied} of {_STEPS} steps were applied.")
    run.expect_finished(_STEPS)
    return "A missing file, NaN features and too long a transcript were named. No step was lost."


def rollback(bench: Bench) -> str:
    """A weight turns NaN. The run returns to the very state that it had, and makes up."""
    run = Guarded(bench)
    states: dict[int, Tensor] = {}
    batches = run.batches(make_loader(bench, write_cuts(bench)), _EPOCHS)
    for number, batch in enumerate(batches, start=1):
        step = run.step(*inject([NanWeight(_LATE_STEP)], number, batch, ctc_loss))
        at, state = run.params["batch_idx_train"], run.whole_state()
        if step.rolled_back:
            expect(at in states, f"The run went back to step {at}, past its newest snapshot.")
            expect(torch.equal(state, states[at]), f"The state of step {at} was not restored.")
        states[at] = state
    run.expect_incidents("rollback", "make_up")
    run.expect_finished(_STEPS)
    expect(run.guard.rollbacks == 1, f"It took {run.guard.rollbacks} rollbacks.")
    back = run.incidents("rollback")[0]["to_step"]
    return f"Back from step {_LATE_STEP} to the exact state of step {back}; the rest was made up."


def faults_on_one_rank(bench: Bench) -> str:
    """The last rank alone meets each fault. None hangs, and the replicas stay identical."""
    last = bench.ranks.world_size - 1
    faults = [
        InfLoss(15, last),
        OutOfMemory(25, last, in_backward=True),
        GradientSpike(35, last),
        NanWeight(_LATE_STEP, last),
    ]
    run = Guarded(bench)
    run.train(make_loader(bench, write_cuts(bench)), _EPOCHS, faults)
    run.expect_incidents("quarantine", "pardon", "out_of_memory", "spike", "rollback", "make_up")
    run.expect_finished(_STEPS)
    first, *others = bench.ranks.gather(run.weights().tolist())
    expect(all(other == first for other in others), "The ranks ended with different weights.")
    return (
        f"Rank {last} had an injected bad cut, lack of memory, spike and NaN weight."
        " All ranks finished with identical weights."
    )


def device_side_assert(bench: Bench) -> str:
    """An index out of range kills the CUDA context, so this must be its process's last row."""
    bench.needs_gpu()
    if torch.version.hip:
        raise CannotRun("On ROCm a failed assert aborts the process.")
    return index_out_of_range(bench)


def index_out_of_range(bench: Bench) -> str:
    """On a device that this kills, the first error is raised and the batch's cuts are recorded."""
    table = torch.zeros(10, 1, device=bench.device)
    errors: list[Exception] = []

    def with_bad_token(model: nn.Module, batch: Any) -> Tensor:
        try:
            tokens = torch.tensor([len(table) * (name == culprit) for name in cut_ids(batch)])
            looked_up = nn.functional.embedding(tokens.to(bench.device), table).sum().item()
            return ctc_loss(model, batch) + looked_up
        except Exception as error:
            errors.append(error)
            raise

    run = Guarded(bench)
    *good, bad = make_loader(bench, write_cuts(bench))
    culprit = cut_ids(bad)[1]
    for batch in good:
        run.step(batch)
    try:
        run.step(bad, with_bad_token)
    except Exception as error:
        if error not in errors[:1]:
            raise Failed(f"The guard raised {error!r}, not the first error.") from error
        frames = [frame.name for frame in traceback.extract_tb(error.__traceback__)]
        expect(with_bad_token.__name__ in frames, "The traceback does not reach the loss.")
    else:
        raise Failed("The guard raised nothing.")
    run.expect_incidents("dead_device")
    named = run.incidents("dead_device")[0]["cuts"]
    expect(sorted(named) == sorted(cut_ids(bad)), f"It named {named}, not the batch's cuts.")
    return f"The first error was raised with its traceback, and {len(named)} cuts were recorded."
