"""Load a batch, in a worker or not, so that a bad cut or noise costs only itself."""

from __future__ import annotations

import contextlib
import errno
import os
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from lhotse import CutSet
from lhotse.cut import Cut

from ...events import CutFault, one_line
from ...files import FILE_WAIT, FIRST_WAIT, STORAGE_WAIT
from ..rules.evidence import BadCut
from .batch import CutBatch, describe, empty_batch
from .quarantine import KeptOut
from .sources import Source, sources_of, speech_in, trace, without_noise

FINDINGS = "icefall_stability.findings"
"""The key under which a batch carries its ``Findings`` out of the worker."""

LOAD_TRIES = 6
"""Loads in a row that must fail before a cut is blamed. An augmentation that fails on one cut in
ten does that to one in a million."""
CONTROL_CUTS = 8
"""Cuts that have loaded before. If none of them loads now, the storage is away."""

_STORAGE_ERRORS = tuple(
    os.strerror(number)
    for number in (
        *(errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.EMFILE, errno.ENFILE),
        *(errno.ETIMEDOUT, errno.ENOTCONN, errno.ECONNRESET, errno.ECONNREFUSED),
        *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETUNREACH),
        *(errno.ESHUTDOWN, errno.ECONNABORTED, errno.ENETRESET, errno.ENOLINK),
    )
)
"""Errors that pass, as from a network file system, an object store or a busy host."""


@dataclass
class Findings:
    """What loading one batch has shown."""

    bad: list[BadCut] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    """Errors for which no cut is to blame."""
    working: list[str] = field(default_factory=list)
    """Cuts and noises on probation that load again."""
    still_bad: int = 0
    """The number of cuts on probation that still fail."""
    met: set[str] = field(default_factory=set)
    """The IDs that were kept out."""
    origins: Mapping[str, str] = field(default_factory=dict)


@dataclass
class _Attempt:
    cuts: Sequence[Any]
    made: Sequence[Any]
    """The cuts after augmentation."""
    batch: Any = None
    error: Exception | None = None
    generators: Any = None
    """The state of the random generators after augmentation."""

    def is_finite(self) -> bool:
        inputs = CutBatch(self.batch).inputs
        return self.error is None and (inputs is None or bool(inputs.sum().isfinite()))


