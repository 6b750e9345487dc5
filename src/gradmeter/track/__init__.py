"""Trackers for `attach(track=...)`. docs/keys.md defines what each one writes and says what it costs."""

from ._activations import Activations
from ._adam import Adam
from ._attention import Attention
from ._correlation import Correlation
from ._drift import Drift
from ._matrix_norms import MatrixNorms
from ._noise import Noise
from ._router import Router
from ._stats import Stats
from ._tracker import Tracker

__all__ = [
    "Activations",
    "Adam",
    "Attention",
    "Correlation",
    "Drift",
    "MatrixNorms",
    "Noise",
    "Router",
    "Stats",
    "Tracker",
]
