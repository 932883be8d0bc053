"""Run copies of icefall's own recipes on a CPU, on a little of AN4."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from lhotse import CutSet, Fbank, Recording, SupervisionSegment
from lhotse.features.io import NumpyFilesWriter

from icefall_stability.cli import main

_MODEL = "--decoder-dim 32 --joiner-dim 32 --num-encoder-layers 1,1 "
MODELS = {
    "zipformer": _MODEL + "--downsampling-factor 1,2 --feedforward-dim 64,64 --num-heads 2,2"
    " --encoder-dim 32,32 --encoder-unmasked-dim 24,24 --cnn-module-kernel 7,7"
    " --query-head-dim 8 --value-head-dim 8 --pos-dim 16",
    "pruned_transducer_stateless7": _MODEL + "--zipformer-downsampling-factors 1,2"
    " --feedforward-dims 64,64 --nhead 2,2 --encoder-dims 32,32 --attention-dims 16,16"
    " --encoder-unmasked-dims 24,24 --cnn-module-kernels 7,7",
}
_TRAINING = (
    "--num-epochs 1 --enable-musan 0 --num-buckets 2 --tensorboard 0 --num-workers 0"
    " --save-every-n 5 --average-period 5"
)
_RECORD = """\
    import traceback
    _in_audit = any(call.filename.endswith("/audit.py") for call in traceback.extract_stack())
    if model.training and "cur_epoch" in params and not _in_audit:
        _ids = " ".join(cut.id for cut in batch["supervisions"]["cut"])
        logging.info(f"SEEN {params.batch_idx_train} {_ids}")
        if (params.exp_dir / f"nan-at-{params.batch_idx_train}").exists():
            (params.exp_dir / f"nan-at-{params.batch_idx_train}").unlink()
            next(model.parameters()).data.fill_(float("nan"))
        if (params.exp_dir / f"sigterm-at-{params.batch_idx_train}").exists():
            import os
            (params.exp_dir / f"sigterm-at-{params.batch_idx_train}").unlink(missing_ok=True)
            os.killpg(0, 15)
