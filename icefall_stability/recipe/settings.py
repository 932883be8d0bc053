"""The settings of a training run. Each field is a flag of ``icefall-stability train``."""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass, field, fields, replace
from typing import Any

from .. import InputError
from .corpus import Corpus

SIZES = ("tiny", "small", "medium", "large")
SAMPLERS = ("bucketing", "batch_shuffle", "batch_shuffle_clipped", "instance_shuffle")


def _flag(default: Any, help: str, **rules: Any) -> Any:
    """Rules: ``choices``; ``least`` and ``most``, or ``above`` and ``below``; ``fitted`` if the
    default follows the corpus; ``fixed`` if a run cannot change it once it has begun."""
    if rules.get("fitted"):
        rules["note"] = "*"
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True)
class Settings:
    model: str = _flag("ds2", "DeepSpeech2 or Zipformer", choices=("ds2", "zipformer"), fixed=True)
    size: str = _flag("tiny", "of the model", choices=SIZES, fitted=True, fixed=True)
    rnn_type: str = _flag("lstm", "DeepSpeech2's", choices=("lstm", "gru", "relu"), fixed=True)
    conv_channels: int = _flag(16, "DeepSpeech2's", least=1, fitted=True, fixed=True)
    hidden_size: int = _flag(128, "DeepSpeech2's, a direction", least=1, fitted=True, fixed=True)
    num_layers: int = _flag(2, "DeepSpeech2's RNN layers", least=1, fitted=True, fixed=True)
    dropout: float = _flag(0.2, "DeepSpeech2's", least=0, below=1, fitted=True)
    loss: str = _flag(
        "ctc", "the last two need k2", choices=("ctc", "k2-ctc", "pruned-rnnt"), fixed=True
    )
    finetune_ckpt: str = _flag(
        "", "start from this file of `export`, at a lower rate", fixed=True, metavar="FILE", note=""
    )

    num_epochs: int = _flag(30, "the last epoch to train", least=1, fitted=True)
    base_lr: float = _flag(0.003, "the peak learning rate", above=0, fitted=True)
    scheduler: str = _flag(
        "anneal", "eden is for Zipformer", choices=("anneal", "eden"), fitted=True, fixed=True
    )
    warmup_steps: int = _flag(0, "the warm-up in updates", least=0, fitted=True)
    warmup_epochs: float = _flag(0.0, "or in epochs", least=0, fitted=True)
    lr_power: float = _flag(
        -0.5, "update u gets base_lr * (u / warm-up) ** this", most=0, fitted=True
    )
    patience: int = _flag(
        0, "anneal after so many validations with no best; 0: never", least=0, fitted=True
    )
    plateau_factor: float = _flag(0.75, "what that multiplies the rate by", above=0, below=1)
    return_to_best: bool = _flag(False, "also go back to the best weights then")
    clip_norm: float = _flag(0.0, "clip the gradient to this norm; 0: off", least=0)
    clip_running: float = _flag(
        2.0, "or to this multiple of its running median; 0: off", least=0, fitted=True
    )
    accumulate: int = _flag(1, "batches to an update", least=1)
    use_fp16: bool = _flag(False, "mixed precision with a gradient scaler")
    use_bf16: bool = _flag(False, "mixed precision in bfloat16")

    sampler: str = _flag("bucketing", "the others take --batch-size", choices=SAMPLERS, fixed=True)
    max_duration: float = _flag(40.0, "padded seconds in a rank's batch", above=0, fitted=True)
    batch_size: int = _flag(16, "cuts in a rank's batch", least=1)
    sortagrad: bool = _flag(True, "the first epoch goes from short cuts to long")
    enable_spec_aug: bool = _flag(True, "SpecAugment")
    enable_musan: bool = _flag(True, "mix in the noise of `prepare --musan-dir`, if any")
    num_workers: int = _flag(0, "loader processes of a rank", least=0, fitted=True)
    seed: int = _flag(42, "of the weights, the order and the augmentation", least=0, below=2**32)

    log_interval: int = _flag(50, "batches between log lines", least=1)
    valid_interval: int = _flag(3000, "updates between validations in an epoch", least=1)
    save_every_n: int = _flag(1000, "batches between checkpoint-N.pt files", least=1)
    keep_last_k: int = _flag(5, "how many of those to keep", least=1)
    tensorboard: bool = _flag(True, "write to <exp-dir>/tensorboard")

    def as_flags(self) -> str:
        """The settings that bear on this run, as a command line."""
        shown = {k: v for k, v in vars(self).items() if self.idle_because(k) is None}
        del shown["warmup_epochs"]
        words = {k: str(int(v) if isinstance(v, bool) else v) for k, v in shown.items()}
        return " ".join(f"{flag(k)} {shlex.quote(word)}" for k, word in words.items() if word)

    def idle_because(self, name: str) -> str | None:
        """What a setting needs in order to have any effect, if this run lacks it."""
        if name in _DS2_ONLY and self.model != "ds2":
            return "--model ds2"
        if name in ("lr_power", "patience") and self.scheduler != "anneal":
            return "--scheduler anneal"
        if name in ("plateau_factor", "return_to_best") and not self.patience:
            return "--patience"
        if name == "batch_size" and self.sampler == "bucketing":
            return f"--sampler {' or '.join(SAMPLERS[1:])}"
        return None


