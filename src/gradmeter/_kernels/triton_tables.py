"""The tables by which the GPU kernel's programs find their chunks. `triton_programs` describes them."""

import functools

import numpy as np
import torch
from torch import Tensor

from .blocks import addresses_of
from .triton_blocks import CHUNK
from .uploads import TableCache

# Apart, so that gradients which are reallocated again and again don't push the layouts out.
_OFFSETS, _LAYOUTS = TableCache(256), TableCache(1024)


class Addresses:
    """Where some tensors start.

    The first one's address is an argument of the launch, and the table has the others' offsets from it. So a
    lone tensor, as a backward hook has, needs no upload wherever it lies.
    """

    def __init__(self, tensors: list[Tensor]) -> None:
        addresses = addresses_of(tensors)
        self._base, self._offsets = int(addresses[0]), addresses - addresses[0]
        self._key, self._device = self._offsets.tobytes(), tensors[0].device

    def arguments(self) -> tuple[int, Tensor]:
        return self._base, _OFFSETS.get(self._key, lambda: self._offsets, self._device, torch.int64)


class Layout:
    """How tensors of `counts` entries are cut into segments of `lengths` entries, and those into chunks."""

    def __init__(self, counts: tuple[int, ...], lengths: tuple[int, ...], device: torch.device) -> None:
        self._device, self._lengths = device, np.array(lengths)
        self._segments = np.array(counts) // self._lengths
        self._per_segment = -(-self._lengths // CHUNK.value)
        self._chunks = self._segments * self._per_segment
        self.segments, self.chunks = int(self._segments.sum()), int(self._chunks.sum())

    def arguments(self) -> tuple[Tensor, Tensor]:
        """`layout` and `chunk_tensors`."""
        return self._table("layout"), self._table("chunk_tensors")

    def starts(self) -> Tensor:
        return self._table("starts")

    def _table(self, name: str) -> Tensor:
        return _LAYOUTS.get((self, name), getattr(self, f"_make_{name}"), self._device, torch.int64)

    def _make_layout(self) -> np.ndarray:
        firsts = (counts.cumsum() - counts for counts in (self._chunks, self._segments))
        return np.stack([self._lengths, *firsts], 1)

    def _make_chunk_tensors(self) -> np.ndarray:
        return np.repeat(np.arange(len(self._chunks)), self._chunks)

    def _make_starts(self) -> np.ndarray:
        return np.append(0, np.repeat(self._per_segment, self._segments).cumsum())


layout_of = functools.lru_cache(512)(Layout)
