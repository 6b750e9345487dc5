"""Megatron-Core: where its optimizers keep their tensors, and when they step."""

from .backend import Megatron
from .masters import chunks_for

__all__ = ["Megatron", "chunks_for"]
