"""What the ranks of a meter agree on at set-up, and one step's tensors in the rows that they agreed on."""

from .agree import agree
from .readings import Readings
from .step import Gradients, OptimizerGroup, Step
from .table import Parameter, ParamTable, Selection

__all__ = ["Gradients", "OptimizerGroup", "ParamTable", "Parameter", "Readings", "Selection", "Step", "agree"]
