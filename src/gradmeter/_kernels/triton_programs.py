"""The programs of the GPU kernel.

A segment is a whole tensor, or one slice along its first axis. Segments are cut into chunks of a fixed size,
and each program takes one chunk. The chunks' results are merged afterwards in a fixed order, with no atomics,
so equal tensors give equal bits wherever they lie.

Tensor i starts at the address `base + offsets[i]`. Row i of `layout` has the length of its segments and the
numbers of its first chunk and its first segment, and `chunk_tensors` names the tensor of each chunk. A value
for each segment is at `values[segment * stride]`, so that a stride of 0 gives one to all. With `root`, a sum
of squares is written as its root.
"""

import inspect

import triton
import triton.language as tl

from .triton_blocks import (
    BLOCK,
    COLUMNS,
    add_stats,
    as_pointer,
    block,
    find_address,
    find_chunk,
    is_even,
    load,
    magnitude,
    no_stats,
    store,
    store_stats,
    store_sum,
)

_SAMPLES = tl.constexpr(32)


def _program(function):
    """One compiled version for all arguments, so that the one which passed its trial is the one that runs."""
    arguments = inspect.signature(function).parameters
    return triton.jit(function, do_not_specialize=[name for name in arguments if name.islower()])


@_program
def squares(base, offsets, layout, chunk_tensors, out, root, DTYPE: tl.constexpr):
    """Writes a chunk's sum of squares."""
    tensor, _, before, count = find_chunk(layout, chunk_tensors)
    address = find_address(base, offsets, tensor, before, DTYPE)
    if is_even(address, count):
        lanes = _squares(address, count, DTYPE, True)
    else:
        lanes = _squares(address, count, DTYPE, False)
    store_sum(out + tl.program_id(0), lanes, root)


@triton.jit
def _squares(address, count, DTYPE: tl.constexpr, EVEN: tl.constexpr):
    lanes, done = tl.zeros([BLOCK], tl.float64), 0
    while done < count:
        pointers, mask = block(address, done, count, DTYPE, EVEN)
        x = load(pointers, mask, DTYPE).to(tl.float64)
        lanes += x * x
        done += BLOCK
    return lanes


@_program
def powers(base, offsets, layout, chunk_tensors, order, bounds, stride, out, root, DTYPE: tl.constexpr):
    """Writes a chunk's sum of min(|x|, bound) ** p, where p is at `order`.

    Powers other than 1 and 2 could leave float64's range, so they are taken of ratios to the bound.
    """
    tensor, segment, before, count = find_chunk(layout, chunk_tensors)
    address = find_address(base, offsets, tensor, before, DTYPE)
    p, bound = tl.load(order), tl.load(bounds + segment * stride)
    if is_even(address, count) & ((p == 1) | (p == 2)):  # For other powers, the loads are not the slow part.
        lanes = _powers(address, count, p, bound, DTYPE, True)
    else:
        lanes = _powers(address, count, p, bound, DTYPE, False)
    store_sum(out + tl.program_id(0), lanes, root)


@triton.jit
def _powers(address, count, p, bound, DTYPE: tl.constexpr, EVEN: tl.constexpr):
    lanes, done = tl.zeros([BLOCK], tl.float64), 0
    while done < count:
        pointers, mask = block(address, done, count, DTYPE, EVEN)
        size = tl.abs(load(pointers, mask, DTYPE).to(tl.float64))
        size = tl.where(size > bound, bound, size)
        if p == 1:
            lanes += size
        elif p == 2:
            lanes += size * size
        elif not EVEN:
            lanes += tl.exp(p * tl.log(size / bound))
        done += BLOCK
    return lanes


@_program
def stats(base, offsets, layout, chunk_tensors, out, root, DTYPE: tl.constexpr):
    """Writes a chunk's row of `Column`."""
    tensor, _, before, count = find_chunk(layout, chunk_tensors)
    address = find_address(base, offsets, tensor, before, DTYPE)
    if is_even(address, count):
        lanes = _stats(address, count, DTYPE, True)
    else:
        lanes = _stats(address, count, DTYPE, False)
    store_stats(out, tl.program_id(0), lanes, root, DTYPE)


@triton.jit
def _stats(address, count, DTYPE: tl.constexpr, EVEN: tl.constexpr):
    lanes, done = no_stats(DTYPE, tl.int32), 0
    while done < count:
        pointers, mask = block(address, done, count, DTYPE, EVEN)
        lanes = add_stats(lanes, load(pointers, mask, DTYPE), mask)
        done += BLOCK
    return lanes


@_program
def update_stats(
    base,
    offsets,
    layout,
    chunk_tensors,
    old_base,
    old_offsets,
    decays,
    stride,
    out,
    root,
    TABLES: tl.constexpr,
    DTYPE: tl.constexpr,
):
    """Writes a chunk's rows of `Column` for new, new - old and, as a third table, new - old + decay * old."""
    tensor, segment, before, count = find_chunk(layout, chunk_tensors)
    new = find_address(base, offsets, tensor, before, DTYPE)
    old = find_address(old_base, old_offsets, tensor, before, DTYPE)
    decay = tl.load(decays + segment * stride)
    if is_even(new | old, count):
        weights, update, undecayed = _update_stats(new, old, count, decay, TABLES, DTYPE, True)
    else:
        weights, update, undecayed = _update_stats(new, old, count, decay, TABLES, DTYPE, False)
    store_stats(out, tl.program_id(0) * TABLES, weights, root, DTYPE)
    store_stats(out, tl.program_id(0) * TABLES + 1, update, root, DTYPE)
    if TABLES == 3:
        store_stats(out, tl.program_id(0) * TABLES + 2, undecayed, root, DTYPE)


