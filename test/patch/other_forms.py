"""One real script for each form of training step, run in this process on a little of AN4.

The script, its optimizer, its scheduler and icefall's library are real. Where a recipe's model or
tokenizer needs packages that the tests do not have, a tiny one with the same interface stands in.
"""

import importlib.util
import json
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import soundfile
import torch
from lhotse import CutSet, Recording
from lhotse.dataset import (
    DynamicBucketingSampler,
    K2SpeechRecognitionDataset,
    SpeechSynthesisDataset,
)
from torch import nn
from torch.utils.data import DataLoader

from icefall_stability.cli import main

LETTERS = "_ABCDEFGHIJKLMNOPQRSTUVWXYZ "


def make_manifests(folder: Path, spoilt: str):
    """The clean and dirty corpora in shorter form. The spoilt cut gets NaN samples too."""
    for corpus in ("clean", "dirty"):
        cuts = CutSet.from_file(folder / corpus / "librispeech_cuts_train-all-shuf.jsonl.gz")
        cuts = list(cuts)[:52]
        for cut in cuts:
            said = cut.supervisions[0]
            said.text = said.text.ljust(20)  # mgb2 drops shorter texts
            cut.tokens, said.normalized_text = list(said.text), said.text
            if corpus == "dirty" and cut.id == spoilt:
                audio = cut.load_audio()[0]
                audio[100:200] = np.nan
                soundfile.write(folder / f"{cut.id}.wav", audio, 16000, "FLOAT")
                cut.recording = Recording.from_file(folder / f"{cut.id}.wav", cut.recording.id)
        CutSet.from_cuts(cuts[:40]).to_file(folder / corpus / "train.jsonl")
        CutSet.from_cuts(cuts[40:]).to_file(folder / corpus / "dev.jsonl")
    (folder / "tokens.txt").write_text("".join(f"{c}\t{i}\n" for i, c in enumerate(LETTERS[:-1])))
    (folder / "cmvn.json").write_text(json.dumps({"fbank_mean": -5.0, "fbank_std": 4.0}))
    sizes = dict.fromkeys(["fm_decoder_dim", "text_encoder_dim", "text_embed_dim"], 16)
    sizes.update(fm_decoder_feedforward_dim=32, text_encoder_feedforward_dim=32, feat_dim=80)
    sizes.update(fm_decoder_downsampling_factor=[1], fm_decoder_num_layers=[1], time_embed_dim=16)
    sizes.update(fm_decoder_cnn_module_kernel=[7], text_encoder_num_layers=1, query_head_dim=4)
    config = {"model": sizes, "feature": {"sampling_rate": 16000, "type": "vocos"}}
    (folder / "zipvoice.json").write_text(json.dumps(config))


def data_module(make_dataset):
    class DataModule:
        """Answers to whatever a recipe calls its cuts and its loaders."""

        def __init__(self, args):
            self.args = args

        @staticmethod
        def add_arguments(parser):
            parser.add_argument("--manifest-dir", type=Path)
            parser.add_argument("--max-duration", type=float)
            parser.add_argument("--deepspeed", action="store_true")
            parser.set_defaults(full_libri=False, do_normalize=True)

        def __getattr__(self, name):
            part = "train" if name.startswith("train") else "dev"
            if name.endswith("cuts"):
                return lambda: CutSet.from_file(self.args.manifest_dir / f"{part}.jsonl")
            return self.loader

        def loader(self, cuts, **_):
            sampler = DynamicBucketingSampler(
                cuts, max_duration=self.args.max_duration, num_buckets=2, shuffle=True
            )
            return DataLoader(make_dataset(), sampler=sampler, batch_size=None)

    return DataModule


def hubert_dataset():
    return importlib.import_module("dataset").HubertAsrDataset()


ASR = data_module(lambda: K2SpeechRecognitionDataset(return_cuts=True))
TTS = data_module(lambda: SpeechSynthesisDataset(return_tokens=True, return_cuts=True))


class Tiny(nn.Module):
    """Rebuilds its input through a bottleneck with dropout."""

    def __init__(self, *_, **__):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(80, 8), nn.Dropout(0.1), nn.Linear(8, 80))

    def errors(self, features):
        return (self.net(features / 10) - features / 10).square()


class Matcha(Tiny):
    def get_losses(self, batch):
        errors = self.errors(batch["y"].permute(0, 2, 1))
        return {"prior_loss": errors.mean(), "diff_loss": errors[..., :9].mean()}


class Valle(Tiny):
    def forward(self, y, **_):
        errors = self.errors(y)
        return None, errors.sum() / 80, {"worst": errors.max()}


class F5(Tiny):
    def forward(self, features, **_):
        return 30 * self.errors(features).mean(), None, None


