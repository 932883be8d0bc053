"""A tiny CTC model on made-up features, trained by a stock loop or a guarded one."""

import copy
import hashlib
import json
from collections import Counter
from types import SimpleNamespace

import torch
from torch import nn

from icefall_stability import Guard, GuardConfig
from icefall_stability.guard.compute import reducer
from icefall_stability.guard.recovery import replicas, snapshots
from icefall_stability.testing import inject

VOCAB, DIM, FRAMES_PER_TOKEN = 6, 8, 4


class Net(nn.Module):
    def __init__(self, norm=True, dropout=0.0):
        super().__init__()
        self.embed = nn.Linear(DIM, 16)
        self.norm = nn.BatchNorm1d(16) if norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.hidden = nn.Linear(16, 16)
        self.out = nn.Linear(16, VOCAB)

    def forward(self, x):
        x = self.norm(self.embed(x).transpose(1, 2)).transpose(1, 2)
        return self.out(self.hidden(self.dropout(x.relu())).relu())


class Gain(nn.Module):
    """Changes nothing, but needs the range for ``factor`` times its input."""

    factor = 1.0

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 16)
        self.seen = []

    def forward(self, x):
        y = self.up(x * self.factor)
        self.seen.append(y.dtype)
        return (y - self.up.bias.to(y.dtype)) / self.factor


class Wide(Net):
    def __init__(self):
        super().__init__(norm=False)
        self.gain = Gain()

    def forward(self, x):
        return self.out(self.gain(self.embed(x).relu()).relu())


class Eden:
    """icefall's scheduler interface. The old kind restores ``base_lrs`` from a checkpoint."""

    def __init__(self, optimizer, old=False):
        self.optimizer, self.old = optimizer, old
        self.base_lrs = [g.setdefault("base_lr", g["lr"]) for g in optimizer.param_groups]
        self.batch = self.epoch = 0

    def state_dict(self):
        keys = ["batch", "epoch"] + ["base_lrs"] * self.old
        return {key: getattr(self, key) for key in keys}

    def load_state_dict(self, state):
        vars(self).update(state)

    def step_batch(self, batch=None):
        self.batch = self.batch + 1 if batch is None else batch
        self.step_epoch(self.epoch)

    def step_epoch(self, epoch):
        self.epoch = epoch
        for group, base in zip(self.optimizer.param_groups, self.base_lrs):
            group["lr"] = base * self.decay()

    def decay(self):
        return 1 / (1 + self.batch / 1000) / (1 + self.epoch / 10)


class ScaledAdam(torch.optim.Adam):
    """The guard knows icefall's optimizer by its name."""


def make_batch(number, size=8, tokens=5):
    rng = torch.Generator().manual_seed(number)
    counts = torch.randint(tokens - 1, tokens + 2, (size,), generator=rng).sort(descending=True)[0]
    inputs = torch.zeros(size, int(counts[0]) * FRAMES_PER_TOKEN, DIM)
    texts = []
    for row, count in enumerate(counts.tolist()):
        text = (torch.randint(1, VOCAB - 1, (count,), generator=rng).cumsum(0) % (VOCAB - 1)) + 1
        frames = nn.functional.one_hot(text, DIM).repeat_interleave(FRAMES_PER_TOKEN, 0)
        inputs[row, : len(frames)] = frames + 0.1 * torch.randn(frames.shape, generator=rng)
        texts.append(text.tolist())
    lengths = counts * FRAMES_PER_TOKEN
    cuts = [
        SimpleNamespace(id=f"{number}-{i}", duration=int(n) / 100) for i, n in enumerate(lengths)
    ]
    supervisions = {
        "text": texts,
        "sequence_idx": torch.arange(size),
        "start_frame": torch.zeros(size, dtype=torch.long),
        "num_frames": lengths,
        "cut": cuts,
    }
    return {"inputs": inputs, "supervisions": supervisions}


def ids(batch):
    return [cut.id for cut in batch["supervisions"]["cut"]]


def make_unalignable(batch, rows):
    for row in rows:
        batch["supervisions"]["text"][row] = [1, 2] * 100
    return batch


def shift_text(batch):
    """As when a file of transcripts is off by one line."""
    texts = batch["supervisions"]["text"]
    batch["supervisions"]["text"] = texts[1:] + texts[:1]
    return batch


def without(batch, rows):
    keep = [i for i in range(len(batch["inputs"])) if i not in rows]
    sups = {
        key: value[keep] if torch.is_tensor(value) else [value[i] for i in keep]
        for key, value in batch["supervisions"].items()
    }
    sups["sequence_idx"] = torch.arange(len(keep))
    return {"inputs": batch["inputs"][keep, : sups["num_frames"].max()], "supervisions": sups}


def ctc(model, batch):
    sups = batch["supervisions"]
    assert batch["inputs"].shape[1] == sups["num_frames"].max(), "padding is not trimmed"
    assert any(sups["text"]), "no tokens in the batch"  # as k2 does
    log_probs = model(batch["inputs"]).float().log_softmax(-1).transpose(0, 1)
    targets = torch.tensor(sum(sups["text"], []))
    counts = torch.tensor([len(text) for text in sups["text"]])
    loss = nn.functional.ctc_loss(log_probs, targets, sups["num_frames"], counts, reduction="sum")
    return loss, Counter(cuts=len(counts))


def fingerprint(*parts):
    digest = hashlib.sha256()

    def add(value):
        if isinstance(value, dict):
            value = list(value.items())
        if isinstance(value, (list, tuple)):
            for item in value:
                add(item)
        else:
            digest.update(
                value.numpy().tobytes() if torch.is_tensor(value) else repr(value).encode()
            )

    add([part.state_dict() for part in parts])
    return digest.hexdigest()


