"""The ways a run ends, most telling first: one rank's error sets off vaguer ones in the others."""

from __future__ import annotations

import re
from typing import NamedTuple

from .findings import FAILED, NOTE, Finding
from .series import LogLine, RankLog

CHECK_DATA = "Run `icefall-stability check-data --read-data` on the training manifest"
LOWER_THE_RATE = (
    "Go back to before the onset and lower the rate. If it fails at any rate, check the data,"
    " then train in bf16 or fp32."
)


class Cause(NamedTuple):
    pattern: str
    message: str
    advice: str


CAUSES = {
    "aborted": Cause(
        r"TrainingAborted|Stability guard: abort",
        "The guard stopped the run.",
        "Its report, at the end of the log, gives the cause and what to change.",
    ),
    "unsound": Cause(
        r"(?!)",  # only status.json tells of it
        "The guard, which was only watching, found that the final weights are not sound.",
        "Go back to a checkpoint from before its first warning, with `watch_only` off.",
    ),
    "scale_collapse": Cause(
        r"grad_scale is too small",
        "The fp16 gradient scale collapsed: gradients overflowed at every scale.",
        LOWER_THE_RATE,
    ),
    "non_finite_error": Cause(
        r"Too many grads were not finite|Error: .*(?:is not finite|returned nan values"
        r"|too many utterances in this batch leading to inf or nan)",
        "The run stopped on NaN or infinite values. The dumped batch is rarely the culprit.",
        f"{CHECK_DATA}. If that finds nothing, lower the rate.",
    ),
    "shared_memory": Cause(
        r"unable to write to file </torch_|by signal: Bus error"
        r"|(?:insufficient|out of) shared memory|Error while creating shared memory"
        r"|unable to (?:allocate|mmap|open|resize).*(?:shared memory|</torch_).*No space"
        r"|/dev/shm.*No space|No space.*/dev/shm",
        "Shared memory (/dev/shm), through which the loader's workers pass their batches, is full.",
        "Enlarge it (in Docker: `--shm-size 8g` or `--ipc host`), or use fewer loader workers."
        " Neither the disk nor the rate is the cause.",
    ),
    "out_of_memory": Cause(
        r"(?i:out of memory(?!: kill))|OutOfMemoryError|CU[A-Z]+_(?:STATUS_)?ALLOC_FAILED"
        r"|can't allocate memory|std::bad_alloc",
        "The run ran out of memory.",
        "Make the batches smaller, and filter out very long cuts.",
    ),
    "k2_length_assertion": Cause(
        r"assert (?:T >= S|S >= [01])\b|AssertionError: \(\d+, \d+\)\s*$",
        "k2 refused a batch: it has more tokens than frames, or no tokens at all.",
        f"{CHECK_DATA}; it names the cuts. The rate is not the cause.",
    ),
    "supervision_count": Cause(
        r"assert x\.size\(0\) == x_lens\.size\(0\) == y\.dim0",
        "A batch has more or fewer supervisions than cuts.",
        f"{CHECK_DATA}; it names the cuts. Do not concatenate cuts for a transducer.",
    ),
    "unreadable_data": Cause(
        r"\[extra info\] When calling: \w+\.load_|AudioLoadingError|LibsndfileError"
        r"|DurationMismatchError|Error.*(?:lilcom|decompress)",
        "A cut's audio or features could not be read.",
        f"{CHECK_DATA}; it names the cuts.",
    ),
    "lhotse_assertion": Cause(
        r"Supervisions (?:starting before|ending after) the cut|Cannot mix cuts with different"
        r"|AssertionError: (?:MonoCut|Recording|Supervision|Features)\b",
        "One of lhotse's checks failed, most often on a cut whose manifest contradicts itself.",
        f"{CHECK_DATA}; it names the cuts. The rate is not the cause.",
    ),
    "sampler_state": Cause(
        r"Cannot restore sampler|(?:Error|Exception) in \w+\.load_state_dict",
        "lhotse's sampler could not load its state from the checkpoint.",
        "Go on from the end of an epoch, or with the sampler and the ranks that saved it.",
    ),
    "empty_epoch": Cause(
        r"""tot_loss\[["']loss["']\] / tot_loss\[["']frames""",
        "The training or the dev loader gave no batch.",
        "Check the manifest and the filters on it. With drop_last, lhotse's sampler drops every"
        " bucket that does not fill a batch: for a small corpus use fewer buckets or smaller"
        " batches, or StableBucketingSampler.",
    ),
    "dead_device": Cause(
        r"Stability guard: dead_device",
        "A device stopped working in mid-step: an index was out of range in a kernel, or the GPU"
        " or its driver is faulty.",
        "Start the same command again. If it fails on the same cuts, check that their tokens fit"
        " the vocabulary; if not, look for Xid errors in dmesg and try another GPU. The rate is"
        " not the cause.",
    ),
    "cuda_fault": Cause(
        r"CUDA (?:driver )?error:|cuda runtime error|cudaError[A-Z]|illegal memory access"
        r"|device-side assert|uncorrectable (?:ECC|NVLink)|CU(?:BLAS|DNN|FFT)_\w*(?:FAILED|ERROR)"
        r"|cuDNN error|GPU has fallen off",
        "A CUDA call failed: an index was out of range in a kernel, or the GPU or its driver is"
        " faulty. The traceback may point to a later call.",
        "Run again with CUDA_LAUNCH_BLOCKING=1. If it fails on the same batch, check that the"
        " tokens fit the vocabulary and that k2 was built for this torch; if not, look for Xid"
        " errors in dmesg and try another GPU. The rate is not the cause.",
    ),
    "disk_full": Cause(
        r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed",
        "A file could not be written: the disk is probably full.",
        "Free some space, and keep fewer checkpoints. The newest checkpoint may be cut short.",
    ),
    "hang": Cause(
        r"Stability guard: hang",
        "The run hung: the guard saw no step for a long time, and none has been logged since.",
        "The stacks that the guard saved under stability/ show where each rank was waiting. Look"
        " for one that is not in a collective, and for slow storage.",
    ),
    "killed": Cause(
        r"(?:with|by|received) signal:? (?:SIGKILL|Killed|9\b)|Signal 9 \(SIGKILL\)|exitcode\s*: -9"
        r"|(?:^|[:\]] |\d )Killed(?:\s*$|\s\s| process|: 9)|oom[-_]kill|exit code 137",
        "The process was killed from outside, most often because the host ran out of memory.",
        "Look in dmesg or the job's accounting. Fewer loader workers and a smaller sampler buffer"
        " need less host memory.",
    ),
    "lost_rank": Cause(
        r"Watchdog caught collective|NCCL (?:communicator was aborted|[Ee]rror|timeout)"
        r"|nccl[A-Z]\w+Error|Dist(?:Backend|Network)Error"
        r"|ProcessGroupNCCL.*(?:[Tt]imeout|timed out)"
        r"|gloo.*(?:Timed out|Connection (?:closed|reset))",
        "The ranks lost each other (an NCCL or gloo timeout or error): one died, hung, or had"
        " fewer batches than the others.",
        "Look for the rank whose log ends first, and for slow storage. At the end of an epoch,"
        " give every rank the same number of batches, as StableBucketingSampler does. Otherwise"
        " check the network, with NCCL_DEBUG=INFO.",
    ),
    "lhotse_error": Cause(
        r"\[extra info\] When calling",
        "An error arose inside lhotse, as it read a manifest, loaded a cut or made a batch.",
        f"{CHECK_DATA}. If that finds nothing, check lhotse's version. The rate is not the cause.",
    ),
    "exception": Cause(
        r"(?:^|[:\]] |\dZ? )(?:[a-z_][\w.]*\.)?(?!ProcessExited|ProcessRaised|ChildFailed|Signal)"
        r"(?:[A-Z]\w*)?(?:Error|Exception)(?::|\s*$)|Caught exception:|Segmentation fault"
        r"|signal SIG(?:SEGV|ABRT|BUS|FPE)|core dumped|\b(?:zlib\.error|gzip\.BadGzipFile):",
        "The run crashed. This is not an error whose cause the doctor knows.",
        "Read the full traceback in the console output.",
    ),
    "interrupted": Cause(r"KeyboardInterrupt", "The run was stopped with Ctrl-C.", ""),
    "terminated": Cause(
        r"terminated with signal|got signal: \d|CANCELLED AT|DUE TO TIME LIMIT"
        r"|(?:^|: |\d )Terminated(?:\s*$|\s\s)",
        "The process was told to stop, by a scheduler's time limit or by a person.",
        "Go on from the last checkpoint.",
    ),
    "crash": Cause(
        r"Traceback \(most recent call last\)|ProcessExitedException|ChildFailedError"
        r"|Saving batch to \S*batch-|bad-model-\d+\.pt",
        "The run crashed, but this log does not hold the error.",
        "icefall's log files leave out the traceback: give the doctor the console output.",
    ),
}
VAGUE = ("exception", "crash")
_OF_PREEMPTION = ("terminated", "interrupted", "killed", "lost_rank", "hang", "crash")
"""What a scheduler and a launcher print around a run that was told to stop."""

