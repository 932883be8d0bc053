"""Diagnosis without a GPU: ``logs`` reads logs and checkpoints, ``data`` reads cut manifests."""
