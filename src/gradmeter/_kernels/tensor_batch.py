"""The one interface to all kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, count
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .blocks import are_one_span, is_one_span
from .choice import fast_kernel
from .reference import Reference
from .tables import EMPTY_STATS, move, upload

_AT_ONCE = 256
_IS_CPU, _DEVICE, _DTYPE = map(attrgetter, ("is_cpu", "device", "dtype"))


class TensorBatch:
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

    def one_of_each_kind(self) -> list[Tensor] | None:
        """Pieces that have all the dtypes between them, or None if any piece is missing or empty."""
        is_complete = sum(len(rows) for rows, _ in self._parts) == len(self.tensors)
        return [kernel.tensors[0] for _, kernel in self._parts] if is_complete else None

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
    """The rows and tensors that share a device, a dtype and a way of lying in memory, without empty ones.

    A Python call for each of thousands of tensors would be most of a step's time. So each question goes to
    many at once, though to no more than stay in the processor's cache until the next.
    """
    kinds: dict[tuple[object, ...], tuple[list[int], list[Tensor]]] = defaultdict(lambda: ([], []))
    for start in range(0, len(tensors), _AT_ONCE):
        some = tensors[start : start + _AT_ONCE]
        sizes = [0 if tensor is None else tensor.numel() for tensor in some]
        if not (own := cast(list[Tensor], list(compress(some, sizes)))):
            continue
        rows = compress(count(start), sizes)
        devices = [own[0].device] * len(own) if all(map(_IS_CPU, own)) else list(map(_DEVICE, own))
        traits: list[list[Any]] = [devices, list(map(_DTYPE, own)), are_one_span(own)]
        if all(trait.count(trait[0]) == len(own) for trait in traits):
            kind_rows, kind_tensors = kinds[next(zip(*traits))]
            kind_rows += rows
            kind_tensors += own
        else:
            for row, tensor, kind in zip(rows, own, zip(*traits)):
                kind_rows, kind_tensors = kinds[kind]
                kind_rows.append(row)
                kind_tensors.append(tensor)
    return list(kinds.values())
