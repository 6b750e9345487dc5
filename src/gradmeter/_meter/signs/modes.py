"""A model that is trained in eval mode."""

from collections.abc import Iterator

from torch import nn

from ..._layout.params import Model, chunks_of
from ..._table import ParamTable


class Modes:
    """Knows the modules that depend on the mode, each with the row of a parameter that trains beside it.

    Some of them in eval mode is a choice, and so is all batch norm within a model that is in train mode.
    """

    def __init__(self, table: ParamTable, model: Model) -> None:
        self._rows = {id(param.parameter): row for row, param in enumerate(table.params) if param}
        self._dependent = [own for _, chunk in chunks_of(model) for own in self._find(chunk, chunk)]

    def rows_in_eval_mode(self) -> list[int]:
        if any(module.training for module, _, _ in self._dependent):
            return []
        return [row for module, parent, row in self._dependent if _drops(module) or not parent.training]

    def _find(self, module: nn.Module, parent: nn.Module) -> Iterator[tuple[nn.Module, nn.Module, int]]:
        """`parent` is the nearest module around it that has parameters."""
        own = module if next(module.parameters(), None) is not None else parent
        if _drops(module) or getattr(module, "track_running_stats", False):
            trained = (
                self._rows.get(id(parameter)) for parameter in own.parameters() if parameter.requires_grad
            )
            if (row := next((row for row in trained if row is not None), None)) is not None:
                yield module, parent, row
        for child in module.children():
            yield from self._find(child, own)


def _drops(module: nn.Module) -> bool:
    """Dropout modules have a rate `p`. Attention and recurrent modules have one with "drop" in its name."""
    is_dropout = "Dropout" in type(module).__name__
    rates = (rate for name, rate in vars(module).items() if "drop" in name or (is_dropout and name == "p"))
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
