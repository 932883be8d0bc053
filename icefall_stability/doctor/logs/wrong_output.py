"""Why a model's output is empty or wrong, though its loss may look fine."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime
from pathlib import PurePath

from ..terminal import count
from .checkpoints import Checkpoint
from .decodings import Decoding
from .findings import FAILED, NOTE, WARNING, Finding
from .timeline import Timeline, file_name

_MOSTLY_UNKNOWN = 0.5  # of the output's words
_NEARLY_EMPTY = 0.25  # of the references' length
_LOST_TO_CASE = 0.2  # of the references' words; a model that writes both cases loses a few percent
_USELESS = 80.0  # percent of errors
_USUAL_WARM_UP = 2_000  # steps: warm_step in the Zipformer recipes
_EARLY = 1 / 3  # of the run; icefall's own results average its last half or less
_CHECK_TOKENS = "`icefall-stability check-data CUTS --bpe-model MODEL`"
_OWN_CAUSES = {
    "unknown_output": (
        "The likely cause is the tokens: they cannot spell the training text, so the model learnt"
        " to say <unk>, which gives a low loss.",
        f"Run {_CHECK_TOKENS}; it tells whether letter case, punctuation or the script differs."
        " Mend the text or the tokens, and train again.",
    ),
    "output_case": (
        "The model writes as its training text and tokens do, and the references do not.",
        "Give the references the same letter case and punctuation as the training text, and decode"
        " again. There is no need to train again.",
    ),
}
_FAILED_RUN = ("The training itself went wrong before these weights were saved.", "")
_NO_CAUSE = (
    "Nothing that the doctor has read shows the cause.",
    "Decode with the tokens, the model's flags and the kind of features that training used, and run"
    f" {_CHECK_TOKENS}. If the loss is still falling, train on.",
)
OUTPUT_FAULTS = ("unknown_output", "empty_output", "output_case", "wrong_output")


def fault_of(decoding: Decoding) -> str | None:
    """One of ``OUTPUT_FAULTS``, or None if the output is of use."""
    if decoding.has_text:
        if decoding.unknown >= _MOSTLY_UNKNOWN:
            return "unknown_output"
        if decoding.length <= _NEARLY_EMPTY:
            return "empty_output"
        if decoding.found_in_any_case - decoding.found >= _LOST_TO_CASE:
            return "output_case"
    rate = 100 * (1 - decoding.found) if decoding.rate is None else decoding.rate
    return "wrong_output" if rate >= _USELESS else None


def find_wrong_output(
    decodings: list[Decoding], timeline: Timeline, checkpoints: list[Checkpoint], onset: float
) -> Iterator[Finding]:
    """A finding for each kind of fault, on the latest weights that show it.

    It fails the run if those are its newest weights, and no decoding of them is of use.

    Args:
      onset: The step at which training went wrong; infinity if it did not.
    """
    by_fault = defaultdict(list)
    stale = [decoding for decoding in decodings if _is_stale(decoding, timeline)]
    for decoding in (decoding for decoding in decodings if decoding not in stale):
        by_fault[fault_of(decoding)].append((_step(decoding, timeline, checkpoints), decoding))
    if any(map(fault_of, stale)):
        message = "Some poor decoding results are older than the weights that are there now."
        yield Finding("stale_decoding", NOTE, message, "Decode again.")
    last_step = _last_step(timeline, checkpoints)
    usable = [*by_fault[None], *by_fault["output_case"]]
    for kind in filter(by_fault.get, OUTPUT_FAULTS):
        step, decoding = max(reversed(by_fault[kind]), key=lambda pair: pair[0])
        causes = list(_causes(kind, decoding, step, timeline, onset)) or [_NO_CAUSE]
        said = [_symptom(kind, decoding), *(cause for cause, _ in causes)]
        if step < last_step:
            said.append(f"Training has since gone on, to about step {last_step:,}.")
        if len(by_fault[kind]) > 1:
            said.append(f"The same holds for {count(len(by_fault[kind]) - 1, 'other decoding')}.")
        failed = step >= last_step and not any(other >= step for other, _ in usable)
        advice = " ".join(filter(None, (advice for _, advice in causes)))
        severity = FAILED if failed else WARNING
        evidence = (decoding.evidence,) if decoding.evidence else ()
        yield Finding(kind, severity, " ".join(said), advice, evidence)


def _is_stale(decoding: Decoding, timeline: Timeline) -> bool:
    """Whether the file is from before its weights were saved, as after training again."""
    name = decoding.weights and decoding.weights.file_name
    saves = [save.line for save in timeline.saves if file_name(save.value) == name]
    line = saves[-1] if saves else timeline.last_trained.first_line
    written = datetime.fromtimestamp(decoding.path.stat().st_mtime)
    return bool(line and line.time and line.time > str(written))


def _last_step(timeline: Timeline, checkpoints: list[Checkpoint]) -> int:
    if timeline.points:
        return timeline.points[-1].step
    return max((checkpoint.step for checkpoint in checkpoints), default=0)


def _step(decoding: Decoding, timeline: Timeline, checkpoints: list[Checkpoint]) -> int:
    """Of the last weights that it used, or 0 if nothing tells. Unnamed ones are the newest."""
    weights = decoding.weights
    if weights is None:
        return _last_step(timeline, checkpoints)
    if weights.unit == "iter":
        return weights.number
    steps = {file_name(checkpoint.path): checkpoint.step for checkpoint in checkpoints}
    return steps.get(weights.file_name) or timeline.end_of(weights.number)


def _symptom(kind: str, decoding: Decoding) -> str:
    what = {
        "unknown_output": f"is {decoding.unknown:.0%} <unk>",
        "empty_output": "is nearly empty" if decoding.length else "is empty",
        "output_case": "differs from the references in letter case or punctuation: apart from"
        f" those it has {decoding.found_in_any_case:.0%} of their words",
        "wrong_output": "is almost all wrong",
    }[kind]
    rate = "" if decoding.rate is None else f" Its error rate (WER) is {decoding.rate:g}%."
    return f"The decoded output {what}.{rate}"


def _causes(
    kind: str, decoding: Decoding, step: int, timeline: Timeline, onset: float
) -> Iterator[tuple[str, str]]:
    """Each likely cause, with its remedy."""
    for key, trained in timeline.last_trained.token_files.items():
        decoded = decoding.token_files.get(key, trained)
        if PurePath(decoded).parts[-2:] != PurePath(trained).parts[-2:]:  # one may be absolute
            yield (
                f"It was decoded with other tokens ({decoded}) than it was trained on ({trained}).",
                f"Decode with `--{key.replace('_', '-')} {trained}`.",
            )
            return
    if kind in _OWN_CAUSES:
        yield _OWN_CAUSES[kind]
    elif step > onset:
        yield _FAILED_RUN
    elif timeline.from_scratch or not timeline.opens_the_run:  # a pretrained model is past these
        yield from filter(
            None, (_too_few_steps(decoding, step, timeline), _early(decoding, timeline))
        )


def _too_few_steps(decoding: Decoding, step: int, timeline: Timeline) -> tuple[str, str] | None:
    """The older recipes give their main loss its full weight only at twice the warm-up."""
    params = timeline.last_trained.params
    logged = int(params.get("model_warm_step") or params.get("warm_step", 0))
    warm_up = logged or _USUAL_WARM_UP
    if not 0 < step <= 2 * warm_up or not timeline.counts_all_steps:
        return None
    whose = "the script's" if logged else "icefall's usual"
    cause = (
        f"A likely cause is too few steps: these weights had about {step:,}, which is"
        f" {'inside' if step < warm_up else 'barely past'} {whose} warm-up of {warm_up:,}."
        " A model emits only blanks at first, even while its loss falls."
    )
    advice = "Train for more epochs. A lower `--max-duration` or fewer GPUs also give more steps."
    weights = decoding.weights
    if weights and weights.unit == "epoch" and weights.number and step < warm_up:
        epochs = math.ceil(warm_up * weights.number / step)
        advice += f" At this size of epoch, the warm-up alone takes about {count(epochs, 'epoch')}."
    return cause, advice


def _early(decoding: Decoding, timeline: Timeline) -> tuple[str, str] | None:
    weights = decoding.weights
    if weights is None or weights.avg < 2:
        return None
    spacing = 1 if weights.unit == "epoch" else timeline.last_trained.params.get("save_every_n", 0)
    if weights.number - weights.avg * spacing >= _EARLY * weights.number:
        return None
    return (
        f"A likely cause is averaging over early epochs: `--{weights.unit} {weights.number} --avg"
        f" {weights.avg}` takes in weights from the first third of the run.",
        "Decode with `--avg 1`, then raise it while the error rate falls.",
    )
