"""Trackers for `attach(track=...)`. docs/keys.md defines what each one writes and says what it costs."""

from ._matrix_norms import MatrixNorms
from ._stats import Stats

__all__ = ["MatrixNorms", "Stats"]
