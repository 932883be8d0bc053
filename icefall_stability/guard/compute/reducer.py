"""Average gradients over the ranks, during the backward pass where torch allows it."""

from __future__ import annotations

import weakref
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...distributed import RankGroup, buckets, scatter

CAN_OVERLAP = hasattr(torch.autograd.graph, "get_gradient_edge")
"""From torch 2.2 on."""

_BUCKETS_IN_FLIGHT = 4
"""On older torch: enough to keep the link busy, for 100 MB of device memory."""
_LAST_BUCKET_BYTES = 2**20
"""The first layers' gradients come last, with little of the backward pass left to hide them."""
_WORTH_A_KERNEL = 2**18
"""Elements, from which one pass over a gradient saves more than a kernel of its own costs."""
_ALIGNMENT = 64
"""Elements. A kernel then treats a view as it does a tensor of its own, and rounds alike."""


class Reducer:
    """Sends *copies* of the gradients, so that ``.grad`` stays this rank's own until the ranks
    have agreed. If any rank then has another gradient than it sent, all send again.

    In a step that overlaps, every rank sends every bucket once and in one order, whatever becomes
    of its pass. Only the moment is its own choice. All ranks must call :meth:`begin`,
    :meth:`send_rest` and :meth:`agree` in each step.
    """

    def __init__(self, ranks: RankGroup, device: torch.device) -> None:
        self._ranks, self._device = ranks, device
        self._active = CAN_OVERLAP and ranks.world_size > 1
        self._buckets: list[_Bucket] = []
        self._views: dict[Tensor, Tensor] = {}
        self._nodes: dict[Tensor, Any] = {}
        """Where autograd adds to each parameter's gradient."""
        self._hooks: list[Any] = []
        self._awaited: dict[Tensor, int] = {}
        """How often a gradient is added to, where the graph hides it, as checkpointing does."""
        self._arrived: Counter[Tensor] = Counter()
        self._unsent: deque[_Bucket] = deque()
        self._pending: list[Tensor] = []
        """Of the next bucket: the parameters that are not known to be ready."""
        self._sent: list[tuple[Tensor, Tensor | None, int]] = []
        self._in_flight: list[Any] = []
        self._held: tuple[Mapping[Tensor, Tensor], int] = ({}, 1)
        self.listening = False
        self.intact = False
        """What has been sent is the present gradient."""
        weakref.finalize(self, _remove, self._hooks)

    def begin(self, completes_update: bool, held: Mapping[Tensor, Tensor], divisor: int) -> None:
        """Start a step. What is sent is its gradient plus ``held``, over ``divisor``."""
        if self._active:
            self.intact = completes_update and bool(self._buckets)
            self._held, self._sent = (held, divisor), []
            self._unsent = deque(self._buckets if self.intact else ())
            self._announce(self.intact)

    def end_of_data(self) -> None:
        """Match the collectives of any rank that is still taking a step, so that none hangs."""
        if self._active:
            others_overlap, self.intact = self._announce(False), False
            self._wait_for_all()
            self._unsent = deque(self._buckets if others_overlap.item() else ())
            self.send_rest()

    def start_sending(self) -> None:
        """Before the step's last backward pass: each bucket then goes as soon as it is complete.

        Clear :attr:`listening` after that pass.
        """
        if self.intact and self._unsent:
            self.listening, self._pending = True, list(self._unsent[0].parameters)
            self._arrived.clear()

    def send_rest(self) -> None:
        """After the pass, also one that failed."""
        for p, grad, version in self._sent:  # a gradient may have been added to after it was sent
            if p.grad is not grad or (grad is not None and grad._version != version):
                self._awaited[p], self.intact = max(self._arrived[p], 1), False
        while self._unsent:
            self._send_next()

    def void(self) -> None:
        """The gradient is being dropped or changed."""
        if self._sent or not self._unsent:
            self.intact, self._sent = False, []

    def agree(self, intact_on_all: bool) -> None:
        """Once the ranks have told each other :attr:`intact`."""
        self._wait_for_all()
        self.intact, self._sent = intact_on_all, []

    def average(self, parameters: Sequence[Tensor], used: Sequence[Tensor]) -> None:
        """Leave in each used ``.grad`` what DistributedDataParallel would. All ranks must call."""
        if not self._active:
            return _average_in_place(used, self._ranks)
        if not all(p in self._views for p in used):
            self._lay_out(parameters, used)
        if not self.intact:  # in the same layout, so that the sums round alike
            self.intact, self._held, self._unsent = True, ({}, 1), deque(self._buckets)
            self.send_rest()
            self.agree(True)
        for p in used:
            p.grad = self._views[p]

    def take_back(self) -> None:
        """After ``zero_grad``, which may have left the buckets' views in place."""
        for p, view in self._views.items():
            if p.grad is view:
                p.grad = view.clone()

    def _lay_out(self, parameters: Sequence[Tensor], used: Sequence[Tensor]) -> None:
        """By the model alone, so that a resumed run has the layout of the unbroken one."""
        known = {*used, *self._views}
        flags = self._ranks.gather([p.requires_grad or p in known for p in parameters])
        trained = [p for p, *wanted in zip(parameters, *flags) if any(wanted)]
        place = {p: at for at, p in enumerate(trained)}
        _remove(self._hooks)
        self._buckets, self._views, self._nodes, self.intact = [], {}, {}, False
        groups = sorted(buckets(trained, _LAST_BUCKET_BYTES), key=lambda g: -place[g[0]])
        self._buckets = [_Bucket(group) for group in groups]
        self._views = {p: v for b in self._buckets for p, v in zip(b.parameters, b.views)}
        if len({p.device for p in trained}) == 1:  # each device's hooks run in a thread of its own
            edge = torch.autograd.graph.get_gradient_edge
            self._nodes = {p: edge(p).node for p in trained if p.requires_grad}
        for p, node in self._nodes.items():
            self._hooks.append(node.register_hook(partial(_notify, weakref.ref(self), p)))

    def _on_gradient(self, parameter: Tensor) -> None:
        if not self.listening:
            return
        self._arrived[parameter] += 1
        while self._unsent:
            while self._pending and self._is_ready(self._pending[-1]):
                self._pending.pop()
            if self._pending:
                return
            self._send_next()
            self._pending = list(self._unsent[0].parameters) if self._unsent else []

    def _is_ready(self, p: Tensor) -> bool:
        """A parameter that this pass has skipped must not hold up the buckets behind it."""
        if p in self._awaited:
            return self._arrived[p] >= self._awaited[p]
        will_arrive = torch._C._will_engine_execute_node  # type: ignore[attr-defined]
        return p in self._arrived or p not in self._nodes or not will_arrive(self._nodes[p])

    def _send_next(self) -> None:
        bucket = self._unsent[0]
        if self.intact:
            bucket.fill(*self._held, 1 / self._ranks.world_size)
            grads = ((p, p.grad) for p in bucket.parameters)
            self._sent += [(p, g, 0 if g is None else g._version) for p, g in grads]
        self._all_reduce(bucket.flat)
        self._unsent.popleft()

    def _announce(self, overlaps: bool) -> Tensor:
        count = torch.full([1], float(overlaps), device=self._device)
        self._all_reduce(count)
        return count

    def _all_reduce(self, tensor: Tensor) -> None:
        self._in_flight.append(
            dist.all_reduce(tensor, group=self._ranks.process_group, async_op=True)
        )

    def _wait_for_all(self) -> None:
        while self._in_flight:
            self._in_flight.pop().wait()


