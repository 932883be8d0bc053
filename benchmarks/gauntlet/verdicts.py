"""Judge a run by its held-out error, beside that of its twin: the stock loop with no fault."""


def is_as_good(run, twin):
    return not run["stopped"] and run["error"] <= 1.25 * twin["error"] + 2


def is_silently_bad(run, twin):
    return not run["stopped"] and run["error"] > 2 * twin["error"] + 5


def is_touched(run, twin):
    return bool(run["incidents"]) or run["weights"] != twin["weights"]


def went_too_far(run):
    """Whether a rollback went further back than the fault's start and one gap between snapshots."""
    began = run.get("began_at_step")
    if not (began and run["went_back_to"]):
        return False
    gap = max(gap for gap in (50 << n for n in range(7)) if gap == 50 or 8 * gap <= began)
    return min(run["went_back_to"]) < began - 1 - gap


def is_cut_wrongly(run):
    """Whether it ends at a lower rate, though the rate had no part in its fault."""
    return run["last_lr"] < run["lr"] and run["fault"] not in ("rate surges", "rate stays high")
