"""Judge a run by its held-out error, beside that of its twin: the stock loop with no fault."""


def is_as_good(run, twin):
    return not run["stopped"] and run["error"] <= 1.25 * twin["error"] + 2


def is_silently_bad(run, twin):
    return not run["stopped"] and run["error"] > 2 * twin["error"] + 5


def is_touched(run, twin):
    return bool(run["incidents"]) or run["weights"] != twin["weights"]


def is_cut_wrongly(run):
    """Whether it ends at a lower rate, though the rate had no part in its fault."""
    return run["last_lr"] < run["lr"] and run["fault"] not in ("rate surges", "rate stays high")
