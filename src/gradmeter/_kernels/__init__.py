"""One read of many pieces gives a float64 table with a row for each piece. Also scales many pieces."""

from .pieces import Pieces
from .tables import Column, combine, move, upload

__all__ = ["Column", "Pieces", "combine", "move", "upload"]
