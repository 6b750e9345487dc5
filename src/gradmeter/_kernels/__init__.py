"""One read of many pieces gives a float64 table with a row for each piece. Also scales many pieces."""

from .blocks import batches_of, blocks_of, merge_stats
from .tables import Column, combine, move, upload
from .tensor_batch import TensorBatch

__all__ = ["Column", "TensorBatch", "batches_of", "blocks_of", "combine", "merge_stats", "move", "upload"]
