"""What the GPU kernel's programs share: finding a chunk, loading and storing it, and adding it up.

A program goes through its chunk one block at a time, and keeps a running result in each of the block's lanes.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(1 << 16)
_HALVINGS = tl.constexpr(10)
BLOCK = tl.constexpr(1 << _HALVINGS.value)
COLUMNS = tl.constexpr(6)


@triton.jit
def find_chunk(layout, chunk_tensors):
    """The tensor and segment of this program's chunk, the tensor's entries before it, and its own."""
    tensor = tl.load(chunk_tensors + tl.program_id(0))
    length = tl.load(layout + 3 * tensor)
    chunk = tl.program_id(0) - tl.load(layout + 3 * tensor + 1)
    per_segment = (length + CHUNK - 1) // CHUNK
    row, before = chunk // per_segment, chunk % per_segment * CHUNK
    segment = tl.load(layout + 3 * tensor + 2) + row
    return tensor, segment, row * length + before, tl.minimum(length - before, CHUNK).to(tl.int32)


@triton.jit
def find_address(base, offsets, tensor, before, DTYPE: tl.constexpr):
    start = base + tl.load(offsets + tensor)
    return start + before * (8 if DTYPE == tl.float64 else 4 if DTYPE == tl.float32 else 2)


@triton.jit
def is_even(address, count):
    """Whether a chunk is aligned and fills its blocks. Most do, and only there can loads be wide."""
    return (count % BLOCK == 0) & (address % 16 == 0)


@triton.jit
def as_pointer(address, DTYPE: tl.constexpr):
    """bfloat16 is handled as its bits, since Triton's interpreter does not round to it as a GPU does."""
    return address.to(tl.pointer_type(tl.int16 if DTYPE == tl.bfloat16 else DTYPE))


@triton.jit
def block(address, done, count, DTYPE: tl.constexpr, EVEN: tl.constexpr):
    """Pointers to a block of a chunk, and which of them are inside it."""
    first = address + done * (8 if DTYPE == tl.float64 else 4 if DTYPE == tl.float32 else 2)
    # Not through `as_pointer`: a hint on the result of a call is lost when the call is inlined.
    first = first.to(tl.pointer_type(tl.int16 if DTYPE == tl.bfloat16 else DTYPE))
    lanes = tl.arange(0, BLOCK)
    if EVEN:
        first, mask = tl.multiple_of(first, 16), tl.full([BLOCK], True, tl.int1)
    else:
        mask = lanes < count - done
    return first + lanes, mask


@triton.jit
def load(pointers, mask, DTYPE: tl.constexpr):
    """The entries as float32, or as float64 if they are that; zeros outside the mask."""
    x = tl.load(pointers, mask, 0)
    if DTYPE == tl.bfloat16:
        x = (x.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float64 if DTYPE == tl.float64 else tl.float32)


@triton.jit
def store(pointers, x, mask, DTYPE: tl.constexpr):
    """Rounds to nearest, with ties to even."""
    if DTYPE == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        tl.store(pointers, bits.to(tl.int16), mask)
    else:
        tl.store(pointers, x.to(DTYPE), mask)


@triton.jit
def magnitude(x):
    """The bits of |x|. They sort as the values do, with NaN last, which a float maximum would drop."""
    if x.dtype.is_fp64():
        bits = x.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF
    else:
        bits = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return bits


@triton.jit
def no_stats(DTYPE: tl.constexpr, COUNTER: tl.constexpr):
    """Lanes for each `Column`, before anything is added. The first has squares in place of the norm."""
    sums, counts = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], COUNTER)
    infinity = magnitude(tl.full([BLOCK], float("inf"), tl.float64 if DTYPE == tl.float64 else tl.float32))
    return sums, sums, infinity, tl.zeros_like(infinity), counts, counts


@triton.jit
def add_stats(lanes, x, mask):
    squares, total, smallest, largest, nonzero, nonfinite = lanes
    wide, size = x.to(tl.float64), magnitude(x)
    infinity = magnitude(tl.full([BLOCK], float("inf"), x.dtype))
    return (
        squares + wide * wide,
        total + wide,
        tl.minimum(smallest, tl.where(mask, size, infinity)),
        tl.maximum(largest, size),
        nonzero + (size != 0).to(tl.int32),
        nonfinite + (size >= infinity).to(tl.int32),
    )


@triton.jit
def store_stats(out, number, lanes, root, DTYPE: tl.constexpr):
    """Writes row `number` of `out`."""
    squares, total, smallest, largest, nonzero, nonfinite = lanes
    row = out + number.to(tl.int64) * COLUMNS
    kind: tl.constexpr = tl.float64 if DTYPE == tl.float64 else tl.float32
    low, high = tl.min(smallest).to(kind, bitcast=True), tl.max(largest).to(kind, bitcast=True)
    store_sum(row, squares, root)
    tl.store(row + 1, tl.sum(total))
    tl.store(row + 2, tl.where(high == high, low, high).to(tl.float64))
    tl.store(row + 3, high.to(tl.float64))
    tl.store(row + 4, tl.sum(nonzero).to(tl.float64))
    tl.store(row + 5, tl.sum(nonfinite).to(tl.float64))


@triton.jit
def store_sum(pointer, lanes, root):
    """Adds neighbours until one is left. The order of a plain sum would depend on the compiler's layout."""
    for halving in tl.static_range(1, _HALVINGS):
        lanes = tl.sum(tl.reshape(lanes, [BLOCK >> halving, 2]), 1)
    total = tl.sum(lanes)
    tl.store(pointer, tl.where(root != 0, tl.sqrt(total), total))
