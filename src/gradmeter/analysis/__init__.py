"""Findings, the report and comparisons, from run folders alone. Nothing here imports torch."""