class _Bucket:
    """One tensor that is sent whole, with a view in it for each parameter's gradient."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.parameters = parameters
        sizes = [-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in parameters]
        self.flat = torch.zeros(sum(sizes), dtype=parameters[0].dtype, device=parameters[0].device)
        self.views = [
            part.as_strided(p.shape, torch.empty_like(p, device="meta").stride())
            for p, part in zip(parameters, self.flat.split(sizes))
        ]

    @torch.no_grad()
    def fill(self, held: Mapping[Tensor, Tensor], divisor: int, share: float) -> None:
        """In a few kernels, and with no new memory. A missing gradient is zero."""
        views, copies = [], []
        for p, view in zip(self.parameters, self.views):
            grad = p.grad
            if grad is None or grad.is_sparse or p in held:
                view.zero_()
                for part in (held.get(p), grad):
                    if part is not None:
                        view.add_(part)
            elif divisor == 1 and grad.numel() >= _WORTH_A_KERNEL:
                torch.mul(grad, share, out=view)
                continue
            else:
                copies.append((view, grad))
            views.append(view)
        if copies:
            torch._foreach_copy_(*zip(*copies))
        if views and divisor != 1:
            torch._foreach_div_(views, divisor)
        if views:
            torch._foreach_mul_(views, share)


def _notify(reducer: weakref.ref[Reducer], parameter: Tensor, *_: Any) -> None:
    if (alive := reducer()) is not None:
        alive._on_gradient(parameter)


def _remove(hooks: list[Any]) -> None:
    while hooks:
        hooks.pop().remove()


@torch.no_grad()
def _average_in_place(parameters: Sequence[Tensor], ranks: RankGroup) -> None:
    """After the backward pass, with no lasting buckets."""
    gradients = []
    for p in parameters:
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        gradients.append(p.grad)
    in_flight: deque[tuple[Any, Tensor, list[Tensor]]] = deque()

    def finish_oldest() -> None:
        work, flat, bucket = in_flight.popleft()
        work.wait()
        scatter(flat, bucket)

    for bucket in buckets(gradients):
        flat = torch.cat([g.reshape(-1) for g in bucket]).mul_(1 / ranks.world_size)
        work = dist.all_reduce(flat, group=ranks.process_group, async_op=True)
        in_flight.append((work, flat, bucket))
        if len(in_flight) == _BUCKETS_IN_FLIGHT:
            finish_oldest()
    while in_flight:
        finish_oldest()
