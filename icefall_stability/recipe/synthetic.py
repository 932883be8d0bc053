"""A small corpus of synthetic speech by espeak-ng, in LibriSpeech's or THCHS-30's layout."""

from __future__ import annotations

import atexit
import ctypes
import ctypes.util
import functools
import os
import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import soundfile
from scipy.signal import resample_poly
from tqdm import tqdm

from .. import InputError

_ENGLISH = (
    "ZERO ONE TWO THREE FOUR FIVE SIX SEVEN EIGHT NINE YES NO START STOP LEFT RIGHT UP DOWN GO HELP"
)
_MANDARIN = "零 一 二 三 四 五 六 七 八 九 开 关 左 右 上 下 大 小 前 后"

# espeak-ng's voice variants. No part shares one with another.
_VOICES = {
    "train": "m1 m2 m3 m5 m7 f1 f2 f4 f5 klatt Andy Annie aunty boris david linda max steph",
    "dev": "m4 belinda",
    "test": "m6 f3 john",
}
_SYNCHRONOUS, _DONT_EXIT, _UTF8, _RATE, _PITCH = 2, 0x8000, 1, 1, 3  # from speak_lib.h


def write_synthetic_corpus(folder: Path, layout: str, utterances: int) -> None:
    """Speak ``utterances`` for training, and an eighth as many each for dev and test.

    The folder appears only when it is complete, and one that exists is left alone.
    """
    if folder.exists():
        return
    partial = folder.with_name("partial-" + folder.name)
    shutil.rmtree(partial, ignore_errors=True)
    mandarin = layout == "thchs30"
    vocabulary = (_MANDARIN if mandarin else _ENGLISH).split()
    rng, engine = random.Random(0), _engine()
    for role, names in _VOICES.items():
        voices = names.split()
        count = utterances if role == "train" else max(utterances // 8, 2)
        for index in tqdm(range(count), desc=f"Speaking the synthetic {role} part", disable=None):
            voice = voices[index % len(voices)]
            text = " ".join(rng.choices(vocabulary, k=rng.randint(2, 6)))
            audio = engine.speak(
                text.lower(),
                voice=f"{'cmn-latn-pinyin' if mandarin else 'en-us'}+{voice}",
                words_per_minute=rng.randint(140, 200),
                pitch=rng.randint(30, 70),
            )
            # Digital silence is far below any microphone's noise floor.
            audio += np.random.default_rng(index).normal(0, 1e-3, len(audio))
            write = _write_thchs30 if mandarin else _write_librispeech
            soundfile.write(write(partial, role, voice, index, text), audio.clip(-1, 1), 16000)
    partial.rename(folder)


def _write_librispeech(root: Path, role: str, voice: str, index: int, text: str) -> Path:
    """Write the transcript, and return where the audio belongs."""
    chapter = root / f"{role}-synthetic" / voice / "1"
    chapter.mkdir(parents=True, exist_ok=True)
    with open(chapter / f"{voice}-1.trans.txt", "a", encoding="utf-8") as transcripts:
        print(f"{voice}-1-{index:04d} {text}", file=transcripts)
    return chapter / f"{voice}-1-{index:04d}.flac"


def _write_thchs30(root: Path, role: str, voice: str, index: int, text: str) -> Path:
    for name in ("data", role):
        (root / "data_thchs30" / name).mkdir(parents=True, exist_ok=True)
    transcript = root / "data_thchs30" / "data" / f"{voice}_{index}.wav.trn"
    transcript.write_text(text + "\n", encoding="utf-8")
    return root / "data_thchs30" / role / f"{voice}_{index}.wav"


class _Espeak:
    """espeak-ng's C library. It has global state, so a process makes one of these."""

    def __init__(self, library: str, data: str | None) -> None:
        self._lib = ctypes.CDLL(library)
        self._sampling_rate = self._lib.espeak_Initialize(
            _SYNCHRONOUS, 0, data and os.fsencode(data), _DONT_EXIT
        )
        if self._sampling_rate <= 0:
            raise OSError(f"{library} does not find its voices")
        if hasattr(self._lib, "espeak_ng_SetRandSeed"):
            self._lib.espeak_ng_SetRandSeed(ctypes.c_long(1))
        self._chunks: list[bytes] = []
        signature = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
        self._callback = signature(self._collect)
        self._lib.espeak_SetSynthCallback(self._callback)

    def speak(self, text: str, voice: str, words_per_minute: int, pitch: int) -> np.ndarray:
        """The text at 16 kHz, with a tenth of a second of silence on both sides."""
        if self._lib.espeak_SetVoiceByName(voice.encode()):
            raise InputError(f"espeak-ng has no voice {voice}. Install version 1.51 or later.")
        self._lib.espeak_SetParameter(_RATE, words_per_minute, 0)
        self._lib.espeak_SetParameter(_PITCH, pitch, 0)
        self._chunks.clear()
        encoded = text.encode()
        size = ctypes.c_size_t(len(encoded) + 1)
        self._lib.espeak_Synth(encoded, size, 0, 0, 0, _UTF8, None, None)
        samples = np.frombuffer(b"".join(self._chunks), np.int16) / 32768
        return np.pad(resample_poly(samples, 16000, self._sampling_rate), 1600)

    def _collect(self, samples: int | None, count: int, _events: int | None) -> int:
        if samples:
            self._chunks.append(ctypes.string_at(samples, 2 * count))
        return 0


def _library_beside(program: str | None) -> str | None:
    """Homebrew and conda keep it where the loader does not look."""
    found = Path(program).resolve().parents[1].glob("lib/libespeak-ng.*") if program else ()
    return next((str(path) for path in sorted(found) if path.suffix not in (".a", ".la")), None)


@functools.lru_cache(maxsize=None)
def _engine() -> _Espeak:
    system = ctypes.util.find_library("espeak-ng") or _library_beside(shutil.which("espeak-ng"))
    if system:
        return _Espeak(system, None)
    try:
        import espeakng_loader
    except ImportError:
        raise InputError(
            "Synthetic speech needs espeak-ng: run `pip install espeakng-loader`, or install"
            " your system's espeak-ng package. Or give real speech with --corpus-dir."
        ) from None
    data = espeakng_loader.get_data_path()
    if len(os.fsencode(data)) > 120:  # espeak-ng cuts long paths short
        short = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, short, ignore_errors=True)
        os.symlink(data, os.path.join(short, "espeak-ng-data"))
        data = short
    return _Espeak(espeakng_loader.get_library_path(), data)
