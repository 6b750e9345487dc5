"""Runs measuring, clipping, skipping and delivery around an optimizer's step."""

from .attach import attach
from .meter import Meter

__all__ = ["Meter", "attach"]
