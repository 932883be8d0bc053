"""Batches and their cuts: loading, screening, picking rows, and the quarantine."""
