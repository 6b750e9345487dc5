"""Trackers for `attach(track=...)`. docs/keys.md defines what each one writes and says what it costs."""

from ._correlation import Correlation
from ._drift import Drift
from ._matrix_norms import MatrixNorms
from ._noise import Noise
from ._stats import Stats
from ._tracker import Tracker

__all__ = ["Correlation", "Drift", "MatrixNorms", "Noise", "Stats", "Tracker"]
