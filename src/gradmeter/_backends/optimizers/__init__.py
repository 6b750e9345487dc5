"""torch's optimizers, and those written like them: what they hold, and when they step."""

from .backend import Optimizers

__all__ = ["Optimizers"]
