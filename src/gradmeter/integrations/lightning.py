"""The callback for Lightning's `Trainer`. It needs `pip install 'gradmeter[lightning]'`."""

from ._lightning import GradmeterCallback

__all__ = ["GradmeterCallback"]
