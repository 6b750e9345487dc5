"""For each tensor: its name, its whole shape, this rank's shard as a plain tensor, and who holds the rest."""
