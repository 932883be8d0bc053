"""icefall's Zipformer at 65,000 parameters, run unedited in half precision on a CPU."""

import contextlib
import functools
import importlib
import math
import os
import sys
import types
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.nn import functional

MEL_BINS, WIDTH = 24, 48
SWOOSH = {"swoosh_l": (4.0, 0.035), "swoosh_r": (1.0, 0.313261687)}
"""The shift and the offset of the two activations that Zipformer takes from k2."""


@functools.cache
def icefall(name):
    """One of the modules of egs/librispeech/ASR/zipformer."""
    _prepare_imports()
    return importlib.import_module(name)


@functools.cache
def _prepare_imports():
    """Stand in for k2, and point CUDA's autocast at the CPU."""
    if "ICEFALL_ROOT" not in os.environ:
        sys.exit("Set ICEFALL_ROOT to a checkout of icefall.")
    k2 = types.ModuleType("k2")
    for name, (shift, offset) in SWOOSH.items():
        vars(k2).update(_swoosh(name, shift, offset))
    utils = types.ModuleType("icefall.utils")
    utils.torch_autocast = functools.partial(torch.autocast, "cpu")
    sys.modules.update({"k2": k2, "icefall": types.ModuleType("icefall"), "icefall.utils": utils})
    for name in ("custom_fwd", "custom_bwd"):
        setattr(
            torch.cuda.amp, name, functools.partial(getattr(torch.amp, name), device_type="cpu")
        )
    sys.path.append(str(Path(os.environ["ICEFALL_ROOT"], "egs/librispeech/ASR/zipformer")))


def _swoosh(name, shift, offset):
    def value(x):
        return functional.softplus(x.float() - shift) - 0.08 * x.float() - offset

    def with_slope(x):
        return value(x), torch.sigmoid(x.float() - shift) - 0.08

    return {name: value, f"{name}_forward": value, f"{name}_forward_and_deriv": with_slope}


@contextlib.contextmanager
def tensor_cores(largest):
    """Under autocast, products take and give half precision but sum in fp32, as on a GPU.

    That is three times as fast as the CPU's own fp16. A forward result in fp16 over ``largest``
    becomes infinite, which narrows the range.
    """

    def product(operation, *operands, **options):
        if not torch.is_autocast_enabled("cpu"):
            return operation(*operands, **options)
        half = torch.get_autocast_dtype("cpu")
        rounded = [x.to(half).float() if torch.is_tensor(x) else x for x in operands]
        torch.set_autocast_enabled("cpu", False)
        try:
            result = operation(*rounded, **options)
        finally:
            torch.set_autocast_enabled("cpu", True)
        narrowed = half == torch.float16 and largest < math.inf
        in_forward = torch._C._current_autograd_node() is None
        if narrowed and in_forward and result.detach().abs().max() > largest:
            result = result * torch.where(result.abs() > largest, math.inf, 1.0)
        return result.to(half)

    products = [(functional, name) for name in ("conv1d", "conv2d", "linear")] + [(torch, "matmul")]
    with contextlib.ExitStack() as stack:
        for owner, name in products:
            replacement = functools.partial(product, getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, replacement))
        yield


class CtcZipformer(nn.Module):
    def __init__(self, tokens):
        super().__init__()
        dropout = functools.partial(icefall("scaling").ScheduledFloat, (0.0, 0.3), (20000.0, 0.1))
        self.encoder_embed = icefall("subsampling").Conv2dSubsampling(
            MEL_BINS, WIDTH, 4, 8, 16, dropout=dropout()
        )
        self.encoder = icefall("zipformer").Zipformer2(
            downsampling_factor=(1,),
            num_encoder_layers=(1,),
            encoder_dim=(WIDTH,),
            encoder_unmasked_dim=(WIDTH,),
            query_head_dim=8,
            pos_head_dim=4,
            value_head_dim=8,
            pos_dim=16,
            num_heads=2,
            feedforward_dim=2 * WIDTH,
            cnn_module_kernel=15,
            dropout=dropout(),
        )
        self.ctc_output = nn.Sequential(nn.Dropout(0.1), nn.Linear(WIDTH, tokens))

    def forward(self, features, frames):
        """Returns log-probabilities as (time, cut, token), and the lengths."""
        x, lengths = self.encoder_embed(features, frames)
        padding = torch.arange(x.size(1)) >= lengths.unsqueeze(1)
        x, lengths = self.encoder(x.transpose(0, 1), lengths, padding)
        return self.ctc_output(x).float().log_softmax(-1), lengths
