"""The compiled loops of the CPU kernel.

`segments` has a column for each stretch of memory: its address, its number of entries, and the running count
of chunks. Chunks have a fixed size, and threads claim them one at a time. They are added up in order
afterwards, so the number of threads changes no bit.
"""

import math
from typing import Any

import numpy as np

from .numba_bits import claim, magnitude, native, rounded, span, value
from .numba_compile import inner, outer
from .numba_lanes import STEP, lane_squares

CHUNK = 1 << 17
_BLOCK = 1 << 14  # Stays in the cache while the statistics go over it more than once.

# These two flags let sums use vector lanes. The others would let the compiler assume NaN away.
_SUMMING = ("reassoc", "contract")

Array = np.ndarray


@inner()
def _sum_of_squares(x: Array) -> float:
    total, done = lane_squares(x), len(x) - len(x) % STEP
    if x.itemsize == 2 and not 1e-24 < total < math.inf and (total != 0 or _extremes(x)[1] != 0):
        total, done = 0.0, 0  # Squares may have left float32's range.
    for i in range(done, len(x)):
        total += value(x[i]) * value(x[i])
    return total


@inner(*_SUMMING)
def _sum(x: Array) -> float:
    total = 0.0
    for i in range(len(x)):
        total += value(x[i])
    return total


@inner()
def _extremes(x: Array) -> tuple[float, float]:
    smallest = largest = magnitude(x[0])
    for i in range(len(x)):
        smallest = min(smallest, magnitude(x[i]))
        largest = max(largest, magnitude(x[i]))
    return value(smallest), value(largest)


@inner()
def _count_zeros(x: Array) -> int:
    count = 0
    for i in range(len(x)):
        count += magnitude(x[i]) == 0
    return count


@inner()
def _claim_chunk(segments: Array, like: Any, counter: Array) -> tuple[int, int, Array]:
    """The number, segment and entries of a chunk that no thread has taken; no entries if none is left."""
    chunk = claim(counter)
    low, high = 0, segments.shape[1] - 1
    while low < high:
        middle = (low + high) >> 1
        low, high = (low, middle) if chunk < segments[2, middle] else (middle + 1, high)
    start = (chunk - (segments[2, low - 1] if low else 0)) * CHUNK
    return chunk, low, span(segments[0, low], start, max(0, min(CHUNK, segments[1, low] - start)), like)


@inner()
def _add_stats(x: Array, row: Array) -> None:
    """Merges the entries into a row of `Column`, which has the sum of squares in place of the norm."""
    row[0] += _sum_of_squares(x)
    for start in range(0, len(x), _BLOCK):
        block = x[start : start + _BLOCK]
        row[1] += _sum(block)
        smallest, largest = _extremes(block)
        row[2] = min(row[2], smallest) if largest == largest else largest
        if largest > row[3] or largest != largest:
            row[3] = largest
        row[4] += len(block) - (_count_zeros(block) if smallest == 0 else 0)
        if not largest < math.inf:
            for i in range(len(block)):
                row[5] += not abs(value(block[i])) < math.inf


@outer()
def squares(segments: Array, like: Any, counter: Array, out: Array) -> None:
    while True:
        chunk, _, x = _claim_chunk(segments, like, counter)
        if len(x) == 0:
            return
        out[chunk] = _sum_of_squares(x)


@outer()
def stats(segments: Array, like: Any, counter: Array, out: Array) -> None:
    while True:
        chunk, _, x = _claim_chunk(segments, like, counter)
        if len(x) == 0:
            return
        _add_stats(x, out[chunk])


@outer()
def update_stats(
    segments: Array, like: Any, counter: Array, wide: Any, to_old: Array, decays: Array, out: Array
) -> None:
    """Fills `out[chunk]` with rows for the new weights, the update and, given room, that with decay.

    `to_old` is how many bytes each segment's old weights lie after its new ones. An update exists only one
    block at a time, as bits of `wide`'s type.
    """
    scratch = np.full(_BLOCK, wide)
    while True:
        chunk, segment, x = _claim_chunk(segments, like, counter)
        if len(x) == 0:
            return
        decay = native(rounded(decays[segment], wide))
        for start in range(0, len(x), _BLOCK):
            new = x[start : start + _BLOCK]
            old = span(np.int64(x.ctypes.data) + to_old[segment], start, len(new), like)
            update = scratch[: len(new)]
            for i in range(len(new)):
                update[i] = rounded(native(new[i]) - native(old[i]), wide)
            _add_stats(new, out[chunk, 0])
            _add_stats(update, out[chunk, 1])
            if out.shape[1] > 2:
                for i in range(len(new)):
                    update[i] = rounded(native(update[i]) + decay * native(old[i]), wide)
                _add_stats(update, out[chunk, 2])


@inner(*_SUMMING)
def _p_norm(x: Array, p: float) -> float:
    total = 0.0
    if p == 1:
        for i in range(len(x)):
            total += abs(value(x[i]))
        return total
    _, largest = _extremes(x)
    if p == math.inf or not 0 < largest < math.inf:
        return largest
    for i in range(len(x)):
        total += (abs(value(x[i])) / largest) ** p
    return largest * total ** (1 / p)


@outer()
def p_norms(segments: Array, like: Any, counter: Array, p: float, out: Array) -> None:
    while True:
        chunk, _, x = _claim_chunk(segments, like, counter)
        if len(x) == 0:
            return
        out[chunk] = _p_norm(x, p)


@outer()
def merge_p_norms(ends: Array, chunks: Array, p: float) -> Array:
    norms = np.empty(len(ends))
    for segment in range(len(ends)):
        norms[segment] = _p_norm(chunks[ends[segment - 1] if segment else 0 : ends[segment]], p)
    return norms


@outer(*_SUMMING)
def clamped_squares(segments: Array, like: Any, counter: Array, limits: Array, out: Array) -> None:
    while True:
        chunk, segment, x = _claim_chunk(segments, like, counter)
        if len(x) == 0:
            return
        limit, total = limits[segment], 0.0
        for i in range(len(x)):
            size = abs(value(x[i]))
            size = limit if size > limit else size
            total += size * size
        out[chunk] = total


@outer()
def scale(segments: Array, like: Any, counter: Array, wide: Any, factors: Array) -> None:
    """Multiplies in `wide`'s type. Where the factor is 1, no memory is touched."""
    while True:
        _, segment, x = _claim_chunk(segments, like, counter)
        if len(x) == 0:
            return
        factor = native(rounded(factors[segment], wide))
        if factor != 1:
            for i in range(len(x)):
                x[i] = rounded(native(x[i]) * factor, like)
