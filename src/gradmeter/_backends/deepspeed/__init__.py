"""DeepSpeed: where an engine keeps its tensors, and when it steps."""

from .engine import DeepSpeed

__all__ = ["DeepSpeed"]
