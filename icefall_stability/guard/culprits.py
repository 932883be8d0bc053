"""Find, on one rank, the cuts that spoil a batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from .passes import LossFn, Pass, Passes, is_out_of_memory
from .policy import FEW_CUTS
from .quarantine import BAD_INPUT, EXTREME_INPUT, TOO_LARGE, Blame
from .rows import Rows
from .tensors import first_non_finite, shrunk, watching_outputs

_SHRUNK_TRIES = 3


@dataclass
class Findings:
    """What one rank tells the others about its batch."""

    certain: list[Blame] = field(default_factory=list)
    """Cuts whose data is bad whatever the model."""
    suspects: list[Blame] = field(default_factory=list)
    """Cuts on which this model fails."""
    witnessed: bool = False
    """The model still works on some other cut."""
    unstable: bool = False
    """A suspect is fine under smaller weights: activations are exploding."""
    raised: int = 0
    """The count of rows, if the loss raised on every one."""
    error: str = ""
    out_of_memory: bool = False
    """That error was a failed allocation."""
    imprecise: bool = False
    """Not finite under autocast, but finite in fp32."""
    dead: bool = False
    """The weights are not finite."""
    module: str | None = None
    """Where the first non-finite value appeared."""
    clean: int = 0
    """The count of rows that are left."""
    snapshot_gone: bool = False
    shape: dict[str, int] = field(default_factory=dict)


class Inquiry:
    """Retries parts of one flawed batch. Each try starts from the same buffers and RNG state."""

    def __init__(
        self, passes: Passes, batch: Rows, loss_fn: LossFn, control: Rows | None, *, training: bool
    ) -> None:
        self._passes = passes
        self._batch = batch
        self._loss_fn = loss_fn
        self._control = control  # an earlier batch on which the model worked
        self._training = training
        self._amp = training  # icefall validates in fp32
        self._details: dict[int, tuple[str, str]] = {}

    def conduct(self, first: Pass, flaw: str, findings: Findings) -> Pass:
        """Fill in ``findings``. Returns a clean pass over the remaining rows, perhaps none."""
        passes, rows = self._passes, list(first.rows)
        passes.undo(self._training)
        findings.module = first_non_finite(
            [*passes.model.named_parameters(), *passes.rewind.watched()]
        )
        if findings.module:
            findings.dead = True
            return Pass([])

        bad = self._batch.non_finite(rows)
        if bad or len(rows) == 1:  # a lone cut gets the second chance that bisection gives others
            findings.certain += [self._batch.blame(row, BAD_INPUT, "") for row in bad]
            rows = [row for row in rows if row not in bad]
            first, again = self._try(rows)
            if again is None:
                return first
            flaw = again

        if self._amp and passes.amp_dtype is not None and flaw != "error":
            self._amp = False
            in_fp32 = self._try(rows)[1]
            if in_fp32 is None:
                self._amp = True
                return self._finish(rows, findings, imprecise=True)
            self._amp = in_fp32 == "error"  # this loss_fn cannot run in fp32
        tried_fp32 = self._training and not self._amp

        failing, clean = self._bisect(rows, flaw, first)
        if clean:  # a cut can fail alone and be fine in company: an empty transcript, say
            failing = [row for row in failing if self._try(sorted([row, clean[0]]))[1]]
        findings.witnessed = bool(clean) or self._control_works()
        findings.unstable = findings.witnessed and self._weights_are_at_fault(failing, clean[:1])
        self._amp = self._training
        if len(failing) == len(rows) and first.error is not None and not (
            findings.witnessed and len(rows) <= FEW_CUTS and is_out_of_memory(first.error)
        ):  # fmt: skip
            findings.raised, findings.error = len(rows), _describe(first.error)
            findings.out_of_memory = is_out_of_memory(first.error)
            passes.undo(self._training)
            return Pass([], error=first.error)
        fallback = (flaw, _describe(first.error))
        findings.suspects += [
            self._batch.blame(r, *self._details.get(r, fallback)) for r in failing
        ]
        if findings.unstable or 2 * len(failing) > len(rows):
            findings.module = self._locate(failing)
        return self._finish([r for r in rows if r not in failing], findings, imprecise=tried_fp32)

    def _finish(self, rows: list[int], findings: Findings, imprecise: bool) -> Pass:
        """The pass that counts. If it fails too, no single cut is to blame."""
        result, flaw = self._try(rows)
        if flaw is None:
            return result
        if result.error is not None:
            findings.raised, findings.error = len(rows), _describe(result.error)
        else:
            findings.module = self._locate(rows)
            findings.imprecise = imprecise
            if not imprecise:
                findings.witnessed = False
                findings.suspects += [self._batch.blame(row, flaw, "") for row in rows]
        self._passes.undo(self._training)
        return Pass([], error=result.error)

    def _bisect(self, rows: list[int], flaw: str, first: Pass) -> tuple[list[int], list[int]]:
        """The rows that fail alone, and those seen to work."""
        failing: list[int] = []
        clean: list[int] = []
        level = [(rows, flaw, first.error)]
        while level:
            halves = []
            for group, flaw, error in level:
                if len(group) == 1:
                    failing += group
                    self._details[group[0]] = (
                        self._reason(group[0], flaw, error),
                        _describe(error),
                    )
                    continue
                for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                    result, found = self._try(half)
                    if found:
                        halves.append((half, found, result.error))
                    else:
                        clean += half
            at_top = len(level[0][0]) == len(rows)
            if at_top and not clean and self._control is not None and not self._control_works():
                return rows, []  # it is the model: do not try every cut
            level = halves
        return sorted(failing), clean

    def _try(self, rows: Sequence[int], batch: Rows | None = None) -> tuple[Pass, str | None]:
        passes = self._passes
        passes.undo(self._training)
        batch = self._batch if batch is None else batch
        result = passes.run(batch, rows, self._loss_fn, backward=self._training, amp=self._amp)
        loss, norm, buffers, _ = passes.measure(result, self._training).tolist()
        return result, passes.flaw(result.error is not None, loss, norm, buffers)

    def _reason(self, row: int, flaw: str, error: Exception | None) -> str:
        if error is not None and is_out_of_memory(error):
            return TOO_LARGE
        return EXTREME_INPUT if self._batch.is_extreme(row) else flaw

    def _weights_are_at_fault(self, failing: list[int], company: list[int]) -> bool:
        """A model on the verge of diverging overflows on its longest cuts first. A bad cut is
        bad under any weights, and an innocent one recovers when they shrink."""
        reasons = {row: self._details.get(row, ("non_finite",))[0] for row in failing}
        ordinary = [row for row in failing if reasons[row].startswith("non_finite")][:_SHRUNK_TRIES]
        if not ordinary:
            return False
        self._passes.undo(self._training)
        with shrunk(self._passes.model):
            return any(not self._try(sorted([row, *company]))[1] for row in ordinary)

    def _control_works(self) -> bool:
        control = self._control
        return control is not None and not self._try(range(min(2, len(control))), control)[1]

    def _locate(self, rows: Sequence[int]) -> str | None:
        model = self._passes.model
        with watching_outputs(model) as found:
            self._try(rows)
        return found[0] if found else self._passes.updater.first_bad_gradient(model)


def screen(batch: Rows, rows: Sequence[int]) -> tuple[list[int], list[Blame]]:
    """Set aside non-finite input before the loss sees it: on a NaN, k2 can abort the process."""
    bad = batch.visibly_non_finite(rows)
    return [row for row in rows if row not in bad], [batch.blame(r, BAD_INPUT, "") for r in bad]


def _describe(error: BaseException | None) -> str:
    return "" if error is None else f"{type(error).__name__}: {error}"
