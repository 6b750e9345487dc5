"""The callback for Hugging Face's `Trainer`. It needs `pip install 'gradmeter[transformers]'`."""

from ._transformers import GradmeterCallback

__all__ = ["GradmeterCallback"]