_DS2_ONLY = ("rnn_type", "conv_channels", "hidden_size", "num_layers", "dropout")
_DS2_SIZES: dict[Any, dict[str, Any]] = {
    "tiny": {"conv_channels": 16, "hidden_size": 128, "num_layers": 2, "base_lr": 3e-3},
    "small": {"conv_channels": 32, "hidden_size": 320, "num_layers": 3, "base_lr": 2e-3},
    "medium": {"conv_channels": 32, "hidden_size": 800, "num_layers": 5, "base_lr": 1e-3},
    "large": {"conv_channels": 32, "hidden_size": 1760, "num_layers": 7, "base_lr": 3e-4},
}
# For corpora under so many hours: the synthetic one, AN4, Mini LibriSpeech, and the rest.
_BY_HOURS: dict[float, dict[str, Any]] = {
    0.5: {"size": "tiny", "num_epochs": 15, "max_duration": 20.0},
    3: {"size": "tiny", "num_epochs": 20, "max_duration": 25.0, "lr_power": 0.0, "patience": 1},
    30: {"size": "small", "num_epochs": 30, "max_duration": 200.0},
    math.inf: {"size": "medium", "num_epochs": 30, "max_duration": 600.0, "dropout": 0.1},
}
_RIVALS = (
    ("warmup_steps", "warmup_epochs"),
    ("clip_norm", "clip_running"),
    ("use_fp16", "use_bf16"),
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def check_flags(given: dict[str, Any]) -> None:
    """Refuse values that are wrong for any corpus."""
    for spec in fields(Settings):
        if spec.name in given:
            _check(spec.name, given[spec.name], spec.metadata)
    for pair in _RIVALS:
        if all(given.get(name) for name in pair):
            raise InputError(f"Give {flag(pair[0])} or {flag(pair[1])}, not both.")


def resolve(
    given: dict[str, Any], earlier: dict[str, Any], corpus: Corpus, world_size: int, on_gpu: bool
) -> Settings:
    """Take each setting from the flags given, else from the run so far, else fit the corpus."""
    check_flags(given)
    for name in (spec.name for spec in fields(Settings) if spec.metadata.get("fixed")):
        if name in given and name in earlier and given[name] != earlier[name]:
            began = (
                f"with {flag(name)} {earlier[name]}" if earlier[name] else f"without {flag(name)}"
            )
            raise InputError(
                f"This run began {began}, so it cannot go on with"
                f" {given[name]}. Give a new --work-dir, or a new --exp-dir to share the data."
            )
    chosen = {**earlier, **given}
    for pair in _RIVALS:
        for name, rival in (pair, pair[::-1]):
            if name in given and rival not in given and (given[name] or "use_" not in name):
                chosen[rival] = 0
    settings = Settings(**{**_fitted(chosen, corpus, on_gpu), **chosen})
    for name, value in given.items():
        needs = settings.idle_because(name)
        if needs and value:
            raise InputError(f"{flag(name)} has no effect without {needs}. Add that or drop it.")
    if settings.scheduler == "eden" and settings.model != "zipformer":
        raise InputError("--scheduler eden comes with --model zipformer. Use --scheduler anneal.")
    if not settings.warmup_epochs:
        return settings
    # Kept in steps, so that the rate does not jump if a restart changes the batch size.
    train = corpus.parts["train"]
    bucketing = settings.sampler == "bucketing"
    batches = (
        train.seconds / settings.max_duration if bucketing else train.cuts / settings.batch_size
    )
    steps = settings.warmup_epochs * batches / world_size / settings.accumulate
    return replace(settings, warmup_steps=math.ceil(steps), warmup_epochs=0.0)


def _fitted(chosen: dict[str, Any], corpus: Corpus, on_gpu: bool) -> dict[str, Any]:
    fitted: dict[str, Any] = {"warmup_epochs": 1.0, "num_workers": 2 if on_gpu else 0}
    fitted.update(next(row for hours, row in _BY_HOURS.items() if corpus.hours < hours))
    if chosen.get("model") == "zipformer":
        # ScaledAdam clips by itself.
        fitted.update(base_lr=0.045, scheduler="eden", clip_running=0.0, lr_power=-0.5, patience=0)
    else:
        fitted.update(_DS2_SIZES[chosen.get("size", fitted["size"])])
    if fitted.get("patience") and "valid_interval" in chosen:
        fitted["patience"] = 3  # one bad validation means little if they come often
    if chosen.get("finetune_ckpt"):
        fitted["base_lr"] = round(fitted["base_lr"] / 10, 8)  # as in icefall's finetune.py
    return fitted


def _check(name: str, value: Any, rules: Any) -> None:
    wanted = None
    if "choices" in rules:
        wanted = None if value in rules["choices"] else "one of " + ", ".join(rules["choices"])
    elif not isinstance(value, (int, float)):
        return  # a path
    elif not math.isfinite(value):
        wanted = "a finite number"
    elif value < rules.get("least", value) or value <= rules.get("above", -math.inf):
        wanted = f"{rules['least']} or more" if "least" in rules else f"more than {rules['above']}"
    elif value > rules.get("most", value) or value >= rules.get("below", math.inf):
        wanted = f"{rules['most']} or less" if "most" in rules else f"less than {rules['below']}"
    if wanted:
        raise InputError(f"{flag(name)} is {value}; give {wanted}.")