def as_for_a_large_model():
    """In a process of its own: many buckets, snapshots by a thread, and a rollback in pieces."""
    reducer._LAST_BUCKET_BYTES, snapshots._BACKGROUND_BYTES, replicas._SMALL = 16, 0, 16


def at(count, fault):
    return lambda run: run.count + 1 == count and fault(run)


def kill_layer(run):
    run.model.hidden.bias.data.fill_(-100)


def nan_weight(run):
    run.model.out.weight.data[0] = torch.nan


def blow_up(run):
    """What too high a rate leaves: weights that are finite, and far too large."""
    run.model.out.weight.data *= 1e25


def fail_again(run, times=1, lasting=3):
    """At the same point each time, as a rate that is too high does."""
    for _ in range(times):
        run.train(lasting)
        blow_up(run)
        assert run.step().rolled_back


class Rig:
    def __init__(
        self, exp_dir, *, lr=0.01, optimizer=torch.optim.Adam, scheduler=None, scaler=None,
        amp_dtype=None, net=None, checkpoint=None, model_avg=False, first_batch=0, listeners=(),
        **config,
    ):  # fmt: skip
        torch.manual_seed(0)
        self.exp_dir = exp_dir
        self.model = Net() if net is None else net()
        self.model_avg = copy.deepcopy(self.model).double() if model_avg else None
        first, *rest = self.model.parameters()
        self.optimizer = optimizer([{"params": [first], "lr": lr / 2}, {"params": rest}], lr=lr)
        self.scheduler = scheduler and scheduler(self.optimizer)
        self.scaler, self.amp_dtype = scaler, amp_dtype
        self.params = {"base_lr": lr, "batch_idx_train": 0, "cur_epoch": 1}
        self.count, self.first_batch = 0, first_batch
        if checkpoint is not None:
            checkpoint = copy.deepcopy(checkpoint)
            self.count = checkpoint["count"]
            self.params["batch_idx_train"] = checkpoint["batch_idx_train"]
            for key in ("model", "optimizer", "scheduler"):
                if checkpoint.get(key):
                    getattr(self, key).load_state_dict(checkpoint[key])
        self.guard = Guard(
            self.model, self.optimizer, self.scheduler, scaler, exp_dir=exp_dir, params=self.params,
            model_avg=self.model_avg, amp_dtype=amp_dtype, config=GuardConfig(**config),
            listeners=listeners,
        )  # fmt: skip
        self.guard.resume(checkpoint)

    def next_batch(self, **shape):
        return make_batch(self.first_batch + self.count + 1, **shape)

    def step(self, batch=None, loss_fn=ctc, faults=()):
        batch = self.next_batch() if batch is None else batch
        self.count += 1
        self.params["batch_idx_train"] += 1
        return self.guard.step(*inject(faults, self.count, batch, loss_fn))

    def train(self, steps, loss_fn=ctc, faults=()):
        return [self.step(None, loss_fn, faults) for _ in range(steps)]

    def train_epochs(self, epochs, length, before=lambda run: None, loss_fn=ctc, loader=None):
        """As icefall does, with a file after each epoch."""
        self.params["num_epochs"] = epochs
        for epoch in range(self.params["cur_epoch"], epochs + 1):
            self.params["cur_epoch"] = epoch
            if isinstance(self.scheduler, Eden):
                self.scheduler.step_epoch(epoch - 1)
            for _ in self.guard.batches(loader() if loader else range(length)):
                before(self)
                self.step(loss_fn=loss_fn)
            if self.exp_dir.exists():  # on rank 0 alone
                torch.save(self.checkpoint(), self.exp_dir / f"epoch-{epoch}.pt")

    def dev_loss(self):
        """A frame: 1.1 untrained, 0.3 to 0.6 dead, and under 0.02 trained."""
        batch = make_batch(10**6, size=32)
        with torch.no_grad():
            loss = ctc(copy.deepcopy(self.model).eval(), batch)[0]
        return float(loss / batch["supervisions"]["num_frames"].sum())

    def status(self):
        return json.loads((self.exp_dir / "stability" / "status.json").read_text())

    def stock_step(self, batch=None, loss_fn=ctc, clip=None, model=None):
        batch = self.next_batch() if batch is None else batch
        self.count += 1
        with torch.autocast(
            "cpu", dtype=self.amp_dtype or torch.bfloat16, enabled=bool(self.amp_dtype)
        ):
            loss, _ = loss_fn(model or self.model, batch)
        (self.scaler.scale(loss) if self.scaler else loss).backward()
        if isinstance(self.scheduler, Eden):
            self.scheduler.step_batch(self.count)
        if clip:
            if self.scaler:
                self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), clip)
        if self.scaler:
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        if hasattr(self.scheduler, "step"):
            self.scheduler.step()
        self.optimizer.zero_grad()

    def checkpoint(self):
        parts = {key: getattr(self, key) for key in ("model", "optimizer", "scheduler")}
        states = {key: part and part.state_dict() for key, part in parts.items()}
        return copy.deepcopy({**states, **self.params, "count": self.count})

    def fingerprint(self):
        return fingerprint(self.model, self.optimizer)

    def weights(self):
        return nn.utils.parameters_to_vector(self.model.parameters()).detach()

    def is_finite(self):
        return all(value.isfinite().all() for value in self.model.state_dict().values())

    def incidents(self, kind=None):
        path = self.exp_dir / "stability" / "incidents.jsonl"
        lines = path.read_text().splitlines() if path.exists() else []
        return [i for i in map(json.loads, lines) if kind in (None, i["kind"])]
