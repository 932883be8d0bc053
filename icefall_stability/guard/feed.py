"""One pass over the training loader: its batches, less the quarantine, and the place in it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any

from ..distributed import RankGroup
from ..events import LoadFailed, Would, one_line
from .agreement import Agreement
from .control import Control
from .local.batch import CutBatch, describe
from .local.dataset import Findings
from .local.loader import Loaders
from .policy import observations as seen
from .policy.quarantine import KeptOut


class Feed:
    """Hands batches to the script, and what loading them has shown to the next step."""

    def __init__(
        self, loaders: Loaders, control: Control, agreement: Agreement, ranks: RankGroup
    ) -> None:
        self._loaders = loaders
        self._control = control
        self._agreement = agreement
        self._ranks = ranks
        self.origins: Mapping[str, str] = {}
        """The manifest's IDs of the latest batch's cuts."""
        self.drawn = 0
        """Batches of this epoch's own pass."""
        self.start_at: Mapping[str, Any] | None = None
        """A sampler's state, for the next epoch that begins."""
        self._sampler: Any = None
        self._listed_met: set[str] | None = set()
        """Until a whole epoch has shown which of the user's entries match no cut."""

    def own_pass(self, loader: Any) -> Iterator[Any]:
        """The epoch as the script has asked for it, unless a restart finds it over."""
        start_at, self.start_at, self.drawn = self.start_at, None, 0
        if self._control.state.make_up.passes:
            yield from self.further_pass(loader)
            return
        owners = (loader, getattr(loader, "dataset", None))
        samplers = (getattr(owner, "sampler", None) for owner in owners)
        sampler = next((s for s in samplers if hasattr(s, "load_state_dict")), None)
        if start_at and sampler is not None:
            _restore(sampler, start_at)
        self._sampler = None
        try:
            for batch in self._loaders.iterate(loader, self._kept_out()):
                self.drawn, self._sampler = self.drawn + 1, sampler
                yield from self._hand_over(*batch)
        except Exception as error:
            if self._control.setup.config.watch_only:
                step = self._control.state.progress.step
                words = f"The cut that does not load is left out. {one_line(describe(error))}"
                self._control.tell(Would(step, (), LoadFailed.kind, words))
            raise

    def further_pass(self, loader: Any) -> Iterator[Any]:
        """In a new order, until no step is owed."""
        make_up, hidden = self._control.state.make_up, self._kept_out()
        if not make_up.owed:
            return
        batches = self._loaders.iterate_again(loader, hidden, make_up.passes, make_up.drawn)
        with contextlib.closing(batches):
            for batch in batches:
                yield from self._hand_over(*batch)
                if not self._control.state.make_up.owed:
                    return

    def position(self) -> Mapping[str, Any] | None:
        """The sampler's state; None at an epoch's start, or where the guard's state has it."""
        if self._sampler is None or self._control.state.make_up.passes:
            return None
        try:
            return self._sampler.state_dict()
        except Exception as error:  # some of lhotse's refuse, and the weights matter more
            logging.warning(f"Stability guard: the sampler has no state to save: {error!r}")
            return None

    def check_listed(self) -> None:
        """After a whole epoch. All ranks must call."""
        met, self._listed_met = self._listed_met, None
        if met is not None and self._control.state.quarantine.listed():
            self._control.settle(seen.ListedCutsMet(frozenset().union(*self._ranks.gather(met))))

    def _kept_out(self) -> KeptOut:
        state = self._control.state
        return state.quarantine.kept_out(state.epoch_began_at)

    def _hand_over(self, batch: CutBatch, found: Findings) -> Iterator[Any]:
        control, news, self.origins = self._control, self._agreement.news, found.origins
        news.bad_data += found.bad
        news.load_errors += found.errors
        news.working += found.working
        news.still_bad += found.still_bad
        if found.bad and self._ranks.world_size == 1:
            control.settle(seen.Unreadable(found.bad, batch.shape()))
        quarantine, began = control.state.quarantine, control.state.epoch_began_at
        held = batch.among(quarantine.notes)
        if self._listed_met is not None:
            self._listed_met.update(found.met, *held.values())
        kept = [
            row
            for row in range(len(batch))
            if all(quarantine.on_probation(name, began) for name in held.get(row, ()))
        ]
        yield batch.batch if len(kept) == len(batch) else batch.take(kept)
        if control.state.make_up.epochs_ahead:
            control.settle(seen.BatchTaken())


def _restore(sampler: Any, state: Mapping[str, Any]) -> None:
    try:
        sampler.load_state_dict(dict(state))
    except (AssertionError, LookupError, ValueError) as error:
        logging.warning(
            f"Stability guard: the sampler's state does not fit any more ({error!r}), so this epoch"
            " starts from its beginning."
        )
