"""Turn a step's findings into incidents and entries in the quarantine."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

from . import report
from .agreement import Agreed
from .policy import Verdict
from .quarantine import Blame, one_line
from .rows import Rows
from .run import Run


def tell(
    run: Run, agreed: Agreed, verdict: Verdict, limit: float, module: str | None, batch: Rows
) -> None:
    """Record what each rank found, and quarantine the cuts that the verdict blames."""
    for rank, found in enumerate(agreed.findings):
        quarantine(run, found.certain + found.suspects * verdict.blame, rank, found.shape)
        where = {"rank": rank, "batch": found.shape}
        if found.imprecise:
            message = f"Not finite in half precision but finite in fp32{report.first_seen(module)}"
            run.record("precision", f"{message}; skipped.", module=module, **where)
        elif found.raised:
            message = f"The loss raised on every cut of rank {rank}: {one_line(found.error)}"
            run.record("skip", message, **where)
        elif found.suspects and not verdict.blame:
            cuts = [b.cut_id for b in found.suspects]
            run.record(
                "skip",
                f"{found.suspects[0].reason} on {report.name_cuts(cuts)} of "
                f"{found.shape['size']}{report.first_seen(module)}. None is blamed, since the "
                "model may be at fault.",
                module=module,
                **where,
            )
    if verdict.reason == "spike":
        run.record(
            "spike",
            f"Gradient norm {agreed.norm:.3g}, over the limit of {limit:.3g} for batches like "
            "this one; skipped.",
            batch=batch.shape(),
        )


def quarantine(run: Run, blames: Sequence[Blame], rank: int, shape: dict[str, int]) -> None:
    """Put these cuts on the list, with an incident for each reason."""
    new = [b for b in blames if b.cut_id not in run.quarantine.ids]
    run.quarantine.add(new, run.state.progress.step)
    for reason, alike in groupby(sorted(new, key=lambda b: b.reason), lambda b: b.reason):
        group = list(alike)
        detail = f" ({one_line(group[0].detail)})" if group[0].detail else ""
        run.record(
            "quarantine",
            f"{report.name_cuts([b.cut_id for b in group])}: {reason}{detail}. "
            f"In quarantine: {report.lost_audio(run)}.",
            cuts=[b.cut_id for b in group if b.cut_id is not None],
            reason=reason,
            seconds=round(sum(b.seconds for b in group), 3),
            rank=rank,
            batch=shape,
        )
