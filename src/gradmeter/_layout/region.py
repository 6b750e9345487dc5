"""Where a rank's shard lies in its whole tensor."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

Spans = tuple[range, ...]


class Tile(NamedTuple):
    """A box of the whole tensor."""

    offset: tuple[int, ...]
    size: tuple[int, ...]

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.size))

    @property
    def numel(self) -> int:
        return math.prod(self.size)

    def along(self, axis: int, offset: int, size: int) -> "Tile":
        """The same box with another extent along one axis."""
        return Tile(*((*own[:axis], new, *own[axis + 1 :]) for own, new in zip(self, (offset, size))))

    def overlap(self, other: "Tile") -> "Tile":
        starts = tuple(map(max, self.offset, other.offset))
        stops = (min(a.stop, b.stop) for a, b in zip(self.slices, other.slices))
        return Tile(starts, tuple(max(0, stop - start) for start, stop in zip(starts, stops)))

    def relative_to(self, outer: "Tile") -> "Tile":
        return Tile(tuple(own - base for own, base in zip(self.offset, outer.offset)), self.size)


@dataclass(frozen=True)
class ShardRegion:
    """Where a shard lies: at the indices `spans[d]` along each axis d; with `flat`, a stretch of those."""

    shape: tuple[int, ...]
    spans: tuple[Spans, ...]
    flat: range | None = None

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "ShardRegion":
        return cls(tuple(shape), tuple((range(size),) for size in shape))

    @cached_property
    def box(self) -> tuple[int, ...]:
        return tuple(sum(map(len, spans)) for spans in self.spans)

    @property
    def numel(self) -> int:
        return math.prod(self.box) if self.flat is None else len(self.flat)

    def chunk(self, dim: int, count: int, index: int, within: int = 1) -> "ShardRegion":
        """Chunk `index` of `count` along `dim`, taken from each of `within` chunks and joined."""
        outer = (_chunk(self.spans[dim], within, part) for part in range(within))
        return self._with(dim, tuple(span for spans in outer for span in _chunk(spans, count, index)))

    def within(self, dim: int, offset: int, size: int) -> "ShardRegion":
        """The same shard, where what was the whole starts at `offset` of `size` along `dim`."""
        moved = self._with(dim, tuple(range(s.start + offset, s.stop + offset) for s in self.spans[dim]))
        return replace(moved, shape=(*self.shape[:dim], size, *self.shape[dim + 1 :]))

    @cached_property
    def tiles(self) -> list[Tile]:
        """The shard as non-empty boxes of the whole."""
        return [tile for box in self._boxes() for tile, _ in self._cut(box)]

    def views(self, shard: Tensor) -> list[tuple[Tile, Tensor]]:
        """Each tile with the part of `shard` that it stands for."""
        if shard.numel() != self.numel:
            raise ValueError(
                f"A shard has {shard.numel()} entries where its layout gives it {self.numel} of {self.shape}"
            )
        if self.flat is None and shard.shape == self.box and len(self.tiles) == 1:
            return [(self.tiles[0], shard)]
        found, start = [], 0
        for box in self._boxes():
            count = box.numel
            part = shard if self.flat is None else shard.view(-1)[start : start + count]
            found += [(tile, part.view(box.size)[inner.slices]) for tile, inner in self._cut(box)]
            start += count
        return found

    def find(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of these positions in the flattened whole the shard holds, and where, when flattened."""
        is_held, own = np.full(len(positions), self.numel > 0), np.zeros(len(positions), np.int64)
        coordinates = np.unravel_index(positions, self.shape) if self.shape and self.numel else ()
        for spans, size, coordinate in zip(self.spans, self.box, coordinates):
            inner, start = np.full(len(positions), -1), 0
            for span in spans:
                inside = (span.start <= coordinate) & (coordinate < span.stop)
                inner[inside] = coordinate[inside] - span.start + start
                start += len(span)
            is_held &= inner >= 0
            own = own * size + inner
        if self.flat is not None:
            own -= self.flat.start
            is_held &= (own >= 0) & (own < len(self.flat))
        return np.flatnonzero(is_held), own[is_held]

    def _with(self, dim: int, spans: Spans) -> "ShardRegion":
        return replace(self, spans=(*self.spans[:dim], spans, *self.spans[dim + 1 :]))

    def _boxes(self) -> Iterator[Tile]:
        """The shard as boxes in its own coordinates, in the order of its memory."""
        if self.numel:
            yield from _flat_boxes(self.box, self.flat or range(self.numel))

    def _cut(self, box: Tile) -> Iterator[tuple[Tile, Tile]]:
        """Splits a box where spans break. Each part is given in the whole's coordinates and in the box's."""
        per_axis = []
        for spans, start, size in zip(self.spans, box.offset, box.size):
            kept = _slice(spans, start, start + size)
            per_axis.append(list(zip(kept, itertools.accumulate(map(len, kept), initial=0))))
        for parts in itertools.product(*per_axis):
            sizes = tuple(len(span) for span, _ in parts)
            yield (
                Tile(tuple(span.start for span, _ in parts), sizes),
                Tile(tuple(at for _, at in parts), sizes),
            )


def _slice(spans: Spans, start: int, stop: int) -> Spans:
    kept = []
    for span in spans:
        if part := span[max(start, 0) : max(stop, 0)]:
            kept.append(part)
        start, stop = start - len(span), stop - len(span)
    return tuple(kept)


def _chunk(spans: Spans, count: int, index: int) -> Spans:
    size = -(-sum(map(len, spans)) // count)  # As torch.chunk: the last chunks may be short or empty.
    return _slice(spans, index * size, (index + 1) * size)


def _flat_boxes(shape: tuple[int, ...], flat: range) -> Iterator[Tile]:
    """A stretch of a flattened array as boxes: the rest of a row, whole rows, and the start of a row."""
    if not shape:
        yield Tile((), ())
        return
    length, position = math.prod(shape[1:]), flat.start
    while position < flat.stop:
        row, column = divmod(position, length)
        if column == 0 and (rows := (flat.stop - position) // length):
            yield Tile((row, *[0] * (len(shape) - 1)), (rows, *shape[1:]))
            position += rows * length
        else:
            part = range(column, min(length, flat.stop - row * length))
            yield from (Tile((row, *box.offset), (1, *box.size)) for box in _flat_boxes(shape[1:], part))
            position += len(part)
