"""The process as a cluster sees it: its lock, signals, hangs and deaths."""
