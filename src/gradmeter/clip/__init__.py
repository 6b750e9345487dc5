"""Policies for `attach(clip=...)`. docs/clipping.md gives their formulas and says which to choose."""

from ._adaptive import Adaptive, Percentile, ZClip
from ._entrywise import Value
from ._fixed import Fixed
from ._policy import Policy
from ._unitwise import Unitwise

__all__ = ["Adaptive", "Fixed", "Percentile", "Policy", "Unitwise", "Value", "ZClip"]
