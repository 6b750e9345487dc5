"""What the ranks of a meter agree on at set-up, so that a step needs no more talk than its tables."""

from .agree import agree
from .plan import Parameter, Plan
from .selection import Selector
from .step import Readings, Step

__all__ = ["Parameter", "Plan", "Readings", "Selector", "Step", "agree"]