"""


def read_an4(folder: Path, count: int):
    """The first utterances of 1.1 to 1.9 seconds."""
    for transcript in sorted(folder.rglob("*.trans.txt")):
        for line in transcript.read_text().splitlines():
            name, text = line.split(" ", 1)
            cut = Recording.from_file(transcript.parent / f"{name}.flac").to_cut().with_id(name)
            if count and 1.1 <= cut.duration <= 1.9 and len(text) < 20:
                cut.supervisions = [SupervisionSegment(name, name, 0, cut.duration, text=text)]
                count -= 1
                yield cut


def make_corpora(an4: Path, folder: Path):
    """Write a BPE model and three sets of manifests. Returns the spoilt cuts' IDs."""
    import sentencepiece

    with NumpyFilesWriter(folder / "features") as writer:
        cuts = [
            cut.compute_and_store_features(Fbank(), writer)
            for cut in read_an4(an4 / "train-clean-5", 92)
        ]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(cut.supervisions[0].text for cut in cuts),
        model_prefix=str(folder / "bpe"),
        vocab_size=40,
        user_defined_symbols=["<blk>", "<sos/eos>"],
        unk_id=2,
        bos_id=-1,
        eos_id=-1,
        minloglevel=2,
    )
    train, dev = cuts[:80], cuts[80:]
    parts = {"train-all-shuf": train, "dev-clean": dev[:6], "dev-other": dev[6:]}
    parts.update({"test-clean": dev, "test-other": dev})

    def write(corpus):
        (folder / corpus).mkdir()
        for part, members in parts.items():
            CutSet.from_cuts(members).to_file(folder / corpus / f"librispeech_cuts_{part}.jsonl.gz")
        for part, members in {"S": train[:40], "DEV": dev[:10]}.items():  # for finetune.py
            CutSet.from_cuts(members).to_file(folder / corpus / f"cuts_{part}.jsonl.gz")

    write("clean")
    spoilt = {"train": train[7], "dev": dev[3]}
    said = spoilt["train"].supervisions[0]
    text, said.text = said.text, "E" * (spoilt["train"].num_frames // 6)  # CTC needs twice that
    write("repeats")
    said.text = text
    for cut in spoilt.values():
        features = cut.load_features()
        features[20:30] = np.nan
        np.save(folder / f"{cut.id}.npy", features)
        cut.features.storage_path, cut.features.storage_key = str(folder), f"{cut.id}.npy"
    write("dirty")
    return {part: cut.id for part, cut in spoilt.items()}


def _edit(path: Path, old: str, new: str):
    assert old in path.read_text(), f"{path} no longer has {old!r}"
    path.write_text(path.read_text().replace(old, new))


class Recipe:
    """A copy of a recipe that uses gloo in place of NCCL, and logs the cuts that it trains on."""

    def __init__(self, root: Path, name: str, folder: Path, data: Path, levels: str = ""):
        self.name, self.folder, self.data = name, folder, data
        shutil.copytree(root / "icefall", folder / "icefall", copy_function=shutil.copyfile)
        (folder / name).mkdir()
        for script in (root / "egs/librispeech/ASR" / name).glob("*.py"):
            shutil.copyfile(script, folder / name / script.name)
        if levels:
            assert main(["patch", str(folder / name), "--levels", levels]) == 0
        _edit(folder / "icefall/dist.py", '"nccl"', '"gloo"')
        _edit(folder / "icefall/dist.py", "torch.cuda.set_device(rank)", "pass")
        _edit(folder / name / "train.py", "device_ids=[rank], ", "")
        _edit(folder / name / "asr_datamodule.py", "num_workers=2,", "num_workers=0,")
        self._record("train.py")

    def patch(self, script: str):
        assert main(["patch", str(self.folder / self.name / script)]) == 0
        self._record(script)

    def _record(self, script: str):
        line = '    feature = batch["inputs"]\n'
        _edit(self.folder / self.name / script, line, _RECORD + line)

    def run(self, script: str, exp: str, corpus: str, flags: str, port: int = 0):
        paths = [str(self.folder), str(Path(__file__).parents[2])]
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(paths),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        command = [sys.executable, f"{self.name}/{script}", "--exp-dir", exp, "--max-duration", "6"]
        command += ["--manifest-dir", self.data / corpus, "--bpe-model", self.data / "bpe.model"]
        command += f"{MODELS[self.name]} {flags}".split()
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=environment,
            capture_output=True,
            text=True,
            timeout=900,
            start_new_session=True,
        )
        (self.folder / f"{exp}-{script}.out").write_text(done.stderr)
        return done

    def train(self, exp: str, corpus: str, ranks: int, flags: str = "", check: bool = True):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        done = self.run("train.py", exp, corpus, f"{_TRAINING} --world-size {ranks} {flags}", port)
        assert done.returncode == 0 or not check, done.stderr[-3000:]
        return done

    def load(self, exp: str, name: str = "epoch-1"):
        return torch.load(self.folder / exp / f"{name}.pt", weights_only=False)

    def is_finite(self, exp: str) -> bool:
        """Whether there are checkpoints, and every one has finite weights and averages."""
        saved = [self.load(exp, path.stem) for path in (self.folder / exp).glob("*-*.pt")]
        parts = [
            part for one in saved if "model" in one for part in (one["model"], one["model_avg"])
        ]
        return bool(parts) and all(t.isfinite().all() for part in parts for t in part.values())

    def incidents(self, exp: str):
        path = self.folder / exp / "stability" / "incidents.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def cuts_seen(self, exp: str):
        """For the latest start, the cuts that each (step, rank) trained on. Clears the logs."""
        seen = {}
        for log in (self.folder / exp / "log").glob("log-train-*"):
            for rank, step, ids in re.findall(r"(\(\d/\d\))? SEEN (\d+) (.*)", log.read_text()):
                seen.setdefault((int(step), rank), set()).update(ids.split())
            log.unlink()
        return seen
