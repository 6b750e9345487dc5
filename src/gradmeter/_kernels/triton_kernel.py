"""The GPU kernel: one launch reads or scales all tensors of a dtype, and none waits for the device."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from . import triton_programs as programs
from .reference import Reference
from .tables import Column, upload

DTYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
}
_INTERPRETED = not isinstance(programs.measure, triton.JITFunction)


class Kernel(Reference):
    @staticmethod
    def handles(device: torch.device, dtype: torch.dtype) -> bool:
        if _INTERPRETED:  # The interpreter follows addresses on the host.
            return device.type == "cpu" and dtype in DTYPES
        # A CUDA graph would go on reading a table after the cache has let go of it.
        return device.type == "cuda" and dtype in DTYPES and not torch.cuda.is_current_stream_capturing()

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__(tensors)
        self._addresses = tuple(map(Tensor.data_ptr, tensors))
        self._counts = tuple(map(Tensor.numel, tensors))
        if not all(self._addresses):
            raise RuntimeError("A tensor's storage has been freed, so it can't be measured")

    def norms(self, p: float) -> Tensor:
        if p in (1, 2):
            return self._measure(int(p), stats=False)[:, 0]
        return self.stats()[:, Column.MAX_ABS] if p == math.inf else super().norms(p)

    def stats(self) -> Tensor:
        return self._measure(2, stats=True)

    def scale_(self, factors: Tensor) -> None:
        *tables, owners = self._tables()
        each = factors.double().expand(len(self.tensors))
        self._launch(programs.scale, len(owners), *tables, owners, each, each.stride(0), DTYPES[self.dtype])
        torch.autograd.graph.increment_version(self.tensors)

    def _measure(self, p: int, stats: bool) -> Tensor:
        *_, starts, owners = tables = self._tables()
        chunks, merged = (
            torch.empty(rows, len(Column) if stats else 1, dtype=torch.float64, device=self.device)
            for rows in (len(owners), len(self.tensors))
        )
        self._launch(programs.measure, len(chunks), *tables, chunks, DTYPES[self.dtype], p, stats)
        self._launch(programs.merge, len(merged), starts, chunks, merged, p, stats)
        return merged

    def _tables(self) -> tuple[Tensor, ...]:
        stream = None if _INTERPRETED else torch.cuda.current_stream(self.device).cuda_stream
        return (
            _address_table(self._addresses, self.device, stream),
            *_chunk_tables(self._counts, self.device, stream),
        )

    def _launch(self, program: Any, count: int, *arguments: object) -> None:
        # Triton launches on the current device. Its interpreter computes with NumPy, which warns of overflow.
        with np.errstate(all="ignore") if _INTERPRETED else torch.cuda.device(self.device):
            program[(count,)](*arguments)


# Tables are found by their contents, so none can be stale, and none keeps a gradient alive. Each stream has
# its own: only the stream that uploads a table is sure to see it arrive, and to be done before it is freed.
@functools.lru_cache(maxsize=1024)
def _address_table(addresses: tuple[int, ...], device: torch.device, stream: Hashable) -> Tensor:
    return upload(np.array(addresses, np.int64), device, torch.int64)


@functools.lru_cache(maxsize=64)
def _chunk_tables(counts: tuple[int, ...], device: torch.device, stream: Hashable) -> tuple[Tensor, ...]:
    """Each tensor's count of entries, its first chunk (with the total last), and each chunk's tensor."""
    entries = np.array(counts, np.int64)
    chunks = -(-entries // programs.CHUNK.value)
    tables = entries, np.cumsum([0, *chunks]), np.repeat(np.arange(len(counts)), chunks)
    return tuple(upload(table, device, torch.int64) for table in tables)
