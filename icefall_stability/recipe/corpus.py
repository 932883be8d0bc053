"""What ``prepare`` has left in a work dir, as the later stages see it."""

from __future__ import annotations

import shlex
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from .. import InputError
from .files import read_json, write_json

SYNTHETIC = "synthetic"

_PARTS_100 = ("dev-clean", "dev-other", "test-clean", "test-other", "train-clean-100")
DOWNLOADS: dict[str, tuple[str, tuple[str, ...]]] = {
    "mini-librispeech": ("librispeech", ("dev-clean-2", "train-clean-5")),
    "librispeech-100": ("librispeech", _PARTS_100),
    "librispeech-960": ("librispeech", (*_PARTS_100, "train-clean-360", "train-other-500")),
    "thchs30": ("thchs30", ()),
}
"""The corpora that lhotse downloads: the layout and the parts of each."""


@dataclass(frozen=True)
class Part:
    role: str
    """``train``, ``dev``, ``test`` or ``noise``."""
    source: str
    """The folder that it was read from, or the corpus's name."""
    cuts: int
    seconds: float
    """Both count the copies that speed perturbation adds."""


@dataclass
class Corpus:
    """The content of ``<work-dir>/data/corpus.json``."""

    work_dir: Path
    source: str
    layout: str
    hours: float
    """Of training speech, before speed perturbation."""
    vocab_size: int
    """As asked for; 0 stands for characters."""
    speed_perturb: bool
    prepared_in: str
    """The work dir at the time, since lhotse's manifests hold absolute paths."""
    parts: dict[str, Part] = field(default_factory=dict)
    lang_dir: Path | None = None
    """Where the tokens are, if they are not the corpus's own. It is not stored."""

    @classmethod
    def find(cls, work_dir: Path) -> Corpus | None:
        path = work_dir / "data" / "corpus.json"
        if not path.exists():
            return None
        content = read_json(path)
        parts = {name: Part(**part) for name, part in content.pop("parts").items()}
        return cls(work_dir, **content, parts=parts)

    @classmethod
    def load(cls, work_dir: Path, with_features: bool = True) -> Corpus:
        """Like :meth:`find`, for a stage that cannot go on without it."""
        corpus = cls.find(work_dir)
        command = f"`icefall-stability prepare --work-dir {shlex.quote(str(work_dir))}`"
        if corpus is None:
            raise InputError(f"{work_dir} has no prepared data. First run {command}, or stage 1.")
        if with_features and not corpus.is_intact():
            raise InputError(
                f"{work_dir} has moved from {corpus.prepared_in}, or has lost files of data/."
                f" Run {command}, or stage 1, again."
            )
        return corpus

    def save(self) -> None:
        content = asdict(self)
        del content["work_dir"], content["lang_dir"]
        write_json(self.work_dir / "data" / "corpus.json", content)

    def is_intact(self) -> bool:
        archives = Path(self.prepared_in, "data", "fbank")
        return self.tokenizer.exists() and all(
            self.manifest(name).exists() and (archives / f"feats_{name}").is_dir()
            for name in self.parts
        )

    @property
    def tokenizer(self) -> Path:
        return (self.lang_dir or self.work_dir / "data" / "lang") / "bpe.model"

    def with_tokens_of(self, exp_dir: Path) -> Corpus:
        """The corpus as a fine-tuning run sees it, which keeps its model's tokens."""
        return replace(self, lang_dir=exp_dir / "lang")

    @property
    def has_words(self) -> bool:
        """False for Mandarin, which is scored by characters."""
        return self.layout != "thchs30"

    def manifest(self, part: str) -> Path:
        prefix = "musan" if part == "noise" else "cuts"
        return self.work_dir / "data" / "fbank" / f"{prefix}_{part}.jsonl.gz"

    def names(self, *roles: str) -> list[str]:
        return [name for name, part in self.parts.items() if part.role in roles]
