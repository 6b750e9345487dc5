"""For each tensor: its name, its whole shape, this rank's shard as a plain tensor, and who holds the rest."""

from .._versions import require_floor

require_floor("torch")  # All that trains imports this package, and an older torch would fail its imports.