class Hubert(Tiny):
    def forward(self, x, **_):
        errors = self.errors(300 * x[:, : x.shape[1] // 80 * 80].reshape(len(x), -1, 80))
        return errors.sum() / 80, errors[..., :9].sum() / 9, None, torch.full((len(x),), 50)


class Whisper(Tiny):
    is_multilingual, num_languages = True, 1

    def __init__(self):
        super().__init__()
        self.alignment_heads, self.embedding = None, nn.Embedding(32, 80)

    def encoder(self, features):
        return self.net(features.transpose(1, 2) / 10).mean(1, keepdim=True)

    def decoder(self, tokens, encoded):
        return self.embedding(tokens.clamp(max=31)) + encoded


class Letters:
    """As much of a tokenizer as each script uses."""

    pad_id, eot, vocab_size, sot_sequence_including_notimestamps = 0, 0, 32, (28, 29, 30, 31)

    def __init__(self, *_, **__):
        pass

    def encode(self, text):
        return [LETTERS.index(letter) for letter in text]

    def tokens_to_token_ids(self, rows, **_):
        return [self.encode(row) for row in rows]

    def __call__(self, rows):
        return torch.tensor(self.tokens_to_token_ids(rows)), torch.tensor([20] * len(rows))


@dataclass
class Form:
    script: str
    flags: str
    absent: str
    """Modules that the script imports, and that are not needed with the stand-ins."""
    stand_ins: dict = field(default_factory=dict)
    needs_k2: bool = False


_SAVING = "--save-every-n 100 --average-period 2"
FORMS = {
    "zipvoice": Form(
        "zipvoice/bin/train_zipvoice.py",
        f"{_SAVING} --dataset custom --tokenizer simple --token-file @/tokens.txt --lr-hours 1"
        " --model-config @/zipvoice.json --train-manifest %/train.jsonl --dev-manifest %/dev.jsonl"
        " --num-buckets 2 --num-workers 0 --return-cuts 1 --scan-oom 1",
        "jieba pypinyin pypinyin.contrib pypinyin.contrib.tone_convert piper_phonemize"
        " zipvoice.tokenizer.normalizer zipvoice.utils.feature",
    ),
    "hubert": Form(
        "egs/librispeech/SSL/hubert/finetune.py",
        f"{_SAVING} --bpe-model @/bpe.model --accum-grad 3",
        "asr_datamodule hubert model decoder joiner",
        {"LibriSpeechAsrDataModule": data_module(hubert_dataset), "get_model": Hubert},
    ),
    "f5-tts": Form(
        "egs/wenetspeech4tts/TTS/f5-tts/train.py",
        f"{_SAVING} --tokens @/tokens.txt --accumulate-grad-steps 3 --warmup-steps 6"
        " --decay-steps 60 --base-lr 0.01 --dtype float32 --valid-interval 5",
        "tts_datamodule model model.cfm model.dit model.utils",
        {"TtsDataModule": TTS, "get_model": F5},
    ),
    "valle": Form(
        "egs/wenetspeech4tts/TTS/valle/train.py",
        f"{_SAVING} --accumulate-grad-steps 3 --warmup-steps 6 --dtype float32 --valid-interval 5",
        "tts_datamodule tokenizer valle",
        {"TtsDataModule": TTS, "VALLE": Valle, "get_text_token_collater": Letters},
    ),
    "matcha": Form(
        "egs/ljspeech/TTS/matcha/train.py",
        "--save-every-n 1 --cmvn @/cmvn.json",
        "tts_datamodule tokenizer models models.matcha_tts",
        {"LJSpeechTtsDataModule": TTS, "MatchaTTS": Matcha, "Tokenizer": Letters},
        needs_k2=True,
    ),
    "whisper": Form(
        "egs/aishell/ASR/whisper/train.py",
        "--average-period 2 --base-lr 0.01 --use-fp16 0",
        "asr_datamodule whisper whisper_encoder_forward_monkey_patch deepspeed deepspeed.utils"
        " deepspeed.utils.zero_to_fp32",
        {
            "AishellAsrDataModule": ASR,
            "deepspeed": SimpleNamespace(add_config_arguments=lambda parser: parser),
            "whisper": SimpleNamespace(
                load_model=lambda *_: Whisper(), tokenizer=SimpleNamespace(get_tokenizer=Letters)
            ),
        },
    ),
    "mgb2": Form(
        "egs/mgb2/ASR/pruned_transducer_stateless5/train.py",
        f"{_SAVING} --bpe-model @/bpe.model --num-encoder-layers 3 --dim-feedforward 32 --nhead 2"
        " --encoder-dim 16 --decoder-dim 16 --joiner-dim 16",
        "asr_datamodule nvidia_smi",
        {"MGB2AsrDataModule": ASR, "memory_debugging": lambda: None},
        needs_k2=True,
    ),
}


def train(form: Form, root: Path, corpus: Path, exp: Path, patched: bool):
    """Run a copy of the script for two epochs, and return the last checkpoint."""
    exp.mkdir()
    script = Path(shutil.copyfile(root / form.script, exp / "script.py"))
    if patched:
        assert main(["patch", str(script), "--levels", "helpers,guard"]) == 0
        assert "guard.step(" in script.read_text()
    flags = f"--num-epochs 2 --tensorboard 0 --max-duration 6 --manifest-dir % {form.flags}".split()
    flags = [word.replace("@", str(corpus.parent)).replace("%", str(corpus)) for word in flags]
    absent = form.absent.split()
    if (root / "icefall").is_dir() and not importlib.util.find_spec("k2"):
        absent += ["k2", "k2.version", "pypinyin", "pypinyin.contrib.tone_convert"]
    before = set(sys.modules)
    sys.modules.update({name: mock.MagicMock() for name in absent})
    paths = [str((root / form.script).parent), str(root), *sys.path]
    words = ["train", "--exp-dir", str(exp), *flags]
    once_a_process = mock.patch("torch.set_num_interop_threads")
    try:
        with mock.patch.multiple(sys, path=paths, argv=words), once_a_process:
            spec = importlib.util.spec_from_file_location("script", script)
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
            vars(module).update(form.stand_ins, get_env_info=dict)
            module.main()
            return torch.load(exp / "epoch-2.pt", weights_only=False)
    finally:
        own = {path.stem for folder in paths[:2] for path in Path(folder).iterdir()}
        for name in set(sys.modules) - before:  # recipes use the same names for their modules
            if name in absent or name.partition(".")[0] in own:
                del sys.modules[name]
