"""Each worker's own gradient, before it is reduced, and what can be learnt by comparing them."""
