"""Runs measuring, clipping, skipping and delivery around an optimizer's step."""

from .attaching import attach
from .meter import Meter

__all__ = ["Meter", "attach"]
