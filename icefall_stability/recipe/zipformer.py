"""The authors' Zipformer, ScaledAdam and Eden, from the ``zipformer`` package."""

from __future__ import annotations

import importlib
import os
import shutil
from typing import Any

import torch
from torch import Tensor, nn

from .. import InputError

# Layers, feed-forward width, encoder width and unmasked width of each stack. All but the first
# are icefall's published sizes.
_STACKS = {
    "tiny": ((1, 1, 1), (192, 192, 192), (96, 96, 96), (64, 64, 64)),
    "small": (
        (2, 2, 2, 2, 2, 2),
        (512, 768, 768, 768, 768, 768),
        (192, 256, 256, 256, 256, 256),
        (192, 192, 192, 192, 192, 192),
    ),
    "medium": (
        (2, 2, 3, 4, 3, 2),
        (512, 768, 1024, 1536, 1024, 768),
        (192, 256, 384, 512, 384, 256),
        (192, 192, 256, 256, 256, 192),
    ),
    "large": (
        (2, 2, 4, 5, 4, 2),
        (512, 768, 1536, 2048, 1536, 768),
        (192, 256, 512, 768, 512, 256),
        (192, 192, 256, 320, 256, 192),
    ),
}
_USUAL = {
    "downsampling_factor": (1, 2, 4, 8, 4, 2),
    "num_heads": (4, 4, 4, 8, 4, 4),
    "cnn_module_kernel": (31, 31, 15, 15, 15, 31),
    "query_head_dim": 32,
    "pos_dim": 48,
}
_TINY = {
    "downsampling_factor": (2, 4, 2),
    "num_heads": 4,
    "cnn_module_kernel": 15,
    "query_head_dim": 16,
    "pos_dim": 24,
}
# On a CPU the usual front end alone would cost several times the tiny encoder.
_TINY_FRONT_END = {"layer2_channels": 16, "layer3_channels": 16}


class Zipformer(nn.Module):
    """The front end, the encoder and an output layer, called as ``DeepSpeech2`` is."""

    def __init__(self, vocab_size: int, size: str) -> None:
        super().__init__()
        layers, feedforward, widths, unmasked = _STACKS[size]
        dropout = _module("modules.scaling").ScheduledFloat((0.0, 0.3), (20000.0, 0.1))
        self.encoder_embed = _module("modules.subsampling").Conv2dSubsampling(
            80, widths[0], dropout=dropout, **(_TINY_FRONT_END if size == "tiny" else {})
        )
        self.encoder = _module("modules.zipformer").Zipformer(
            output_downsampling_factor=2,
            num_encoder_layers=layers,
            feedforward_dim=feedforward,
            encoder_dim=widths,
            encoder_unmasked_dim=unmasked,
            value_head_dim=12,
            dropout=dropout,
            **(_TINY if size == "tiny" else _USUAL),
        )
        self.output = nn.Sequential(nn.Dropout(0.1), nn.Linear(max(widths), vocab_size))
        for name, module in self.named_modules():
            if hasattr(module, "name"):
                module.name = name  # type: ignore[assignment]

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        logits, lengths = self.logits(features, lengths)
        return logits.float().log_softmax(-1), lengths

    def logits(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x, lengths = self.encoder_embed(features, lengths)
        padding = torch.arange(x.size(1), device=x.device) >= lengths[:, None]
        x, lengths = self.encoder(x.transpose(0, 1), lengths, padding)
        return self.output(x.transpose(0, 1)), lengths


def scaled_adam(model: nn.Module, base_lr: float) -> torch.optim.Optimizer:
    groups = _module("utils").get_parameter_groups_with_lrs(model, lr=base_lr, include_names=True)
    return _module("modules.optim").ScaledAdam(groups, lr=base_lr, clipping_scale=2.0)


def eden(optimizer: torch.optim.Optimizer, warmup_steps: float) -> Any:
    return _module("modules.optim").Eden(
        optimizer, lr_batches=7500, lr_epochs=3.5, warmup_batches=warmup_steps, warmup_start=0.1
    )


def forget_positions(model: nn.Module) -> None:
    """Drop the cached positional encodings, so that a trace computes them for any length."""
    for module in model.modules():
        if type(module).__name__ == "CompactRelPositionalEncoding":
            module.pe = None  # type: ignore[assignment]


class HiddenState:
    """What Zipformer keeps outside its ``state_dict``. Other models have none."""

    def __init__(self, model: nn.Module) -> None:
        self._scheduled: list[Any] = [m for m in model.modules() if hasattr(m, "batch_count")]
        self._whiteners: list[Any] = [m for m in model.modules() if type(m).__name__ == "Whiten"]

    def set_batch_count(self, count: float) -> None:
        """Move the schedules of dropout, layer skipping and the balancers."""
        for module in self._scheduled:
            module.batch_count = count

    def state(self) -> list[float]:
        """Each whitener's chance to act, which its last backward pass on this rank has set."""
        return [module.prob for module in self._whiteners]

    def load(self, state: list[float]) -> None:
        for module, prob in zip(self._whiteners, state):
            module.prob = prob


def _module(name: str) -> Any:
    if not (torch.cuda.is_available() and shutil.which(os.environ.get("CXX", "c++"))):
        # The package calls torch.compile, which needs a compiler and takes long to pay on a CPU.
        os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    try:
        return importlib.import_module("zipformer." + name)
    except (ImportError, OSError) as error:
        raise InputError(
            f"--model zipformer needs the zipformer package ({error}). In a checkout, run"
            " `pip install '.[zipformer]'`. It needs Python 3.10 or later and a torch from 2.1"
            f" to 2.7, and pip would replace any other (here: {torch.__version__}), so a new"
            " virtual environment is safest. run.sh makes one when none is active."
        ) from None
