"""Policies for `attach(clip=...)`. docs/clipping.md gives their formulas and says which to choose."""

from ._adaptive import Adaptive, Percentile, ZClip
from ._entrywise import Value
from ._policy import Fixed
from ._unitwise import Unitwise

__all__ = ["Adaptive", "Fixed", "Percentile", "Unitwise", "Value", "ZClip"]
