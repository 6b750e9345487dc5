"""What the trackers of the forward pass share, and how attention is seen and measured."""
