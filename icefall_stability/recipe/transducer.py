"""A stateless transducer on either encoder: k2's pruned RNN-T loss, and greedy decoding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from .. import InputError
from .tokens import BLANK

_CONTEXT = 2
_PRUNE_RANGE = 5


def import_k2() -> Any:
    try:
        import k2
    except (ImportError, OSError) as error:
        raise InputError(
            f"This loss needs k2 ({error}). Install the k2 wheel built for your exact torch"
            f" ({torch.__version__}) from https://k2-fsa.github.io/k2/installation/from_wheels.html;"
            " a plain `pip install k2` would replace torch with an old one. Or use --loss ctc."
        ) from None
    return k2


class Transducer(nn.Module):
    """``encoder.logits`` gives ``dim`` numbers a frame; the predictor sees the last two tokens."""

    def __init__(self, encoder: Any, dim: int, vocab_size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.embedding = nn.Embedding(vocab_size, dim)
        self.predictor = nn.Sequential(nn.Linear(_CONTEXT * dim, dim), nn.ReLU())
        self.predictor_proj = nn.Linear(dim, dim)
        self.joiner = nn.Sequential(nn.Tanh(), nn.Linear(dim, vocab_size))
        self.simple_am_proj = nn.Linear(dim, vocab_size)
        self.simple_lm_proj = nn.Linear(dim, vocab_size)

    def forward(
        self, features: Tensor, lengths: Tensor, tokens: list[list[int]]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The simple loss and the pruned loss, each summed over the batch, and the lengths."""
        k2 = import_k2()
        am, lengths = self.encoder.logits(features, lengths)
        rows = [torch.tensor([BLANK] * _CONTEXT + row) for row in tokens]
        history = pad_sequence(rows, batch_first=True, padding_value=BLANK).to(am.device)
        lm = self._predict(history.unfold(1, _CONTEXT, 1))
        boundary = torch.zeros(len(tokens), 4, dtype=torch.int64, device=am.device)
        boundary[:, 2], boundary[:, 3] = torch.tensor([len(row) for row in tokens]), lengths
        targets = {
            "symbols": history[:, _CONTEXT:].contiguous(),
            "termination_symbol": BLANK,
            "boundary": boundary,
            "reduction": "sum",
        }
        simple_lm, simple_am = self.simple_lm_proj(lm).float(), self.simple_am_proj(am).float()
        with torch.autocast(am.device.type, enabled=False):
            simple, occupancy = k2.rnnt_loss_smoothed(
                simple_lm,
                simple_am,
                lm_only_scale=0.25,
                am_only_scale=0.0,
                return_grad=True,
                **targets,
            )
        ranges = k2.get_rnnt_prune_ranges(*occupancy, boundary=boundary, s_range=_PRUNE_RANGE)
        am, lm = k2.do_rnnt_pruning(am, self.predictor_proj(lm), ranges)
        logits = self.joiner(am + lm).float()
        with torch.autocast(am.device.type, enabled=False):
            return simple, k2.rnnt_loss_pruned(logits, ranges=ranges, **targets), lengths

    def greedy_search(self, features: Tensor, lengths: Tensor) -> list[list[int]]:
        """The likeliest token until it is a blank, with as many a frame as training allows."""
        am, lengths = self.encoder.logits(features, lengths)
        context = torch.full((len(am), _CONTEXT), BLANK, device=am.device)
        emitted = []
        for frame in range(am.size(1)):
            for _ in range(_PRUNE_RANGE - 1):
                logits = self.joiner(am[:, frame] + self.predictor_proj(self._predict(context)))
                best = logits.argmax(1).masked_fill(lengths <= frame, BLANK)[:, None]
                emitted.append(best)
                if (best == BLANK).all():
                    break
                context = torch.where(best == BLANK, context, torch.cat([context[:, 1:], best], 1))
        return [[t for t in row if t != BLANK] for row in torch.cat(emitted, 1).tolist()]

    def _predict(self, contexts: Tensor) -> Tensor:
        return self.predictor(self.embedding(contexts).flatten(-2))
