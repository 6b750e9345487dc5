"""Merges what each rank has measured of its own shards into the numbers of the whole model."""

from .counts import ShardCounts
from .reducer import AllReduces, Pending, Reducer

__all__ = ["AllReduces", "Pending", "Reducer", "ShardCounts"]
