"""The programs of the GPU kernel.

Tensors are cut into chunks of a fixed size, and each program takes one chunk. `owners` names the tensor of
each chunk, and `starts` the first chunk of each tensor. Chunks are added up afterwards in a fixed order, with
no atomics, so equal tensors give equal bits wherever they lie.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(1 << 16)
_HALVINGS = tl.constexpr(10)
_BLOCK = tl.constexpr(1 << _HALVINGS.value)


@triton.jit
def measure(
    addresses, counts, starts, owners, out, DTYPE: tl.constexpr, P: tl.constexpr, STATS: tl.constexpr
):
    """Writes a chunk's sum of P-th powers; with STATS, a row of `Column` that starts with that sum."""
    _, address, count = _find_chunk(addresses, counts, starts, owners, DTYPE)
    # Most chunks are whole and aligned, and only there can the compiler use wide loads.
    if (count == CHUNK) & (address % 16 == 0):
        lanes = _accumulate(address, count, DTYPE, P, STATS, True)
    else:
        lanes = _accumulate(address, count, DTYPE, P, STATS, False)
    _store_row(out, lanes, STATS, False, DTYPE)


@triton.jit
def merge(starts, chunks, out, P: tl.constexpr, STATS: tl.constexpr):
    """Writes a tensor's row from the rows of its chunks."""
    done, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    powers, total, smallest, largest, nonzero, nonfinite = _no_entries(tl.float64, tl.float64)
    while done < end:
        index = done + tl.arange(0, _BLOCK)
        row, mask = chunks + index * (6 if STATS else 1), index < end
        powers += tl.load(row, mask, 0.0)
        if STATS:
            total += tl.load(row + 1, mask, 0.0)
            smallest = tl.minimum(smallest, _magnitude(tl.load(row + 2, mask, float("inf"))))
            largest = tl.maximum(largest, _magnitude(tl.load(row + 3, mask, 0.0)))
            nonzero += tl.load(row + 4, mask, 0.0)
            nonfinite += tl.load(row + 5, mask, 0.0)
        done += _BLOCK
    _store_row(out, (powers, total, smallest, largest, nonzero, nonfinite), STATS, P == 2, tl.float64)


@triton.jit(do_not_specialize=["stride"])
def scale(addresses, counts, starts, owners, factors, stride, DTYPE: tl.constexpr):
    """Multiplies a chunk by its tensor's factor. Where that is 1, no memory is touched."""
    owner, address, count = _find_chunk(addresses, counts, starts, owners, DTYPE)
    factor = tl.load(factors + owner * stride)
    if DTYPE.primitive_bitwidth == 16:  # As in the other kernels, float32 is precise enough for these.
        factor = tl.where(factor > 1e-30, factor.to(tl.float32).to(tl.float64), factor)
    if factor != 1:
        if (count == CHUNK) & (address % 16 == 0):
            _multiply(address, count, factor, DTYPE, True)
        else:
            _multiply(address, count, factor, DTYPE, False)


