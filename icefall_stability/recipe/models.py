"""Build the model, the optimizer, the scheduler and the guard that the settings ask for."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from .. import Guard, GuardConfig, InputError, WarmupAnneal
from . import ranks, zipformer
from .ds2 import DeepSpeech2
from .settings import Settings
from .transducer import Transducer


def build_model(settings: Settings, vocab_size: int) -> nn.Module:
    if settings.loss != "pruned-rnnt":
        return _encoder(settings, vocab_size)
    dim = 128 if settings.size == "tiny" else 512
    return Transducer(_encoder(settings, dim), dim, vocab_size)


def build_optimizer(settings: Settings, model: nn.Module) -> torch.optim.Optimizer:
    if settings.model == "zipformer":
        return zipformer.scaled_adam(model, settings.base_lr)
    return torch.optim.AdamW(
        model.parameters(), settings.base_lr, betas=(0.9, 0.98), weight_decay=0.05
    )


def build_scheduler(settings: Settings, optimizer: Any) -> Any:
    if settings.scheduler == "eden":
        # Eden counts batches, whether or not they end in an update.
        return zipformer.eden(optimizer, settings.warmup_steps * settings.accumulate)
    return WarmupAnneal(
        optimizer,
        settings.warmup_steps,
        power=settings.lr_power,
        patience=settings.patience,
        plateau_factor=settings.plateau_factor,
    )


def build_scaler(settings: Settings) -> Any:
    """The gradient scaler, or None if the run is not in fp16."""
    on_gpu = ranks.device().type == "cuda"
    if (settings.use_fp16 or settings.use_bf16) and settings.model == "zipformer" and not on_gpu:
        raise InputError("Zipformer's mixed precision works only on a GPU. Train in fp32 here.")
    if not settings.use_fp16:
        return None
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(ranks.device().type, init_scale=1.0)
    if not on_gpu:
        raise InputError("--use-fp16 on a CPU needs torch 2.3 or later. Try --use-bf16.")
    return torch.cuda.amp.GradScaler(init_scale=1.0)


def build_guard(
    settings: Settings,
    model: nn.Module,
    optimizer: Any,
    scheduler: Any,
    scaler: Any,
    params: dict[str, Any],
    **told: Any,
) -> Guard:
    half = torch.float16 if settings.use_fp16 else torch.bfloat16
    config = GuardConfig.from_params(
        params,
        clip_norm=settings.clip_norm or None,
        clip_running=settings.clip_running or None,
        accumulate=settings.accumulate,
    )
    return Guard(
        model,
        optimizer,
        scheduler,
        scaler,
        exp_dir=params["exp_dir"],
        params=params,
        amp_dtype=half if settings.use_fp16 or settings.use_bf16 else None,
        config=config,
        **told,
    )


def _encoder(settings: Settings, outputs: int) -> nn.Module:
    if settings.model == "zipformer":
        return zipformer.Zipformer(outputs, settings.size)
    return DeepSpeech2(
        outputs,
        settings.conv_channels,
        settings.hidden_size,
        settings.num_layers,
        settings.rnn_type,
        settings.dropout,
    )
