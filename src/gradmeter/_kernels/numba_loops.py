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
_BLOCK = 1 << 15  # Stays in the second-level cache while `stats` goes over it more than once.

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


@outer()
def squares(segments: Array, like: Any, counter: Array, out: Array) -> None:
    while True:
        chunk, _, x = _claim_chunk(segments, like, counter)
        if len(x) == 0:
            return
        for start in range(0, len(x), _BLOCK):
            out[chunk] += _sum_of_squares(x[start : start + _BLOCK])


@outer()
def stats(segments: Array, like: Any, counter: Array, out: Array) -> None:
    """Fills `out[:, chunk]` in the order of `Column`, with the sum of squares in place of the norm."""
    while True:
        chunk, _, x = _claim_chunk(segments, like, counter)
        if len(x) == 0:
            return
        out[2, chunk], out[4, chunk] = math.inf, len(x)
        for start in range(0, len(x), _BLOCK):
            block = x[start : start + _BLOCK]
            out[0, chunk] += _sum_of_squares(block)
            out[1, chunk] += _sum(block)
            smallest, largest = _extremes(block)
            out[2, chunk] = min(out[2, chunk], smallest) if largest == largest else largest
            if largest > out[3, chunk] or largest != largest:
                out[3, chunk] = largest
            if smallest == 0:
                out[4, chunk] -= _count_zeros(block)
            if not largest < math.inf:
                for i in range(len(block)):
                    out[5, chunk] += not abs(value(block[i])) < math.inf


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
def scale(segments: Array, like: Any, counter: Array, factors: Array) -> None:
    while True:
        _, segment, x = _claim_chunk(segments, like, counter)
        if len(x) == 0:
            return
        factor = factors[segment]
        if factor == 1:
            continue
        if x.itemsize == 2 and factor > 1e-30:  # Float32 is precise enough for these, and faster.
            for i in range(len(x)):
                x[i] = rounded(native(x[i]) * np.float32(factor), like)
        else:
            for i in range(len(x)):
                x[i] = rounded(value(x[i]) * factor, like)
