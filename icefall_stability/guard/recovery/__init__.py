"""Audits, snapshots and rollbacks, and every way to start or resume a run."""