class ForgivingDataset:
    """Leaves out the cuts that do not load, and reports them in the batch."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset
        self.keep_out(KeptOut())
        self._known_good: Sequence[Any] = ()
        self._found = Findings()
        self._waited = 0.0

    def keep_out(self, kept_out: KeptOut) -> None:
        """Call it before the workers start."""
        self.kept_out = kept_out
        self._bad_noise: set[str] = set()

    def __getattr__(self, name: str) -> Any:  # for a worker_init_fn that looks at the dataset
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, cuts: Any) -> Any:
        if not isinstance(cuts, CutSet):
            return self.dataset[cuts]
        sampled = list(cuts)
        if not all(isinstance(cut, Cut) for cut in sampled):
            return self.dataset[cuts]
        found = self._found = Findings()
        attempt = self._try(self._admit(sampled))
        if attempt.error is not None:
            attempt = self._recover(attempt)
        if attempt.made:
            self._known_good, self._waited = attempt.made[:CONTROL_CUTS], 0.0
        found.origins = trace(attempt.made, sampled)
        has_findings = found != Findings() and isinstance(attempt.batch, Mapping)
        return {**attempt.batch, FINDINGS: found} if has_findings else attempt.batch

    def _admit(self, cuts: list[Any]) -> list[Any]:
        """Without the cuts in quarantine, except those on probation that now load."""
        hidden, on_probation = self.kept_out
        if not (hidden or on_probation):
            return cuts
        names = [{cut.id, *speech_in(cut, {})} for cut in cuts]
        free = [cut for cut, own in zip(cuts, names) if not (own & hidden or own & on_probation)]
        admitted = []
        for cut, own in zip(cuts, names):
            if own & hidden:
                self._found.met |= own & hidden
            elif not own & on_probation:
                admitted.append(cut)
            elif self._try([cut, *(free or self._controls_for([cut]))[:1]]).is_finite():
                self._found.working += sorted(own & on_probation)
                admitted.append(cut)
            else:
                self._found.still_bad += 1
        return admitted

    def _recover(self, first: _Attempt) -> _Attempt:
        """The batch without the cuts that keep failing; or an empty one, if that fails too."""
        cuts, error = list(first.cuts), one_line(describe(first.error))
        attempt = self._try_repeatedly(cuts, tries=1)
        if attempt.error is None:
            self._found.errors.append(f"A retry worked. {error}")
            return attempt
        bad = {
            id(c): describe(e) for c in cuts if (e := self._try_repeatedly([c]).error) is not None
        }
        attempt = self._try_repeatedly([cut for cut in cuts if id(cut) not in bad])
        if attempt.error is not None:
            why = f"it loads alone, but not with the others: {describe(attempt.error)}"
            bad.update((id(cut), why) for cut in self._misfits(attempt.cuts))
            attempt = self._try_repeatedly([cut for cut in cuts if id(cut) not in bad])
        for cut in (cut for cut in cuts if id(cut) in bad):
            self._found.bad += [
                BadCut(name, CutFault.UNREADABLE, cut.duration, bad[id(cut)])
                for name in self._unreadable_in(cut)
            ]
        if attempt.error is not None:
            error = one_line(describe(attempt.error))
            self._found.errors.append(f"No one cut is at fault, so it is skipped. {error}")
            return self._load([])
        if not bad:
            self._found.errors.append(f"A retry worked. {error}")
        return attempt

    def _unreadable_in(self, cut: Any) -> list[str]:
        """The sampler's cut can itself be several of the manifest's."""
        names = speech_in(cut, {})
        if len(names) == 1:
            return names
        speech = (s for s in sources_of(cut, {}) if not s.is_noise)
        return [s.name for s in speech if self._load([s.data], [s.data]).error] or [cut.id]

    def _misfits(self, cuts: Sequence[Any]) -> list[Any]:
        """Sort the cuts into groups that load together, and return those outside the largest."""
        own = {id(cut) for cut in cuts}
        groups: list[list[Any]] = []
        for cut in (*cuts, *self._controls_for(cuts)):
            home = next(
                (g for g in groups if self._try_repeatedly([g[0], cut]).error is None), None
            )
            if home is None:
                groups.append([cut])
            else:
                home.append(cut)
        usual, *others = sorted(groups, key=len, reverse=True)
        odd = (group for group in others if len(group) < len(usual))
        return [cut for group in odd for cut in group if id(cut) in own]

    def _controls_for(self, cuts: Sequence[Any]) -> list[Any]:
        taken = {cut.id for cut in cuts}
        return [cut for cut in self._known_good if cut.id not in taken]

    def _try_repeatedly(self, cuts: Sequence[Any], tries: int = LOAD_TRIES) -> _Attempt:
        """The result is an error only if every try fails and waiting for the storage is no help."""
        while True:
            for _ in range(tries):
                attempt = self._try(cuts)
                if attempt.error is None:
                    return attempt
            if not self._wait(attempt.error, cuts):
                return attempt

    def _wait(self, error: BaseException | None, cuts: Sequence[Any]) -> bool:
        """Sleep, longer each time, if the storage may be at fault and there is time left."""
        if self._waited >= STORAGE_WAIT:
            return False
        passing, controls = _is_of_storage(error), self._known_good or cuts[:CONTROL_CUTS]
        patience = FILE_WAIT if passing else 0.0
        if all(self._load([cut], [cut]).error for cut in controls):
            if passing or self._known_good:
                patience = STORAGE_WAIT
            elif isinstance(error, OSError) and len(controls) > 1:  # or the paths are wrong
                patience = FILE_WAIT
        if self._waited >= patience:
            return False
        seconds = min(self._waited + FIRST_WAIT, patience - self._waited)
        time.sleep(seconds)
        self._waited += seconds
        return True

    def _try(self, cuts: Sequence[Any]) -> _Attempt:
        """Load once; and if a noise spoils that, again with the same draws but for that noise."""
        attempt = self._load(cuts)
        noises = [s for cut in attempt.made for s in sources_of(cut, {}) if s.is_noise]
        if not noises or attempt.is_finite():
            return attempt
        faults = {s.name: why for s in noises if (why := self._noise_fault(s, cuts))}
        if not faults:
            return attempt
        self._bad_noise.update(faults)
        self._found.bad += [BadCut(n, CutFault.BAD_NOISE, 0.0, why) for n, why in faults.items()]
        return self._load(
            cuts, [without_noise(c, faults) for c in attempt.made], attempt.generators
        )

    def _noise_fault(self, noise: Source, cuts: Sequence[Any]) -> str:
        fault, error = self._read(noise)
        while error is not None and self._wait(error, cuts):
            fault, error = self._read(noise)
        return fault and self._read(noise)[0]

    def _read(self, noise: Source) -> tuple[str, Exception | None]:
        """What is wrong with a noise, read as the dataset reads it: as features or as audio."""
        names = ("input_strategy", "feature_input_strategy")
        strategy = next(filter(None, (getattr(self.dataset, name, None) for name in names)), None)
        try:
            if strategy is not None and isinstance(noise.data, Cut):
                values = strategy(CutSet.from_cuts([noise.data]))[0]
            else:
                values = noise.read()
        except Exception as error:
            return describe(error), error
        return "" if np.isfinite(np.asarray(values)).all() else "its values are not finite", None

    def _load(
        self, cuts: Sequence[Any], made: Sequence[Any] | None = None, generators: Any = None
    ) -> _Attempt:
        """Ask the dataset once. ``made`` takes the place of what its cut transforms would give."""
        if not cuts:
            return _Attempt(cuts, (), empty_batch())
        attempt = _Attempt(cuts, made or ())

        def last_transform(augmented: CutSet) -> CutSet:
            if made is None:
                attempt.made = self._without_quarantined_noise(list(augmented))
                attempt.generators = random.getstate(), torch.get_rng_state()
            elif generators:
                random.setstate(generators[0])
                torch.set_rng_state(generators[1])
            return CutSet.from_cuts(attempt.made)

        try:
            with _ending_with(self.dataset, last_transform, alone=made is not None) as is_called:
                given = CutSet.from_cuts(cuts)
                attempt.batch = self.dataset[given if is_called else last_transform(given)]
            attempt.made = attempt.made or cuts
        except Exception as error:
            attempt.error = error
        return attempt

    def _without_quarantined_noise(self, cuts: list[Any]) -> list[Any]:
        """Take the noises in quarantine out of the cuts, except those on probation that load."""
        hidden, on_probation = self.kept_out
        if not (hidden or on_probation or self._bad_noise):
            return cuts
        gone = set(self._bad_noise)
        for noise in (s for cut in cuts for s in sources_of(cut, {}) if s.is_noise):
            if noise.is_in(hidden):
                self._found.met |= {noise.name, noise.data.id} & hidden
                gone |= {noise.name, noise.data.id} & hidden
            elif noise.name in on_probation and not self._read(noise)[0]:
                self._found.working.append(noise.name)
            elif noise.name in on_probation:
                gone.add(noise.name)
        return [without_noise(cut, gone) for cut in cuts]


@contextlib.contextmanager
def _ending_with(dataset: Any, last: Any, alone: bool) -> Iterator[bool]:
    """Meanwhile ``last`` follows the dataset's cut transforms, if it has such a list."""
    own = getattr(dataset, "__dict__", {}).get("cut_transforms")
    if not isinstance(own, (list, tuple)):
        yield False
        return
    dataset.cut_transforms = [last] if alone else [*own, last]
    try:
        yield True
    finally:
        dataset.cut_transforms = own


def _is_of_storage(error: BaseException | None) -> bool:
    """lhotse raises errors anew without their number, so their words count too."""
    while error is not None:
        if isinstance(error, (ConnectionError, TimeoutError)):
            return True
        words = str(error) + os.strerror(getattr(error, "errno", None) or 0)
        if any(known in words for known in _STORAGE_ERRORS):
            return True
        error = error.__cause__ or error.__context__
    return False
