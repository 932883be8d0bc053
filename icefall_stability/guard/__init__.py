"""One guarded step: local gradient, agreement, decision, action."""

from .config import GuardConfig
from .guard import Guard
from .quarantine import read_quarantine
from .step import Step

__all__ = ["Guard", "GuardConfig", "Step", "read_quarantine"]
