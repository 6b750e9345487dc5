"""How Megatron-Core spreads a model over ranks, read from its modules. Nothing here imports Megatron."""

from .buffers import wrappers_of
from .names import first_number, is_wrapper, kinds_of
from .places import Layout, Place, layout_of

__all__ = ["Layout", "Place", "first_number", "is_wrapper", "kinds_of", "layout_of", "wrappers_of"]
