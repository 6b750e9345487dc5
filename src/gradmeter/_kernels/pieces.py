"""The one interface to all kernels."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .blocks import is_one_span
from .choice import fast_kernel
from .reference import Reference
from .tables import EMPTY_STATS, move, upload


class Pieces:
    """This rank's pieces of many tensors, sorted once among the kernels that will read and scale them.

    A piece may be None or empty. Results are float64, on `device`, with a row for each piece.
    """

    def __init__(self, tensors: Sequence[Tensor | None], device: torch.device) -> None:
        self.tensors, self.device = tensors, device
        kinds = defaultdict(list)
        for row, tensor in enumerate(tensors):
            if tensor is not None and tensor.numel():
                # `is_cpu` is much quicker to get and to hash than `device`.
                kinds[tensor.is_cpu or tensor.device, tensor.dtype, is_one_span(tensor)].append(row)
        self._parts: list[tuple[list[int], Reference]] = []
        for (_, dtype, one_span), rows in kinds.items():
            own: list[Tensor] = [tensors[row] for row in rows]  # type: ignore[misc]
            if not (dtype.is_floating_point or dtype.is_complex):
                raise TypeError(f"A norm needs floating-point or complex tensors, but one is {dtype}")
            kernel = (fast_kernel(own[0].device, dtype) if one_span else None) or Reference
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
