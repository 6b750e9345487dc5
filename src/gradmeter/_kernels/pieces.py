"""The one interface to all kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from operator import attrgetter
from typing import cast

import numpy as np
import torch
from torch import Tensor

from .blocks import are_one_span, is_one_span
from .choice import fast_kernel
from .reference import Reference
from .tables import EMPTY_STATS, move, upload

_IS_CPU, _DEVICE, _DTYPE = map(attrgetter, ("is_cpu", "device", "dtype"))


class Pieces:
    """This rank's pieces of many tensors, sorted once among the kernels that will read and scale them.

    A piece may be None or empty. Results are float64, on `device`, with a row for each piece.
    """

    def __init__(self, tensors: Sequence[Tensor | None], device: torch.device) -> None:
        self.tensors, self.device = tensors, device
        self._parts: list[tuple[list[int], Reference]] = []
        for rows, own in _by_kind(tensors):
            first = own[0]
            if not (first.is_floating_point() or first.is_complex()):
                raise TypeError(f"A norm needs floating-point or complex tensors, but one is {first.dtype}")
            kernel = (fast_kernel(first.device, first.dtype) if is_one_span(first) else None) or Reference
            self._parts.append((rows, kernel(own)))

    def norms(self, p: float = 2.0) -> Tensor:
        return self._gather(lambda rows, kernel: kernel.norms(p), [0.0])[:, 0]

    def clamped_norms(self, limits: Tensor) -> Tensor:
        """The 2-norms that `clamp_(limits)` would leave."""
        return self._gather(lambda rows, k: k.clamped_norms(self._share(limits, rows, k)), [0.0])[:, 0]

    def stats(self) -> Tensor:
        """A table of `Column`. Its norms have the same bits as those of `norms()`."""
        return self._gather(lambda rows, kernel: kernel.stats(), EMPTY_STATS)

    def scale_(self, factors: Tensor) -> None:
        """Multiplies by one 0-d factor, or by one for each piece."""
        for rows, kernel in self._parts:
            kernel.scale_(self._share(factors, rows, kernel))

    def clamp_(self, limits: Tensor) -> None:
        for rows, kernel in self._parts:
            kernel.clamp_(self._share(limits, rows, kernel))

    def row_norms(self) -> Tensor:
        """The 2-norm of every slice along the first axis, piece after piece."""
        found = torch.zeros(self._row_bounds()[-1], dtype=torch.float64, device=self.device)
        for index, kernel in self._row_parts():
            found[index] = move(kernel.row_norms(), self.device)
        return found

    def scale_rows_(self, factors: Tensor) -> None:
        for index, kernel in self._row_parts():
            kernel.scale_rows_(move(factors[index], kernel.device))

    def _gather(self, measure: Callable[[list[int], Reference], Tensor], empty: Sequence[float]) -> Tensor:
        found = [move(measure(rows, k), self.device).view(len(rows), -1) for rows, k in self._parts]
        if found and len(found[0]) == len(self.tensors):
            return found[0]
        index = np.zeros(len(self.tensors), np.int64)
        order = [row for rows, _ in self._parts for row in rows]
        index[order] = np.arange(1, len(order) + 1)
        return torch.cat([upload([empty], self.device), *found])[upload(index, self.device, torch.int64)]

    def _share(self, values: Tensor, rows: list[int], kernel: Reference) -> Tensor:
        if values.ndim and len(rows) < len(values):
            values = values[upload(rows, values.device, torch.int64)]
        return move(values, kernel.device)

    def _row_bounds(self) -> list[int]:
        return np.cumsum([0, *(0 if tensor is None else len(tensor) for tensor in self.tensors)]).tolist()

    def _row_parts(self) -> Iterator[tuple[Tensor, Reference]]:
        bounds = self._row_bounds()
        for rows, kernel in self._parts:
            index = np.concatenate([np.arange(bounds[row], bounds[row + 1]) for row in rows])
            yield upload(index, self.device, torch.int64), kernel


def _by_kind(tensors: Sequence[Tensor | None]) -> list[tuple[list[int], list[Tensor]]]:
    """The rows and tensors that share a device, a dtype and a way of lying in memory, without empty ones."""
    sizes = [0 if tensor is None else tensor.numel() for tensor in tensors]
    rows, own = list(compress(range(len(sizes)), sizes)), cast(list[Tensor], list(compress(tensors, sizes)))
    # With thousands of tensors a Python call for each is most of a step's time, so whole lists are asked.
    devices = [None] * len(own) if all(map(_IS_CPU, own)) else list(map(_DEVICE, own))
    traits = [devices, list(map(_DTYPE, own)), are_one_span(own)]
    if own and all(trait.count(trait[0]) == len(own) for trait in traits):
        return [(rows, own)]
    kinds: dict[tuple[object, ...], tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
    for row, tensor, kind in zip(rows, own, zip(*traits)):
        kinds[kind][0].append(row)
        kinds[kind][1].append(tensor)
    return list(kinds.values())
