"""A meter for torchtitan's `Trainer`."""

from ._torchtitan import attach

__all__ = ["attach"]
