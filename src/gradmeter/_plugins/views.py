"""What policies and trackers are both shown. All that a view offers is valid in the phase that gets it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._kernels import move
from .._layout.params import LocalParam
from .._reduce import AllReduces, Reducer
from .._table import Gradients, Selection, Step


class Totals(NamedTuple):
    """What follows from the step's all-reduce, and so is the same on every rank."""

    norms: Tensor
    """Each parameter's raw 2-norm."""
    norm: Tensor
    has_gradient: Tensor
    """This and the next two say, for each parameter, whether it is so on any rank."""
    is_optimized: Tensor
    is_trained: Tensor
    is_applied: Tensor
    """One flag: false if a skip rule or a loss scaler passes over the step."""


class Setup:
    """The chosen parameters, before any step. Every rank sees all of them, whatever it holds."""

    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self.names: tuple[str, ...] = selection.names
        self.shapes: tuple[tuple[int, ...], ...] = tuple(own.shape for own in selection.parameters)
        """Those of the whole parameters."""
        self.device: torch.device = selection.table.device


class Shards(Sequence[Tensor]):
    """This rank's entries of each chosen parameter, as flat, dense tensors that are made when they are read.

    One is empty if this rank holds nothing of the parameter, or if it is frozen.
    """

    def __init__(self, view: "StepView", read: Callable[[int, LocalParam], Tensor | None]) -> None:
        self._view, self._read = view, read
        self._params = view._step.trained(view._selection)

    def __len__(self) -> int:
        return len(self._params)

    def __getitem__(self, position: Any) -> Any:
        if isinstance(position, slice):
            return [self[own] for own in range(len(self))[position]]
        param = self._params[position]
        shard = None if param is None else self._read(position, param)
        if shard is None:
            return torch.empty(0, device=self._view._step.table.device)
        return shard.to_dense().reshape(-1)


class StepView:
    """One step, as far as it concerns the chosen parameters."""

    def __init__(self, step: Step, selection: Selection, all_reduces: AllReduces) -> None:
        self._step, self._selection, self._all_reduces = step, selection, all_reduces
        self._lent: list[tuple[Tensor, int]] = []
        self.number: int = step.number

    @property
    def reduce(self) -> Reducer:
        return self._step.reducer(self._selection, self._all_reduces)

    def _weights(self) -> Shards:
        return Shards(self, lambda _, param: self._lend(param.weights()))

    def _lend(self, tensor: Tensor) -> Tensor:
        """Notes a tensor of the training's own, which must not be written to."""
        self._lent.append((tensor, tensor._version))
        return tensor.detach()

    def _require_unchanged(self, reader: object) -> None:
        lent, self._lent = self._lent, []
        if any(tensor._version != version for tensor, version in lent):
            raise RuntimeError(f"{reader!r} has changed a tensor in place that it was given to read")


class GradientsView(StepView):
    """A step whose gradients are complete and not yet clipped, and whose weights are not yet updated."""

    def __init__(
        self, step: Step, selection: Selection, all_reduces: AllReduces, gradients: Gradients
    ) -> None:
        super().__init__(step, selection, all_reduces)
        self._gradients = gradients

    @property
    def grads(self) -> Shards:
        """Reduced, and without the loss scale. A missing gradient is zeros."""
        return Shards(self, self._gradient)

    @property
    def weights(self) -> Shards:
        """Entry for entry as `grads`. They are the master weights, where there are such."""
        return self._weights()

    def _gradient(self, position: int, param: LocalParam) -> Tensor:
        row, scales = self._selection.rows[position], self._step.scales
        if (gradient := self._gradients.shards.reduced[row]) is None:
            return torch.zeros((), device=param.device()).expand(param.region.numel)
        if scales is None:
            return self._lend(gradient)
        wide = gradient.to_dense().to(torch.promote_types(gradient.dtype, torch.float32))
        return wide / move(scales[row], gradient.device)
