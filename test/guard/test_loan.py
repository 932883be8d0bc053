"""A healthy batch is not copied, and yet nothing that loss_fn does to it lasts."""

import pytest
import torch
from torch.nn import functional as F

from icefall_stability.testing import InfLoss

from .rig import ctc, make_batch

EDITS = {
    "method": lambda x: x.mul_(2),
    "operator": lambda x: x.__iadd__(1),
    "item": lambda x: x.__setitem__((slice(None), 0), 0),
    "view": lambda x: x.transpose(1, 2)[:, 1:].split(2, 1)[1].zero_(),
    "bits": lambda x: x[:, 1:].view(torch.int32).zero_(),
    "data": lambda x: x.data.neg_(),
    "out": lambda x: torch.mul(x, 2, out=x),
    "flag": lambda x: F.threshold(x, 0.5, 0.0, True),
    "keyword": lambda x: torch.nn.init.constant_(tensor=x[:, 0], val=1.0),
    "list": lambda x: torch._foreach_mul_([x[:, 0], x[:, 1]], 2),
    "numpy": lambda x: x[:, 0].numpy().fill(0),
}


def editing(edit, seen=None):
    def loss_fn(model, batch):
        if seen is not None and len(batch["inputs"]) == 8:
            seen.append(batch["inputs"].clone())
        edit(batch["inputs"])
        return ctc(model, batch)

    return loss_fn


def test_a_healthy_batch_is_not_copied(run):
    def loss_fn(model, part):
        out = ctc(model, part)
        assert type(out[0]) is torch.Tensor
        seen.append(part["inputs"])
        return out

    run.step()
    for number in range(3):
        batch, seen = make_batch(number), []
        assert run.step(batch, loss_fn).applied
        assert [(type(t), t.data_ptr()) for t in seen] == [
            (torch.Tensor, batch["inputs"].data_ptr())
        ]


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_reaches_the_model_and_nothing_else(rig, edit):
    run, stock = rig(), rig()
    for number in (1, 2):
        batch = make_batch(number)
        run.step(batch, editing(edit)), stock.stock_step(make_batch(number), editing(edit))
        assert run.fingerprint() == stock.fingerprint()
        assert torch.equal(batch["inputs"], make_batch(number)["inputs"])

    seen = []
    assert run.step(make_batch(4), editing(edit, seen), [InfLoss()]).applied
    assert len(seen) == 2 and all(torch.equal(x, make_batch(4)["inputs"]) for x in seen)


def test_an_audit_sees_the_batch_as_it_came(run):
    seen = []
    run.train(2, editing(EDITS["method"]))
    run.step(make_batch(3), editing(EDITS["method"], seen))
    run.guard.finish()
    assert sum(torch.equal(x, make_batch(3)["inputs"]) for x in seen) >= 3


def test_after_a_later_edit_all_batches_are_copied(run):
    run.step(), run.step(loss_fn=editing(EDITS["view"]))
    seen = []
    assert run.step(make_batch(3), editing(EDITS["numpy"], seen), [InfLoss()]).applied
    assert len(seen) == 2 and torch.equal(*seen)