@triton.jit
def _find_chunk(addresses, counts, starts, owners, DTYPE: tl.constexpr):
    """The tensor, address and number of entries of this program's chunk."""
    owner = tl.load(owners + tl.program_id(0))
    before = (tl.program_id(0) - tl.load(starts + owner)) * CHUNK
    address = tl.load(addresses + owner) + before * (DTYPE.primitive_bitwidth // 8)
    return owner, address, tl.minimum(tl.load(counts + owner) - before, CHUNK).to(tl.int32)


@triton.jit
def _accumulate(
    address, count, DTYPE: tl.constexpr, P: tl.constexpr, STATS: tl.constexpr, WHOLE: tl.constexpr
):
    powers, total, smallest, largest, nonzero, nonfinite = _no_entries(DTYPE, tl.int32)
    infinity, done = smallest, 0
    while done < count:
        pointers, mask = _block(address, done, count, DTYPE, WHOLE)
        x = _load(pointers, mask, DTYPE)
        wide = x.to(tl.float64)
        powers += wide * wide if P == 2 else tl.abs(wide)
        if STATS:
            size = _magnitude(x)
            total += wide
            smallest = tl.minimum(smallest, tl.where(mask, size, infinity))
            largest = tl.maximum(largest, size)
            nonzero += (size != 0).to(tl.int32)
            nonfinite += (size >= infinity).to(tl.int32)
        done += _BLOCK
    return powers, total, smallest, largest, nonzero, nonfinite


@triton.jit
def _multiply(address, count, factor, DTYPE: tl.constexpr, WHOLE: tl.constexpr):
    done = 0
    while done < count:
        pointers, mask = _block(address, done, count, DTYPE, WHOLE)
        x = _load(pointers, mask, DTYPE)
        x = (x.to(tl.float64) * factor).to(x.dtype)
        if DTYPE.is_bf16():  # To nearest, ties to even. The interpreter's own conversion does not round so.
            bits = x.to(tl.int32, bitcast=True)
            bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
            tl.store(pointers, bits.to(tl.int16), mask)
        else:
            tl.store(pointers, x.to(DTYPE), mask)
        done += _BLOCK


@triton.jit
def _block(address, done, count, DTYPE: tl.constexpr, WHOLE: tl.constexpr):
    """Pointers to a block of a chunk, and which of them are inside it."""
    first = address + done * (DTYPE.primitive_bitwidth // 8)
    first = first.to(tl.pointer_type(tl.int16 if DTYPE.is_bf16() else DTYPE))
    lanes = tl.arange(0, _BLOCK)
    if WHOLE:
        first, mask = tl.multiple_of(first, 16), tl.full([_BLOCK], True, tl.int1)
    else:
        mask = lanes < count - done
    return first + lanes, mask


@triton.jit
def _load(pointers, mask, DTYPE: tl.constexpr):
    """The entries as float32, or as float64 if they are that; zeros outside the mask."""
    x = tl.load(pointers, mask, 0)
    if DTYPE.is_bf16():
        x = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float64 if DTYPE.is_fp64() else tl.float32)


@triton.jit
def _magnitude(x):
    """The bits of |x|. They sort as the values do, with NaN last, which a float maximum would drop."""
    if x.dtype.is_fp64():
        bits = x.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF
    else:
        bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return bits


@triton.jit
def _no_entries(DTYPE: tl.constexpr, COUNTER: tl.constexpr):
    """Lanes for each `Column`, before anything is added."""
    sums, counts = tl.zeros([_BLOCK], tl.float64), tl.zeros([_BLOCK], COUNTER)
    infinity = _magnitude(tl.full([_BLOCK], float("inf"), tl.float64 if DTYPE.is_fp64() else tl.float32))
    return sums, sums, infinity, tl.zeros_like(infinity), counts, counts


@triton.jit
def _store_row(out, lanes, STATS: tl.constexpr, ROOT: tl.constexpr, DTYPE: tl.constexpr):
    powers, total, smallest, largest, nonzero, nonfinite = lanes
    row = out + tl.program_id(0).to(tl.int64) * (6 if STATS else 1)
    tl.store(row, tl.sqrt(_ordered_sum(powers)) if ROOT else _ordered_sum(powers))
    if STATS:
        kind: tl.constexpr = tl.float64 if DTYPE.is_fp64() else tl.float32
        low, high = tl.min(smallest).to(kind, bitcast=True), tl.max(largest).to(kind, bitcast=True)
        tl.store(row + 1, tl.sum(total))
        tl.store(row + 2, tl.where(high == high, low, high).to(tl.float64))
        tl.store(row + 3, high.to(tl.float64))
        tl.store(row + 4, tl.sum(nonzero).to(tl.float64))
        tl.store(row + 5, tl.sum(nonfinite).to(tl.float64))


@triton.jit
def _ordered_sum(x):
    """Adds neighbours until one is left. The order of a plain sum would depend on the compiler's layout."""
    for halving in tl.static_range(1, _HALVINGS):
        x = tl.sum(tl.reshape(x, [_BLOCK >> halving, 2]), 1)
    return tl.sum(x)
