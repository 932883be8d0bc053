"""DeepSpeech2: two convolutions, then bidirectional RNNs with BatchNorm between them."""

from __future__ import annotations

from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor, nn

RNN_TYPES: dict[str, Callable[..., nn.RNNBase]] = {
    "lstm": nn.LSTM,
    "gru": nn.GRU,
    "relu": partial(nn.RNN, nonlinearity="relu"),
}


class DeepSpeech2(nn.Module):
    """Maps fbank frames to CTC log-probabilities, one for every four frames.

    Padding reaches neither an utterance's output nor BatchNorm's statistics. Under bf16 the RNN
    layers run in fp32.

    Args:
      vocab_size: The number of tokens, with the blank.
      conv_channels: Channels of both convolutions.
      hidden_size: Units in each direction of an RNN layer.
      num_layers: The number of bidirectional RNN layers.
      rnn_type: ``"lstm"``, ``"gru"`` or ``"relu"`` (the paper's plain RNN).
      dropout: The share of each RNN layer's input, and of the last one's output, that is dropped.
      feature_dim: Bins in a frame.

    >>> model = DeepSpeech2(29, conv_channels=4, hidden_size=8, num_layers=1)
    >>> log_probs, lengths = model(torch.randn(2, 40, 80), torch.tensor([40, 21]))
    >>> tuple(log_probs.shape), lengths.tolist()
    ((2, 10, 29), [10, 6])
    """

    def __init__(
        self,
        vocab_size: int,
        conv_channels: int = 16,
        hidden_size: int = 128,
        num_layers: int = 2,
        rnn_type: str = "lstm",
        dropout: float = 0.0,
        feature_dim: int = 80,
    ) -> None:
        super().__init__()
        if rnn_type not in RNN_TYPES:
            raise ValueError(f"rnn_type is {rnn_type!r}; choose one of {', '.join(RNN_TYPES)}.")
        self.convs = nn.ModuleList(
            [_ConvLayer(1, conv_channels), _ConvLayer(conv_channels, conv_channels)]
        )
        sizes = [conv_channels * _halved(_halved(feature_dim))] + [hidden_size] * (num_layers - 1)
        self.rnns = nn.ModuleList(_RnnLayer(size, hidden_size, rnn_type) for size in sizes)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(hidden_size, vocab_size)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, time, bins) and lengths -> (batch, time / 4, tokens) and lengths."""
        logits, lengths = self.logits(features, lengths)
        return logits.float().log_softmax(-1), lengths

    def logits(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Like :meth:`forward`, without the softmax."""
        x = _standardize(features, lengths).unsqueeze(2)
        for conv in self.convs:
            x, lengths = conv(x, lengths)
        x = x.flatten(2)
        for rnn in self.rnns:
            x = rnn(self.dropout(x), lengths)
        return self.output(self.dropout(x)), lengths


class _ConvLayer(nn.Module):
    """Halves time and frequency of (batch, time, channels, bins)."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 5, stride=2, padding=2, bias=False)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self.conv(x.transpose(1, 2)).transpose(1, 2), _halved(lengths)
        return _on_frames(lambda frames: self.norm(frames).clamp(0, 20), x, lengths), lengths


class _RnnLayer(nn.Module):
    """Sums two one-way RNNs, the second over each utterance reversed within its own length.

    That equals a bidirectional RNN on packed sequences, which has no fast kernel on a CPU.
    """

    def __init__(self, input_size: int, hidden_size: int, rnn_type: str) -> None:
        super().__init__()
        self.onward = RNN_TYPES[rnn_type](input_size, hidden_size, batch_first=True)
        self.backward = RNN_TYPES[rnn_type](input_size, hidden_size, batch_first=True)
        self.norm = nn.BatchNorm1d(hidden_size)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        if x.dtype != torch.bfloat16:
            return self._both_ways(x, lengths)
        # Autocast gives cuDNN's RNNs fp16 even when asked for bf16, and no scaler is on to help.
        with torch.autocast(x.device.type, enabled=False):
            return self._both_ways(x.to(next(self.parameters())), lengths).bfloat16()

    def _both_ways(self, x: Tensor, lengths: Tensor) -> Tensor:
        rows = torch.arange(x.size(0), device=x.device)[:, None]
        mirrored = (lengths[:, None] - 1 - torch.arange(x.size(1), device=x.device)) % x.size(1)
        both = self.onward(x)[0] + self.backward(x[rows, mirrored])[0][rows, mirrored]
        return _on_frames(self.norm, both, lengths)


def _halved(size: Any) -> Any:
    return (size + 1) // 2


def _is_speech(x: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(x.size(1), device=x.device) < lengths[:, None]


def _on_frames(layer: Callable[[Tensor], Tensor], x: Tensor, lengths: Tensor) -> Tensor:
    """Apply ``layer`` to the real frames of (batch, time, ...), and zero the padding."""
    real = _is_speech(x, lengths).flatten().nonzero().squeeze(1)
    frames = x.flatten(0, 1)
    result = layer(frames.index_select(0, real))
    return result.new_zeros(frames.shape).index_copy(0, real, result).view(x.shape)


def _standardize(features: Tensor, lengths: Tensor) -> Tensor:
    """Give each utterance zero mean in every bin and unit variance overall."""
    padding = ~_is_speech(features, lengths)[:, :, None]
    count = lengths[:, None, None]
    mean = features.masked_fill(padding, 0).sum(1, keepdim=True) / count
    centred = (features - mean).masked_fill(padding, 0)
    variance = centred.square().sum(1, keepdim=True).mean(2, keepdim=True) / count
    return centred / (variance + 1e-5).sqrt()
