"""The CPU kernel: one compiled call for all tensors of a dtype, on as many threads as torch uses."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from . import numba_loops as loops
from .numba_bits import converts_float16
from .numba_compile import Loop
from .reference import Reference
from .tables import Column

_BITS = {
    torch.float64: np.uint64(0),
    torch.float32: np.uint32(0),
    torch.bfloat16: np.uint16(0),
    **({torch.float16: np.int16(0)} if converts_float16() else {}),
}
_ENTRIES_PER_THREAD = 1 << 19  # With fewer, waking a thread costs more than it saves.


# Numba's own thread pools abort after a fork or when two threads call at once, so plain threads run
# loops that release the GIL. A forked child has none of its parent's threads, and starts its own.
@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gradmeter-kernel")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


class Kernel(Reference):
    @staticmethod
    def handles(device: torch.device, dtype: torch.dtype) -> bool:
        return device.type == "cpu" and dtype in _BITS

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__(tensors)
        # In one pass, since thousands of tensors don't stay in the cache for a second.
        pairs = chain.from_iterable(zip(map(Tensor.data_ptr, tensors), map(Tensor.numel, tensors)))
        addresses, counts = np.fromiter(pairs, np.int64, 2 * len(tensors)).reshape(-1, 2).T
        if not addresses.all():
            raise RuntimeError("A tensor's storage has been freed, so it can't be measured")
        self._whole = _Segments(addresses, counts, tensors)

    def norms(self, p: float) -> Tensor:
        if p == 2:
            return self._whole.roots(loops.squares)
        chunks = np.empty(self._whole.ends[-1])
        self._whole.run(loops.p_norms, float(p), chunks)
        merge = loops.merge_p_norms.bind(self._whole.ends, chunks.view(np.uint64), float(p))
        return torch.from_numpy(merge())

    def clamped_norms(self, limits: Tensor) -> Tensor:
        return self._whole.roots(loops.clamped_squares, self._whole.each(limits.to(self.dtype)))

    def stats(self) -> Tensor:
        chunks = np.zeros((len(Column), self._whole.ends[-1]))
        self._whole.run(loops.stats, chunks)
        merges = (np.add, np.add, np.minimum, np.maximum, np.add, np.add)
        with np.errstate(all="ignore"):
            table = np.stack([merge.reduceat(x, self._whole.starts) for merge, x in zip(merges, chunks)], 1)
            table[:, Column.NORM] = np.sqrt(table[:, Column.NORM])
        return torch.from_numpy(table)

    def row_norms(self) -> Tensor:
        return self._rows.roots(loops.squares) if self._rows else super().row_norms()

    def scale_(self, factors: Tensor) -> None:
        self._whole.scale_(factors)

    def scale_rows_(self, factors: Tensor) -> None:
        if self._rows:
            self._rows.scale_(factors)
        else:
            super().scale_rows_(factors)

    @functools.cached_property
    def _rows(self) -> "_Segments | None":
        """A segment for each slice along the first axis, unless some slice is scattered in memory."""
        rows = np.array([len(tensor) for tensor in self.tensors])
        lengths = self._whole.counts // rows
        if any(len(x) > 1 and x.stride(0) != length for x, length in zip(self.tensors, lengths)):
            return None
        counts = np.repeat(lengths, rows)
        within = np.arange(len(counts)) - np.repeat(rows.cumsum() - rows, rows)
        addresses = np.repeat(self._whole.addresses, rows) + within * counts * self.dtype.itemsize
        return _Segments(addresses, counts, self.tensors)


class _Segments:
    """Stretches of the memory of `tensors`, and running a loop over them."""

    def __init__(self, addresses: np.ndarray, counts: np.ndarray, tensors: list[Tensor]) -> None:
        self.addresses, self.counts, self._tensors = addresses, counts, tensors
        chunks = (counts + loops.CHUNK - 1) // loops.CHUNK
        self.ends = chunks.cumsum()
        self.starts = self.ends - chunks
        self._table = np.array([addresses, counts, self.ends])

    def each(self, values: Tensor) -> np.ndarray:
        return np.full(len(self.counts), values.double().numpy())

    def roots(self, loop: Loop, *arguments: object) -> Tensor:
        """The square root of what `loop` adds up for each segment."""
        chunks = np.zeros(self.ends[-1])
        self.run(loop, *arguments, chunks)
        with np.errstate(all="ignore"):
            return torch.from_numpy(np.sqrt(np.add.reduceat(chunks, self.starts)))

    def scale_(self, factors: Tensor) -> None:
        each = self.each(factors)
        if (each != 1).any():
            self.run(loops.scale, each)
            torch.autograd.graph.increment_version(self._tensors)

    def run(self, loop: Loop, *arguments: object) -> None:
        counter = np.zeros(1, np.int64)
        call = loop.bind(self._table, _BITS[self._tensors[0].dtype], counter, *arguments)

        def work(owner: _Segments) -> None:
            """Holds `owner`, so that the memory outlives a thread that an interrupt leaves behind."""
            call()

        threads = min(torch.get_num_threads(), int(self.counts.sum()) // _ENTRIES_PER_THREAD)
        helpers = [_pool().submit(work, self) for _ in range(threads - 1)]
        call()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
