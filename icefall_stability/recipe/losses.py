"""The losses, summed over utterances as in icefall, and the numbers that go into the log."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .tokens import BLANK
from .transducer import import_k2


class Metrics(dict):
    """Sums that print per frame, like icefall's ``MetricsTracker``.

    >>> print(Metrics(frames=10, loss=4.0) + Metrics(frames=10, loss=2.0))
    loss=0.3, over 20.00 frames.
    """

    def __add__(self, other: Metrics) -> Metrics:
        return Metrics({key: self.get(key, 0) + other.get(key, 0) for key in {**self, **other}})

    def __mul__(self, factor: float) -> Metrics:
        return Metrics({key: value * factor for key, value in self.items()})

    def __str__(self) -> str:
        losses = "".join(f"{key}={value:.4g}, " for key, value in self.per_frame().items())
        return f"{losses}over {self.get('frames', 0):.2f} frames. "

    def per_frame(self) -> dict[str, float]:
        frames = self.get("frames")
        return {k: v / frames for k, v in self.items() if k != "frames"} if frames else {}


class Loss:
    """A ``loss_fn`` for the guard.

    Args:
      kind: ``"ctc"``, ``"k2-ctc"`` or ``"pruned-rnnt"``.
      tokenizer: A sentencepiece model.
    """

    def __init__(self, kind: str, tokenizer: Any) -> None:
        if kind != "ctc":
            import_k2()
        self.kind, self.tokenizer = kind, tokenizer
        self.warmed_up = 1.0
        """From 0 to 1. The pruned loss is useless until the simple one finds alignments."""

    def __call__(self, model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, Metrics]:
        tokens = self.tokenizer.encode(list(batch["supervisions"]["text"]))
        terms = {}
        if self.kind == "pruned-rnnt":
            simple, pruned, lengths = model(*model_inputs(model, batch), tokens)
            ramp = self.warmed_up if model.training else 1.0
            loss = (1 - 0.5 * ramp) * simple + (0.1 + 0.9 * ramp) * pruned
            terms = {"simple_loss": simple, "pruned_loss": pruned}
        else:
            log_probs, lengths = model(*model_inputs(model, batch))
            loss = (_k2_ctc if self.kind == "k2-ctc" else _ctc)(log_probs, lengths, tokens)
        terms = {"frames": lengths.sum(), "loss": loss, **terms}
        values = torch.stack([term.detach().float() for term in terms.values()]).tolist()
        return loss, Metrics(zip(terms, values))


def model_inputs(model: nn.Module, batch: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The features and their lengths, on the model's device."""
    device = next(model.parameters()).device
    return batch["inputs"].to(device), batch["supervisions"]["num_frames"].to(device).long()


def _ctc(log_probs: Tensor, lengths: Tensor, tokens: list[list[int]]) -> Tensor:
    targets = torch.tensor([token for row in tokens for token in row], dtype=torch.long)
    return nn.functional.ctc_loss(
        log_probs.transpose(0, 1),
        targets.to(log_probs.device),
        lengths,
        torch.tensor([len(row) for row in tokens]),
        blank=BLANK,
        reduction="sum",
    )


def _k2_ctc(log_probs: Tensor, lengths: Tensor, tokens: list[list[int]]) -> Tensor:
    if log_probs.isnan().any():
        return log_probs.sum()  # k2 would abort the whole process, or hide the NaN
    k2 = import_k2()
    frames, order = lengths.cpu().sort(descending=True, stable=True)  # k2 wants the longest first
    segments = torch.stack([order, torch.zeros_like(order), frames], 1).int()
    graphs = k2.ctc_graph([tokens[row] for row in order], device=log_probs.device)
    return k2.ctc_loss(graphs, k2.DenseFsaVec(log_probs, segments), reduction="sum")
