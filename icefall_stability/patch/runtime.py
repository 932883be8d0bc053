"""Where scripts that release 0.1 patched import these two functions from."""

from ..script_helpers import guarded_scan, reduce_metrics

__all__ = ["guarded_scan", "reduce_metrics"]
