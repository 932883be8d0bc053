"""One pass over the training loader: its batches, less the quarantine, and the place in it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from .. import events
from .bad_cuts import BadCuts
from .compute.agreement import Agreement
from .data.batch import CutBatch, describe
from .data.dataset import Findings
from .data.loader import Loaders, is_dead_worker
from .data.position import restore_position, sampler_of, sampler_state
from .data.quarantine import KeptOut
from .run import Run


class _Place(NamedTuple):
    sampler_state: Mapping[str, Any] | None
    by_the_guard: bool
    """The guard has loaded the checkpoint, and has sent the script into its epoch."""


class Feed:
    """Hands batches to the script, and what loading them has shown to the next step."""

    def __init__(self, run: Run, loaders: Loaders, agreement: Agreement, bad_cuts: BadCuts) -> None:
        self._run = run
        self._loaders = loaders
        self._agreement = agreement
        self._bad_cuts = bad_cuts
        self.origins: Mapping[str, str] = {}
        """The manifest's IDs of the latest batch's cuts."""
        self.drawn = 0
        """Batches of this epoch's own pass."""
        self.is_open = False
        """The script takes its batches from here, so that their place is known."""
        self._place: _Place | None = None
        self._sampler: Any = None
        self._restarted_at: tuple[int, int] | None = None
        self._listed_met: set[str] | None = set()
        """The user's quarantine entries that have matched a cut. None after a whole epoch."""

    def go_on_at(self, sampler_state: Mapping[str, Any] | None, by_the_guard: bool) -> None:
        """Have the next epoch go on where a saved run was, if it is the epoch that run was in."""
        self._place = _Place(sampler_state, by_the_guard)

    def own_pass(self, loader: Any, goes_on: bool) -> Iterator[Any]:
        """The epoch as the script has asked for it.

        Args:
          goes_on: It is the epoch in which the run was cut off.
        """
        run, state, place, sampler = self._run, self._run.state, self._place, sampler_of(loader)
        self._place, self._sampler, self.drawn = None, None, 0
        if state.make_up.passes:
            yield from self.further_pass(loader)
            return
        if place and place.by_the_guard and goes_on and state.epoch_is_over:
            return
        if state.epoch_is_over or not goes_on:
            state.epoch_batches, state.epoch_is_over = 0, False
        while not state.epoch_is_over:
            skip = self._find_place(sampler, place) if place else 0
            try:
                for batch, findings in self._loaders.iterate(loader, self._kept_out(), skip):
                    self.drawn, self._sampler = self.drawn + 1, sampler
                    state.epoch_batches += 1
                    yield self._hand_over(batch, findings)
                state.epoch_is_over = True
            except Exception as error:
                if run.config.watch_only:
                    words = f"The cut that does not load is left out. {describe(error)}"
                    run.emit(events.LoadFailed(state.progress.step, words, rank=run.ranks.rank))
                self._raise_unless_worker_died(loader, error)
                place = _Place(self.position(), by_the_guard=True) if self.drawn else place

    def further_pass(self, loader: Any) -> Iterator[Any]:
        """The loader again, in a new order, until no step is owed."""
        make_up = self._run.state.make_up
        while make_up.owed:
            batches = self._loaders.iterate_again(
                loader, self._kept_out(), number=make_up.passes, skip=make_up.drawn
            )
            try:
                with contextlib.closing(batches):
                    for batch, findings in batches:
                        yield self._hand_over(batch, findings)
                        if not make_up.owed:
                            break
                return
            except Exception as error:
                self._raise_unless_worker_died(loader, error)

    def spare_batch(self, loader: Any) -> Iterator[Any]:
        """One batch from a further pass, which leaves the run's place as it is."""
        batches = self._loaders.iterate_again(loader, self._kept_out(), number=1, skip=0)
        with contextlib.closing(batches):
            for batch, _ in itertools.islice(batches, 1):
                yield batch.batch

    def position(self) -> Mapping[str, Any] | None:
        """The sampler's state; None at an epoch's start, or where the guard's state has it."""
        if self._sampler is None or self._run.state.make_up.passes:
            return None
        return sampler_state(self._sampler)

    def warn_of_unknown_cuts(self) -> None:
        """After the first whole epoch, name the user's entries that matched no cut on any rank."""
        met, self._listed_met = self._listed_met, None
        run = self._run
        if met is None or not (listed := run.state.quarantine.listed_by_user()):
            return
        if unmet := sorted(listed.difference(*run.ranks.gather(met))):
            run.emit(events.UnknownCuts(run.state.progress.step, cut_ids=unmet))

    def _raise_unless_worker_died(self, loader: Any, error: Exception) -> None:
        """A loader is started again, unless it has given no batch since the last time."""
        state = self._run.state
        place = (state.progress.step, self.drawn)
        is_used_up = isinstance(loader, Iterator)  # such as a generator, which cannot begin again
        if not is_dead_worker(error) or is_used_up or self._run.config.watch_only:
            raise error
        if place == self._restarted_at:
            raise RuntimeError(
                "A DataLoader worker died again before the restarted loader gave a batch. "
                "If the machine is short of memory, lower --num-workers. Otherwise run with "
                f"--num-workers 0 to see what ends it. {describe(error)}"
            ) from error
        self._restarted_at = place
        self._loaders.forget(loader)
        self._agreement.report.load_errors.append(f"The loader was restarted. {describe(error)}")

    def _find_place(self, sampler: Any, place: _Place) -> int:
        """Restore the sampler if that can be done. Otherwise return how many batches to skip."""
        count = self._run.state.epoch_batches
        # A script that loads a checkpoint, and has no such sampler, may skip batches by itself.
        is_our_job = place.by_the_guard or (count and sampler is not None)
        if self._run.config.watch_only or not is_our_job:
            return 0
        return (
            0 if sampler is not None and restore_position(sampler, place.sampler_state) else count
        )

    def _kept_out(self) -> KeptOut:
        state = self._run.state
        return state.quarantine.kept_out(state.epoch_began_at)

    def _hand_over(self, batch: CutBatch, findings: Findings) -> Any:
        """The batch for the script, without the cuts in quarantine that are not on probation."""
        state, report, self.origins = self._run.state, self._agreement.report, findings.origins
        report.bad_data += findings.bad
        report.load_errors += findings.errors
        report.working += findings.working
        report.still_bad += findings.still_bad
        if findings.bad and self._run.ranks.world_size == 1:  # several ranks wait for the step
            self._bad_cuts.quarantine(findings.bad, rank=0, shape=batch.shape())
            self._run.publish_state()

        entries = state.quarantine.entries
        held = batch.among(entries) if entries else {}
        if self._listed_met is not None:
            self._listed_met.update(findings.met, *held.values())
        dropped = {
            row
            for row, names in held.items()
            if not all(entries[name].on_probation(state.epoch_began_at) for name in names)
        }
        if not dropped:
            return batch.batch
        return batch.take([row for row in range(len(batch)) if row not in dropped])
