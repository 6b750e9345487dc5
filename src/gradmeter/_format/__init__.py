"""Keys and run files. Nothing here imports torch."""
