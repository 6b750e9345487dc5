"""For each tensor: its name, its whole shape, this rank's piece as a plain tensor, and who holds the rest."""