@triton.jit
def _update_stats(new, old, count, decay, TABLES: tl.constexpr, DTYPE: tl.constexpr, EVEN: tl.constexpr):
    weights, done = no_stats(DTYPE, tl.int32), 0
    update, undecayed = weights, weights
    while done < count:
        new_pointers, mask = block(new, done, count, DTYPE, EVEN)
        old_pointers, _ = block(old, done, count, DTYPE, EVEN)
        x, before = load(new_pointers, mask, DTYPE), load(old_pointers, mask, DTYPE)
        weights = add_stats(weights, x, mask)
        update = add_stats(update, x - before, mask)
        if TABLES == 3:
            undecayed = add_stats(undecayed, x - before + decay.to(x.dtype) * before, mask)
        done += BLOCK
    return weights, update, undecayed


@_program
def merge_sums(starts, chunks, out, root):
    """Writes a segment's sum. `starts` has each segment's first chunk, and last the number of chunks."""
    store_sum(out + tl.program_id(0), _chunk_sums(starts, chunks), root)


@triton.jit
def _chunk_sums(starts, chunks):
    done, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    lanes = tl.zeros([BLOCK], tl.float64)
    while done < end:
        index = done + tl.arange(0, BLOCK)
        lanes += tl.load(chunks + index, index < end, 0.0)
        done += BLOCK
    return lanes


@_program
def merge_stats(starts, chunks, out, root):
    """Writes a segment's row of `Column`, for one of the tables along the grid's second axis."""
    done, end = tl.load(starts + tl.program_id(0)), tl.load(starts + tl.program_id(0) + 1)
    table, tables = tl.program_id(1), tl.num_programs(1)
    powers, total, smallest, largest, nonzero, nonfinite = no_stats(tl.float64, tl.float64)
    while done < end:
        index = done + tl.arange(0, BLOCK)
        row, mask = chunks + (index * tables + table) * COLUMNS, index < end
        powers += tl.load(row, mask, 0.0)
        total += tl.load(row + 1, mask, 0.0)
        smallest = tl.minimum(smallest, magnitude(tl.load(row + 2, mask, float("inf"))))
        largest = tl.maximum(largest, magnitude(tl.load(row + 3, mask, 0.0)))
        nonzero += tl.load(row + 4, mask, 0.0)
        nonfinite += tl.load(row + 5, mask, 0.0)
        done += BLOCK
    lanes = powers, total, smallest, largest, nonzero, nonfinite
    store_stats(out, tl.program_id(0) * tables + table, lanes, root, tl.float64)


@_program
def entries(base, offsets, starts, chunks, indices, width, out, NORM: tl.constexpr, DTYPE: tl.constexpr):
    """Writes a tensor's entries at its `width` indices; with NORM, after the root of its chunks' squares."""
    tensor = tl.program_id(0).to(tl.int64)
    first = as_pointer(find_address(base, offsets, tensor, 0, DTYPE), DTYPE)
    row, done = out + tensor * (NORM + width), 0
    if NORM:
        store_sum(row, _chunk_sums(starts, chunks), 1)
    while done < width:
        column = done + tl.arange(0, _SAMPLES)
        mask = column < width
        x = load(first + tl.load(indices + tensor * width + column, mask, 0), mask, DTYPE)
        tl.store(row + NORM + column, x.to(tl.float64), mask)
        done += _SAMPLES


@_program
def rewrite(base, offsets, layout, chunk_tensors, values, stride, CLAMP: tl.constexpr, DTYPE: tl.constexpr):
    """Multiplies a chunk by its value, or clamps it to that. A value of no effect reads no memory."""
    tensor, segment, before, count = find_chunk(layout, chunk_tensors)
    address = find_address(base, offsets, tensor, before, DTYPE)
    value = tl.load(values + segment * stride).to(tl.float64 if DTYPE == tl.float64 else tl.float32)
    if value != (float("inf") if CLAMP else 1.0):
        if is_even(address, count):
            _rewrite(address, count, value, CLAMP, DTYPE, True)
        else:
            _rewrite(address, count, value, CLAMP, DTYPE, False)


@triton.jit
def _rewrite(address, count, value, CLAMP: tl.constexpr, DTYPE: tl.constexpr, EVEN: tl.constexpr):
    done = 0
    while done < count:
        pointers, mask = block(address, done, count, DTYPE, EVEN)
        x = load(pointers, mask, DTYPE)
        x = tl.where(x > value, value, tl.where(x < -value, -value, x)) if CLAMP else x * value
        store(pointers, x, mask, DTYPE)
        done += BLOCK


@_program
def copy(base, offsets, layout, chunk_tensors, target_base, target_offsets, DTYPE: tl.constexpr):
    tensor, _, before, count = find_chunk(layout, chunk_tensors)
    source = find_address(base, offsets, tensor, before, DTYPE)
    target = find_address(target_base, target_offsets, tensor, before, DTYPE)
    if is_even(source | target, count):
        _copy(source, target, count, DTYPE, True)
    else:
        _copy(source, target, count, DTYPE, False)


@triton.jit
def _copy(source, target, count, DTYPE: tl.constexpr, EVEN: tl.constexpr):
    done = 0
    while done < count:
        sources, mask = block(source, done, count, DTYPE, EVEN)
        targets, _ = block(target, done, count, DTYPE, EVEN)
        tl.store(targets, tl.load(sources, mask), mask)
        done += BLOCK