_PATTERNS = {kind: re.compile(cause.pattern) for kind, cause in CAUSES.items()}
_ANY_HINT = re.compile(
    "rror|xception|ssert|emory|MEMORY|illed|kill|ignal|Traceback|finite|too small|extra info|code"
    "|alloc|ALLOC|space|quota|fault|dumped|Watchdog|Interrupt|CANCELLED|LIMIT|Terminated|batch to"
    "|bad-model|bort|Writer|tot_loss|the cut|mix cuts|NCCL|gloo|illegal|ECC|NVLink|_FAILED"
    "|_ERROR|fallen|Gzip"
)
_LIBRARY_FILE = re.compile(r"(?i)(?:site|dist)-packages|[/\\]lib(?:64)?[/\\]|<frozen|\.pyx")
_SEARCHED = 2_000  # characters of a line


def raised_in(frame: str, before: str) -> str:
    """lhotse's innermost ``File`` line so far, unless lhotse has called back into the script."""
    if re.search(r"\blhotse[/\\]", frame):
        return frame
    return before if _LIBRARY_FILE.search(frame) else ""


def crash_kind(text: str, lhotse_frame: str = "") -> str | None:
    """The kind of crash that a line is a sign of. ``raised_in`` gives the frame.

    >>> crash_kind("torch.OutOfMemoryError: CUDA out of memory."), crash_kind("About to train")
    ('out_of_memory', None)
    """
    text = text[:_SEARCHED]
    if not _ANY_HINT.search(text):
        return None
    kind = next((kind for kind, pattern in _PATTERNS.items() if pattern.search(text)), None)
    if kind != "exception" or not lhotse_frame:
        return kind
    if "in load_state_dict" in lhotse_frame:
        return "sampler_state"
    return "lhotse_assertion" if "AssertionError" in text else "lhotse_error"


def crash_of(launch: RankLog) -> Finding | None:
    """How a start ended, unless it ended well or by a pre-emption that the guard saw to."""
    excused = _OF_PREEMPTION if launch.preempted else ()
    return crash_finding({kind: at for kind, at in launch.errors.items() if kind not in excused})


def crash_finding(errors: dict[str, LogLine]) -> Finding | None:
    """The most telling of a start's errors."""
    kind = next((kind for kind in CAUSES if kind in errors), None)
    if kind is None:
        return None
    own = next((own for own in ("lhotse_error", "exception") if own in errors), None)
    if own and kind in ("lost_rank", "hang"):
        error, lost = errors[own], errors[kind]
        if error.file != lost.file or error.number < lost.number:
            kind = own  # which is why the others waited
    severity = NOTE if kind == "interrupted" else FAILED
    return Finding(kind, severity, CAUSES[kind].message, CAUSES[kind].advice, (errors[kind],))
