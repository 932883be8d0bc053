"""Diagnosis without a GPU: ``run`` reads logs and checkpoints, ``data`` reads cut manifests."""
